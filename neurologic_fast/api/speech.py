"""Requests to Whisper that take more than one search: those with hot words, and recordings of several windows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..constraints.formula import AtLeast, checked_bias, checked_clauses, is_words, negated, required
from ..constraints.program import Program
from ..constraints.terms import rewarded_words
from ..engine.calls import Strategy
from ..engine.request import Request
from ..errors import InputError
from ..runtime.families import Family
from ..search.options import Options
from ..search.task import Task
from ..strategies.speech.common import Marks
from ..strategies.speech.hot_words import hot_words
from ..strategies.speech.long_audio import long_audio
from . import outputs
from .audio import Recording
from .defaults import SEARCH_OPTIONS

Given = Mapping[str, Any]
# These mean the same for a window as for the whole recording, or are made to.
_BY_WINDOW = {
    *Options.__dataclass_fields__, "prompt", "include", "exclude", "clauses", "inflect", "stop", "include_stop", "seed",
    "bias", "language", "preset", "hint", "ignore_case", "whole_words",
}  # fmt: skip


class SpeechParser:
    """``compile`` and ``parse`` are those of a request for one window."""

    def __init__(
        self,
        model: Family,
        config: Any,
        compile: Callable[[Given], Program],
        parse: Callable[[Given, Program], Request],
    ) -> None:
        self._model, self._config, self._compile, self._parse = model, config, compile, parse
        last = getattr(config, "no_timestamps_token_id", None)
        # Every Whisper tokenizer has <|startofprev|>, <|nospeech|> and <|notimestamps|> in a row.
        self._marks = None if last is None else Marks(last - 2, last - 1, model.context_length or 0)

    def parse(self, given: Given, program: Program) -> Request:
        recording = Recording(given["prompt"], self._model.config)
        given = {**given, "prompt": recording[0]}
        others = [name for name, value in given.items() if name not in _BY_WINDOW and value]
        one_search = given.get("preset") not in (None, "auto") or any(given.get(n) is not None for n in SEARCH_OPTIONS)
        words = {} if one_search or {*others} - {"ordered", "openers"} or not self._marks else rewarded_words(program)
        if words:
            biases = checked_bias(given["bias"]).items()
            given["bias"] = {phrase: weight for phrase, weight in biases if weight < 0 or not is_words(phrase)}
        if len(recording) > 1:
            others += [repr(clause) for clause in program.given if clause not in program.clauses]
            if others or not self._marks:
                cause = others[0] if others else "a generation config without no_timestamps_token_id"
                raise InputError(f"{cause} does not go with audio of more than {recording.window_seconds:g} seconds")
            return self._long(given, program, recording, words, self._marks)
        if not words:
            return self._parse(given, program)
        plain = self._parse(given, self._compile(given))
        strategies = [self._window(plain, at, words) for at in range(len(plain.tasks))]
        return _whole(plain, program, strategies)

    def _long(
        self, given: Given, program: Program, recording: Recording, words: dict[str, float], marks: Marks
    ) -> Request:
        clauses = checked_clauses(given.get("include"), "include") + checked_clauses(given.get("clauses"), "clauses")
        bans = [clause for clause in clauses if len(negated(clause)) == 1 and not required(clause)]
        clauses = [clause for clause in clauses if clause not in bans]
        given = {**given, "include": None, "clauses": bans}
        free = self._parse(given, self._compile(given))
        if free.tasks[0].outputs > 1:
            raise InputError(
                f"audio of more than {recording.window_seconds:g} seconds has no n-best list. Use do_sample"
            )
        codes = {token: code for code, token in (getattr(self._config, "lang_to_id", None) or {}).items()}
        given |= {"language": codes.get(free.tasks[0].prompt[1]), "seed": 0}  # each task has its seed already

        def transcribe(task: Task, counts: Mapping[int, int]) -> Strategy:
            request = free
            if counts:
                ways = {index: required(clauses[index]) for index in counts}
                asked = given | {"include": [AtLeast(n, ways[at]) for at, n in counts.items() if ways[at]]}
                request = self._parse(asked, self._compile(asked))
            own = request.tasks[0]._replace(source=task.source, seed=task.seed, observer=task.observer)
            return self._window(request, 0, words)(own)

        strategy = functools.partial(long_audio, windows=recording, transcribe=transcribe, marks=marks)
        return _whole(free, program, [strategy] * len(free.tasks))

    def _window(self, plain: Request, at: int, words: dict[str, float]) -> Callable[[Task], Strategy]:
        def transcribe(task: Task) -> Strategy:
            return plain.strategies[at](task._replace(program=plain.program))

        if not words or not self._marks:
            return transcribe
        return functools.partial(hot_words, transcribe=transcribe, words=words, marks=self._marks)


def _whole(plain: Request, program: Program, strategies: list[Any]) -> Request:
    tasks = [task._replace(program=program) for task in plain.tasks]
    conclude = functools.partial(outputs.result, "speech", ())
    return plain._replace(tasks=tasks, strategies=strategies, conclude=conclude, program=program)
