"""The front door: a model and its tokenizer, ready to write under constraints."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from neurologic_kernels import BackendError

from .constraints.vocabulary import Vocabulary
from .devices import choose_backend, default_budget
from .errors import InputError
from .models.forked import ForkedModel, unwrap
from .models.loading import load
from .models.shadow import fingerprint
from .profiling import Profile
from .requests import Reader, Request
from .result import Result
from .search.engine import Engine
from .search.options import Options, whole_number
from .search.scheduler import Observer
from .search.state import Hooks, Hypothesis, Task


class Decoder:
    """Constrained generation with ``model``, which is never changed. Calls from several threads take turns.

    ``backend`` is "auto", "triton" or "torch". ``max_memory`` is how many bytes a search may take besides the
    weights; a larger batch is split.
    """

    def __init__(self, model: Any, tokenizer: Any, backend: str = "auto", *, max_memory: int | None = None) -> None:
        self.model, self.tokenizer, self._backend = model, tokenizer, backend
        self._max_memory = None if max_memory is None else whole_number("max_memory", max_memory, 1)
        self._lock = threading.RLock()
        self._build()
        Vocabulary.of(tokenizer)  # refuses a tokenizer that it cannot read

    @classmethod
    def from_pretrained(
        cls,
        name: Any,
        *,
        device: Any = None,
        dtype: Any = None,
        backend: str = "auto",
        max_memory: int | None = None,
        trust_remote_code: bool = False,
        **loading: Any,
    ) -> "Decoder":
        """Load by hub name or folder: on the GPU if there is one, else on the CPU in float32."""
        model, tokenizer = load(name, device, dtype, trust_remote_code=trust_remote_code, **loading)
        return cls(model, tokenizer, backend, max_memory=max_memory)

    @property
    def backend(self) -> str:
        """The one in use: "triton" or "torch"."""
        return self._engine.backend

    def generate(
        self, prompt: str | Sequence[Mapping[str, Any]] = "", include: Any = None, exclude: Any = None, **options: Any
    ) -> Result:
        """Continue ``prompt`` (a string or chat messages) with all of ``include`` and none of ``exclude``.

        An item of ``include`` is a phrase or a list of alternatives. docs/options.md lists the options.
        """
        with self._turn():
            return self._run([self._read({"prompt": prompt, "include": include, "exclude": exclude}, options)])[0]

    def generate_batch(self, requests: Iterable[Mapping[str, Any]], **options: Any) -> list[Result]:
        """Search many requests together, each a dict of a prompt and its constraints. Results keep their order."""
        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            raise InputError("generate_batch takes a list of requests, each a dict with a prompt")
        with self._turn():
            self._reader.options(options)
            read = []
            for index, request in enumerate(requests):
                try:
                    read.append(self._read(request, options))
                except InputError as error:
                    raise type(error)(f"request {index}: {error}") from error
            return self._run(read)

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Count the steps, model rows and seconds by phase of the calls inside the block."""
        with self._turn():
            meter = self._engine.meter
            meter.profile = Profile()
            try:
                yield meter.profile
            finally:
                meter.profile = Profile()

    def _build(self) -> None:
        model = ForkedModel(self.model)
        try:
            backend = choose_backend(self._backend, model.device, model.dtype)
        except BackendError as error:
            raise InputError(str(error)) from error
        config = unwrap(self.model).generation_config
        suppressed = [*(config.suppress_tokens or ()), *(ids[0] for ids in config.bad_words_ids or () if len(ids) == 1)]
        self._engine = Engine(model, backend, self._max_memory or default_budget(model.device), suppressed)
        self._reader = Reader(model, self.tokenizer, config, suppressed)
        self._fingerprint = fingerprint(self.model)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if fingerprint(self.model) != self._fingerprint:
                self._build()
            yield

    def _read(self, request: Mapping[str, Any], options: Mapping[str, Any]) -> Request:
        with self._engine.meter.phase("compile"):
            read = self._reader.read(request, options)
            self._engine.check_memory([max(read.tasks, key=lambda task: len(task.prompt))], read.options)
            return read

    def _run(
        self, requests: Sequence[Request], hooks: Hooks | None = None, observer: Observer | None = None
    ) -> list[Result]:
        kinds: dict[tuple[Options, Any], list[int]] = {}
        for index, request in enumerate(requests):
            kinds.setdefault((request.options, request.tasks[0].kind), []).append(index)
        results: dict[int, Result] = {}
        for (options, _), indices in kinds.items():
            tasks = [task for index in indices for task in requests[index].tasks]
            found = iter(self._engine.run(tasks, options, hooks, observer))
            for index in indices:
                results[index] = self._result(requests[index], [next(found) for _ in requests[index].tasks])
        return [results[index] for index in range(len(requests))]

    def _result(self, request: Request, found: list[list[Hypothesis]]) -> Result:
        options, n = request.options, len(request.openers)
        best: list[Result] = []
        for at in range(0, len(found), n):  # each sample, or the one search
            searches = zip(request.tasks[at : at + n], request.openers, found[at : at + n], strict=True)
            results = [self._text(task, opener, one) for task, opener, several in searches for one in several]
            results.sort(key=lambda result: (len(result.unmet), -result.score))
            if request.tasks[0].guide or not request.tasks[0].constraints._free:
                distinct: dict[tuple[str | None, str], Result] = {}
                for result in results:
                    distinct.setdefault((result.opener, result.text), result)
                results = list(distinct.values())
            best += results[: 1 if options.do_sample else options.num_return_sequences]
        return dataclasses.replace(best[0], nbest=best)

    def _text(self, task: Task, opener: str | None, found: Hypothesis) -> Result:
        text = task.text(found.tokens)
        unmet = [list(clause) for clause, met in zip(task.constraints.clauses, found.met, strict=True) if not met]
        return Result(text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict)
