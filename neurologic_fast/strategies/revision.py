"""A translation or summary must say what its baseline, the unconstrained output, says.

So it is searched again only from where it has to change.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from ..constraints.lazy.prose import SENTENCE_MARKS
from ..constraints.packed import Phrases
from ..engine.calls import Calls, Score, Search, Strategy
from ..search.objectives import NearBaseline
from ..search.options import Options
from ..search.task import Hypothesis, Task
from .single import rescored
from .unconstrained import Checker, unconstrained, wanted

_STRAY_PENALTY, _BREVITY_PENALTY = 1.5, 2.0  # nats
_SHORTEST = 0.82  # of the baseline's length
_SOFT, _STRICT = 1.0, 6.0  # nats for each token by which a repeat grows
_NEARLY_AS_LIKELY = 2.0  # nats. A sentence where a phrase could begin so nearly as well as anywhere may have to change.
# A translation often joins its sentences with commas.
_CLAUSE_ENDS = tuple(mark.encode() for mark in (*SENTENCE_MARKS, "\n", ",", ";"))


def revision(task: Task, narrow: Options, glossed: Sequence[int] | None) -> Strategy:
    """``glossed`` is the source with a glossary's targets in place of its terms.

    A model copies such a word into the place of its own, and makes the words around it agree.
    """
    checker, steering = Checker(task), task._replace(source=glossed) if glossed else task
    baselines, *others = yield [Search(unconstrained(one)) for one in ([task, steering] if glossed else [task])]
    kept = checker.kept(baselines)
    if kept and not checker.rewards:
        return kept
    if others and not checker.rewards and (found := checker.kept(others[0])):
        return (yield from rescored(task, found))

    baseline = (others[0] if others else baselines)[0]
    cut = (yield from _unchanged(steering, checker, baseline.tokens)) if task.program.traits.dense else 0
    search = _near(
        steering._replace(program=task.program.anywhere(), options=narrow.within(task.options)), baseline, cut
    )
    found = yield Search(search, final=not kept)
    found = wanted(task, [one.after(baseline.tokens[:cut], baseline.token_logprobs[:cut]) for one in found])
    return checker.better(kept, (yield from rescored(task, found)) if glossed else found)


def _unchanged(task: Task, checker: Checker, baseline: list[int]) -> Calls[int]:
    """The tokens of the first sentences, which neither break a constraint, nor have or should have a phrase."""
    program, phrases, steps = task.program, checker.constraint.dense(), checker.states(baseline)
    assert isinstance(phrases, Phrases)
    pieces = [program.vocabulary.pieces[token] for token in baseline]
    cuts = [
        at
        for at in range(1, min(len(steps), len(baseline) - 1))
        if pieces[at - 1].endswith(_CLAUSE_ENDS)
        and pieces[at][:1].isspace()
        and phrases.same_match(steps[at - 1], phrases.start(program.vocabulary.last_character(baseline[:at])))
    ]
    if not cuts or task.outputs > 1 or checker.rewards:
        return 0
    met, first = phrases.status(steps[-1]).met, len(baseline)
    starts = [one for one in program.spellings if not met[one.clause]]
    rows = (yield Score(task, baseline, [one.tokens[0] for one in starts])) if starts else []
    for clause in {one.clause for one in starts}:
        chances = [max(p for p, one in zip(row[1:], starts, strict=True) if one.clause == clause) for row in rows]
        first = min(first, next(at for at, p in enumerate(chances) if p >= max(chances) - _NEARLY_AS_LIKELY))
    room = task.options.max_new_tokens - 2 * program.tokens_needed - 8
    return max((cut for cut in cuts if cut <= min(first, room)), default=0)


def _near(search: Task, baseline: Hypothesis, cut: int) -> Task:
    """The search after ``cut`` tokens, held to the baseline's length, and to its freedom from repeats."""
    options, tokens = search.options, baseline.tokens
    minimum, expected = math.ceil(_SHORTEST * len(tokens)), int(1.1 * len(tokens)) + search.program.tokens_needed
    if search.program.clauses:  # room to end by itself, even if the baseline did not
        minimum, expected = (
            min(minimum, options.max_new_tokens * 5 // 8),
            min(expected, options.max_new_tokens * 2 // 3),
        )
    repeats = max(Counter(zip(*(tokens[at:] for at in range(4)), strict=False)).values(), default=1) > 1
    objective = NearBaseline(
        expected_length=expected - cut,
        overrun=max(1, min(max(32, expected // 2), options.max_new_tokens - expected)),
        repeat_penalty=_SOFT if repeats and baseline.finish_reason == "stop" else _STRICT,
        stray_penalty=_STRAY_PENALTY,
        brevity_penalty=_BREVITY_PENALTY * (baseline.finish_reason == "stop"),
        baseline_length=len(tokens) - cut,
    )
    options = dataclasses.replace(options, min_new_tokens=max(options.min_new_tokens, minimum))
    search = search._replace(
        options=options, objective=objective, baseline=tokens[cut:] + _quoted(search.source, tokens)
    )
    return search.after(tokens[:cut])


def _quoted(source: Sequence[int] | None, baseline: list[int]) -> list[int]:
    """The source, if the baseline mostly quotes it. A summary then takes a missing name with the sentence around it."""
    pairs = set(itertools.pairwise(source or ()))
    return (
        [-1, *source]
        if source and 2 * sum(pair in pairs for pair in itertools.pairwise(baseline)) > len(baseline)
        else []
    )
