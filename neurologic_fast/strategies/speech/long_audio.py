"""A long recording, one window after another.

Bans and hot words hold in every window. A clause that the whole transcript lacks is then asked of the window that
sounds most like it.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ...constraints.formula import required, text_of
from ...constraints.interface import Leeway
from ...engine.calls import Calls, Extend, Strategy
from ...search.task import Hypothesis, Task
from ..relay import unstreamed
from ..single import rescored
from ..unconstrained import Checker
from .common import SILENT, Marks
from .sounds import likeness, spans

# Transcribes a window, in which each clause, by its index, must occur so many times.
Transcribe = Callable[[Task, Mapping[int, int]], Strategy]
_DOUBTED = -1.0  # mean log-probability, below which OpenAI's Whisper drops the text of a silent window
_FILLER = 3  # tokens. Whisper is sure of " you" in silence.


def long_audio(task: Task, windows: Sequence[Sequence[int]], transcribe: Transcribe, marks: Marks) -> Strategy:
    checker, shown = Checker(task), task._replace(program=task.program.without_constraints(), prompt=task.prompt[:1])
    heard: list[Hypothesis] = []
    parts: list[Hypothesis] = []
    for window in windows:
        # This call also lets a stream show the earlier windows, unless a clause may yet change them.
        earlier = [] if task.program.clauses else _tokens(parts)
        logits = yield Extend(shown._replace(source=window, earlier=earlier), [()])
        silent = float(logits[0].float().softmax(0)[marks.no_speech]) > SILENT
        one = (yield from unstreamed(transcribe(task._replace(source=window), {})))[0]
        if silent and (len(one.tokens) <= _FILLER or one.logprob < _DOUBTED * len(one.tokens)):
            one = Hypothesis([], [], 0.0, [], "stop")
        heard.append(one)
        parts = yield from _joined(task, windows, parts, one)
        if one.tokens and one.finish_reason == "stop" and one.tokens[-1] not in task.options.eos_token_id:
            break  # a stop string

    for at, clauses in _places(task, checker, parts).items():
        met, others = _met(checker, parts), _met(checker, parts[:at] + parts[at + 1 :])
        goals = zip(task.program.goals, met, others, strict=False)
        asked = Counter(index for (index, _), now, elsewhere in goals if (now or index in clauses) and not elsewhere)
        heard[at] = (yield from unstreamed(transcribe(task._replace(source=windows[at]), asked)))[0]
        parts = []
        for one in heard:
            parts = yield from _joined(task, windows, parts, one)

    last = next((one for one in reversed(heard) if one.tokens), heard[-1])
    end = slice(len(_without_end(task, last).tokens), None)
    whole = Hypothesis(
        _tokens(parts) + last.tokens[end],
        [logprob for one in parts for logprob in one.token_logprobs] + last.token_logprobs[end],
        0.0,
        list(map(bool, _met(checker, parts)))[: len(task.program.clauses)],
        "length" if any(one.finish_reason == "length" for one in heard) else "stop",
    )
    return [whole.normalized(whole.logprob, task.options.length_penalty)]


def _joined(
    task: Task, windows: Sequence[Sequence[int]], parts: list[Hypothesis], new: Hypothesis
) -> Calls[list[Hypothesis]]:
    """The parts and one more. If a banned phrase would run across the pause between them, a mark shows the pause."""
    new, before = _without_end(task, new), _tokens(parts)[-64:]

    def clean(mark: list[int]) -> bool:
        text = task.program.vocabulary.decode(before + mark + new.tokens)
        return not any(bans.find(text, True) for bans in task.program.ban_lists)

    marks = [[], *filter(None, map(task.program.vocabulary.spell, (",", ";", "…")))]
    if mark := next(filter(clean, marks), None):
        marked = new._replace(tokens=mark + new.tokens)
        (new,) = yield from rescored(task._replace(source=windows[len(parts)]), [marked])
    return [*parts, new]


def _places(task: Task, checker: Checker, parts: list[Hypothesis]) -> dict[int, set[int]]:
    """For the windows that must change, the clauses that each is to meet."""
    program, places = task.program, dict[int, set[int]]()
    missing = [at for at, met in enumerate(_met(checker, parts)[: len(program.clauses)]) if not met]
    texts = [[span.text for span in spans(program.vocabulary, one.tokens)] for one in parts] if missing else []
    for index in missing:
        if phrases := [text_of(phrase) for phrase in required(program.clauses[index])]:
            # Where the phrase stands already, it cannot be what was misheard.
            scores = [likeness(phrases, some) for some in texts]
            best = [one[one < 0.999].max(initial=0) for one in scores]
            places.setdefault(best.index(max(best)), set()).add(index)
    return places


def _met(checker: Checker, parts: list[Hypothesis]) -> bytes:
    """For each goal."""
    constraint, pieces = checker.constraint, checker.constraint.vocabulary.pieces
    state = constraint.start("")
    for token in _tokens(parts):  # a stop string that a window has passed over is no reason to stop counting
        state = constraint.advance(state, pieces[token], token, Leeway.FORCED) or constraint.advance(state, b" ")
    return constraint.status(state).met


def _without_end(task: Task, one: Hypothesis) -> Hypothesis:
    size = len(one.tokens) - bool(one.tokens and one.tokens[-1] in task.options.eos_token_id)
    return one._replace(tokens=one.tokens[:size], token_logprobs=one.token_logprobs[:size])


def _tokens(parts: list[Hypothesis]) -> list[int]:
    return list(itertools.chain.from_iterable(one.tokens for one in parts))
