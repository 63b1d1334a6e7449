"""From the hypotheses of a request to its result."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence

from ..constraints.formula import Clause
from ..constraints.program import Program
from ..constraints.spec.matches import matches_of
from ..constraints.spec.spans import restored
from ..engine.request import Request
from ..search.task import Hypothesis, Task
from .result import Result, Term

# A clause is forced if its tokens and the next cost more nats than these: in regret where that is known, else in all.
_HIGH_REGRET, _HIGH_SURPRISE = 4.0, 14.0


def result(strategy: str, terms: Sequence[Term], request: Request, found: list[list[Hypothesis]]) -> Result:
    """``found`` has each task's hypotheses."""
    n, first = len(request.openers), request.tasks[0]
    best: list[Result] = []
    for at in range(0, len(found), n):  # each sample, or the one search
        searches = zip(request.tasks[at : at + n], request.openers, found[at : at + n], strict=True)
        outputs = [(task, opener, one) for task, opener, several in searches for one in several]
        outputs.sort(key=lambda output: (len(_unmet(request.program, output[0], output[2])), -output[2].score))
        if first.token_filter or not request.program.unconstrained:
            distinct: dict[tuple[str | None, str], tuple[Task, str | None, Hypothesis]] = {}
            for task, opener, one in outputs:
                distinct.setdefault((opener, task.text(one.tokens)), (task, opener, one))
            outputs = list(distinct.values())
        best += [_output(request, *output, strategy, terms) for output in outputs[: first.outputs]]
    return dataclasses.replace(best[0], nbest=best)


def _output(
    request: Request, task: Task, opener: str | None, found: Hypothesis, strategy: str, terms: Sequence[Term]
) -> Result:
    program = request.program
    unmet, whole = _unmet(program, task, found), task.whole_text(found.tokens)
    thought = task.whole_text(found.tokens[: found.thinking]) if found.thinking else ""
    before, n = thought[-1:] or program.vocabulary.last_character(task.prompt), len(thought)
    whole = restored(whole, task.masks, True) if task.masks else whole
    matches = [span and (span[0] + n, span[1] + n) for span in matches_of(program, whole[n:], before)]
    spans = zip(program.given, matches, strict=False)
    forced = [copy.copy(clause) for clause, span in spans if span and _forced(task, found, whole, span)]
    text = task.text(found.tokens)
    return Result(
        text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict,
        finish_reason=found.finish_reason, token_logprobs=found.token_logprobs, terms=list(terms), matches=matches,
        strategy=strategy, forced=forced,
    )  # fmt: skip


def _unmet(program: Program, task: Task, found: Hypothesis) -> list[Clause | str]:
    """The clauses in the caller's order, and then the names of the other rules."""
    met, names = found.met[: len(program.clauses)], list[Clause | str]()
    if spec := program.spec:
        answer = task.after(found.tokens[: found.thinking])._replace(written=0)
        met += spec.verdict(
            answer.whole_text(found.tokens[found.thinking :]), program.vocabulary.last_character(answer.prompt)
        )
        names = [rule.name for rule in spec.rules[len(spec.clauses) :]]
        names.append(f"{spec.shape.format}: the text is not whole within max_new_tokens={task.options.max_new_tokens}")
    unmet = [
        copy.copy(clause) for clause, at in zip(program.given, program.places, strict=True) if not all(met[at : at + 1])
    ]
    # The guide to a whole output's regex only says again what the format does.
    return [
        *unmet,
        *(name for name, own in zip(names, met[len(program.given) :], strict=False) if not own and name != "regex"),
    ]


def _forced(task: Task, found: Hypothesis, text: str, span: tuple[int, int]) -> bool:
    # In bytes from the end, since a tokenizer may drop the first space.
    start, end = (len(text[at:].encode()) for at in span)
    sizes = [len(task.program.vocabulary.pieces[token]) for token in reversed(found.tokens)]
    costs = found.regrets or [-logprob for logprob in found.token_logprobs]
    places = zip(itertools.accumulate(sizes), sizes, reversed(costs), strict=False)
    cost = sum(cost for first, size, cost in places if first >= end and first - size < start)
    return cost > (_HIGH_REGRET if found.regrets else _HIGH_SURPRISE)
