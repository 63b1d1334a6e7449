"""From the hypotheses of a request to its result."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence

from ..constraints.check import check
from ..constraints.spans import restored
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
        outputs.sort(key=lambda output: (output[2].met.count(False), -output[2].score))
        if first.token_filter or not request.program.unconstrained:
            distinct: dict[tuple[str | None, str], tuple[Task, str | None, Hypothesis]] = {}
            for task, opener, one in outputs:
                distinct.setdefault((opener, task.text(one.tokens)), (task, opener, one))
            outputs = list(distinct.values())
        results: list[Result] = []
        for output in outputs:  # the check has the last word, so another may take the place of one that fails it
            if sum(one.satisfied for one in results) < first.outputs:
                results.append(_output(request, *output, strategy, terms))
        best += sorted(results, key=lambda one: len(one.unmet))[: first.outputs]
    return dataclasses.replace(best[0], nbest=best)


def _output(
    request: Request, task: Task, opener: str | None, found: Hypothesis, strategy: str, terms: Sequence[Term]
) -> Result:
    program, text = request.program, task.text(found.tokens)
    whole, thought = (
        task.whole_text(found.tokens),
        task.whole_text(found.tokens[: found.thinking]) if found.thinking else "",
    )
    if task.masks:
        whole, thought = restored(whole, task.masks, True), restored(thought, task.masks, True)
    before, n = thought[-1:] or program.vocabulary.last_character(task.prompt), len(thought)
    cut_at = task.options.max_new_tokens if found.finish_reason == "length" else None
    unmet, places = check(program, text[n:], before, cut_at)
    matches = [span and (span[0] + n, span[1] + n) for span in places]
    spans = zip(program.given, matches, strict=True)
    forced = [copy.copy(clause) for clause, span in spans if span and _forced(task, found, whole, span)]
    return Result(
        text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict,
        finish_reason=found.finish_reason, token_logprobs=found.token_logprobs, terms=list(terms), matches=matches,
        strategy=strategy, forced=forced,
    )  # fmt: skip


def _forced(task: Task, found: Hypothesis, text: str, span: tuple[int, int]) -> bool:
    # In bytes from the end, since a tokenizer may drop the first space.
    start, end = (len(text[at:].encode()) for at in span)
    sizes = [len(task.program.vocabulary.pieces[token]) for token in reversed(found.tokens)]
    costs = found.regrets or [-logprob for logprob in found.token_logprobs]
    places = zip(itertools.accumulate(sizes), sizes, reversed(costs), strict=False)
    cost = sum(cost for first, size, cost in places if first >= end and first - size < start)
    return cost > (_HIGH_REGRET if found.regrets else _HIGH_SURPRISE)
