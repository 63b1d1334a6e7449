"""From entries to output records, with one decoder. A bad request costs only its own line."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...api.decoder import Decoder, session_of
from ...api.files.requests import FileEntry
from ...api.glossary import Glossary
from ...api.requests import MATCH_OPTIONS, sample_seed
from ...api.result import Result
from ...constraints.banlist import BanList
from ...constraints.formula import Phrase, as_json
from ...constraints.sources.source import NoPromptError
from ...engine.request import Request, RequestHandle
from ...errors import InputError
from ...forest.graph import Forest
from ...plugins.verifier import Verifier

Done = dict[int, dict[str, Any]]  # records, by the numbers of their entries


class Verifying(NamedTuple):
    loading: dict[str, Any]  # for Verifier.from_pretrained
    question: str | None  # for requests without their own
    evidence: list[str]  # added to each request's


@dataclass
class WorkerSettings:
    """What holds for every request. It travels to each worker."""

    loading: dict[str, Any]  # for Decoder.from_pretrained
    options: dict[str, Any]
    shared: dict[str, list[Any]] = field(default_factory=dict)  # include, exclude and clauses, added to each request's
    bias: dict[Phrase, float] = field(default_factory=dict)
    banned: list[Phrase] = field(default_factory=list)
    glossary: Glossary | None = None
    prefix: str = ""
    chat: bool = False
    batch_size: int | None = None
    forest: Forest | None = None
    verifying: Verifying | None = None


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        rules = {name: settings.options[name] for name in MATCH_OPTIONS if name in settings.options}
        self._bans = BanList(settings.banned, **rules)
        decoder = Decoder.from_pretrained(**settings.loading)
        self.session, self._multilingual = session_of(decoder), hasattr(decoder.tokenizer, "src_lang")
        self.at_once = settings.batch_size or (32 if self.session.model.device.type == "cuda" else 8)
        self._waiting: list[tuple[FileEntry, Request]] = []
        self._running: dict[int, FileEntry] = {}  # by handle
        if self.session.model.is_speech_model:
            raise InputError("the command line takes text. For Whisper, pass the audio to Decoder.generate in Python")
        # What is wrong with every request should stop the job before its first line.
        self.session.parser.options(settings.options | {"forest": settings.forest})
        with contextlib.suppress(NoPromptError):
            self.session.parser.constraints(settings.options | self._joined({"prompt": ""}))
        self._verifier = Verifier.from_pretrained(**settings.verifying.loading) if settings.verifying else None

    def parse(self, own: dict[str, Any], **fields: Any) -> Request:
        """A request's own fields, joined with those of the job."""
        settings, options = self._settings, dict(own.get("options", {}))
        if not self._multilingual and options.pop("language", None):  # many a table has such a column
            warnings.warn("the field 'language' is ignored, since this model has no language ids", stacklevel=1)
        request, shared = self._joined(own) | {"forest": settings.forest}, settings.verifying
        if self._verifier and shared:
            question = own.get("question") or shared.question or own["prompt"]
            request["scorer"] = self._verifier.scorer(question, [*own.get("evidence", ()), *shared.evidence])
        return self.session.parse(request, settings.options | fields | options, settings.prefix)

    def _joined(self, own: dict[str, Any]) -> dict[str, Any]:
        settings, prompt = self._settings, own["prompt"]
        request: dict[str, Any] = {
            name: [*own.get(name, ()), *settings.shared.get(name, ())] for name in ("include", "exclude", "clauses")
        }
        request["exclude"].append(self._bans)
        bias = own.get("options", {}).get("bias", {})
        request |= {"glossary": settings.glossary, "bias": settings.bias | bias if isinstance(bias, dict) else bias}
        if isinstance(prompt, str):
            prompt = settings.prefix + prompt
            prompt = [{"role": "user", "content": prompt}] if settings.chat else prompt
        return request | {"prompt": prompt}

    def run(self, entries: Sequence[FileEntry], progress: Callable[[int], object] = int) -> list[dict[str, Any]]:
        """A record for each entry, in their order."""
        done = self.exchange(entries, progress)
        while len(done) < len(entries):
            done |= self.exchange((), progress)
        return [done[entry.number] for entry in entries]

    def exchange(self, entries: Sequence[FileEntry], progress: Callable[[int], object] = int) -> Done:
        """Take more requests, and work until there is room for others. Without any, work until one ends."""
        done, ready, engine = {}, [], self.session.engine
        for entry in entries:
            try:
                ready.append((entry, self._read(entry)))
            except InputError as error:
                done[entry.number] = failure(entry, error)
        progress(len(done))
        self._waiting += sorted(ready, key=lambda pair: len(pair[1].tasks[0].source or pair[1].tasks[0].prompt))
        while True:
            while self._waiting and len(self._running) < self.at_once:
                entry, request = self._waiting.pop(0)
                self._running[engine.add(request).id] = entry
            if not self._running or (len(self._running) < self.at_once if entries else done):
                return done
            for handle in engine.step():
                if handle.outcome is not None:
                    entry = self._running.pop(handle.id)
                    done[entry.number] = self._record(entry, handle)
                    progress(1)

    def _record(self, entry: FileEntry, handle: RequestHandle) -> dict[str, Any]:
        try:
            return {"id": entry.id, **record(handle.result())}
        except InputError as error:  # NaN logits or no memory, which show only in the search
            self.session.engine.runner.pool.used.item()  # raises if the device is at fault, and not the request
            return failure(entry, error)

    def _read(self, entry: FileEntry) -> Request:
        if entry.fault:
            raise InputError(entry.fault)
        # The same on a resumed run, and on any worker.
        return self.parse(entry.request, seed=sample_seed(self._settings.options.get("seed", 0), entry.number))


def record(result: Result) -> dict[str, Any]:
    """A result as JSON holds it."""
    fields: dict[str, Any] = {
        "text": result.text,
        "logprob": result.logprob,
        "satisfied": result.satisfied,
        "unmet": list(map(as_json, result.unmet)),
        "finish_reason": result.finish_reason,
        "matches": result.matches,
        "token_logprobs": result.token_logprobs,
    }
    fields |= {"strategy": result.strategy, "forced": list(map(as_json, result.forced))}
    if result.reasoning is not None:
        fields["reasoning"] = result.reasoning
    if result.tool_calls:
        fields["tool_calls"] = result.tool_calls
    if result.terms:
        fields["terms"] = [term._asdict() | {"targets": as_json(list(term.targets))} for term in result.terms]
    if result.opener is not None:
        fields["opener"] = result.opener
    if result.verdict is not None:
        fields["verdict"] = result.verdict
    if len(result.nbest) > 1:
        fields["nbest"] = [record(one) for one in result.nbest]
    return fields


def failure(entry: FileEntry, error: object) -> dict[str, Any]:
    return {"id": entry.id, "error": f"line {entry.line}: {error}"}
