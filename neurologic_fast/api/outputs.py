"""From the hypotheses of a request to its result."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence

from ..constraints.check import check
from ..constraints.formula import Clause
from ..constraints.spans import restored
from ..engine.request import Request
from ..search.parts import Parts, ToolUse
from ..search.task import Hypothesis, Task
from ..strategies.openers import by_opener
from .result import Result, Term

# A clause is forced if its tokens and the next cost more nats than these: in regret where that is known, else in all.
_HIGH_REGRET, _HIGH_SURPRISE = 4.0, 14.0


def result(strategy: str, terms: Sequence[Term], request: Request, found: list[list[Hypothesis]]) -> Result:
    """``found`` has each task's hypotheses."""
    n, first, found = len(request.openers), request.tasks[0], by_opener(request.tasks, found)
    best: list[Result] = []
    for at in range(0, len(found), n):  # each sample, or the one search
        searches = zip(request.tasks[at : at + n], request.openers, found[at : at + n], strict=True)
        outputs = [(task, opener, one) for task, opener, several in searches for one in several]
        outputs.sort(key=lambda output: (output[2].met.count(False), -output[2].score))
        if first.token_filter or not request.program.unconstrained:
            distinct: dict[tuple[str | None, object], tuple[Task, str | None, Hypothesis]] = {}
            for task, opener, one in outputs:
                distinct.setdefault((opener, one.parts or task.text(one.tokens)), (task, opener, one))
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
    parts, answer = found.parts or task.parts(task.text(found.tokens)), task.aside(found.tokens[: found.thinking])
    before = request.program.vocabulary.last_character(answer.prompt)
    cut_at = task.options.max_new_tokens if found.finish_reason == "length" else None
    matches: list[tuple[int, ...] | None] = [None for _ in request.program.given]
    forced: list[Clause] = []
    if task.tools and (parts.calls or task.tools.required):
        unmet = _call_faults(task.tools, parts, before, cut_at)
    else:
        unmet, places, copied = check(request.program, parts.text, before, cut_at)
        matches = [*places, *copied]
        whole = answer.whole_text(found.tokens[found.thinking :])
        whole = restored(whole, task.masks, True) if task.masks else whole
        spans = zip(request.program.given, places, strict=True)
        forced = [copy.copy(clause) for clause, span in spans if span and _forced(task, found, whole, span)]
    return Result(
        parts.text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict,
        finish_reason=found.finish_reason, token_logprobs=found.token_logprobs, terms=list(terms), matches=matches,
        strategy=strategy, forced=forced, reasoning=parts.reasoning or None, reasoning_tokens=found.thinking,
        tool_calls=[call.as_json() for call in parts.calls],
    )  # fmt: skip


def _call_faults(use: ToolUse, parts: Parts, before: str, cut_at: int | None) -> list[Clause | str]:
    """Words beside a call need keep only the bans."""
    faults = check(use.bans, parts.text, before).unmet
    for call in parts.calls:
        unmet = check(use.programs[call.name], call.arguments, "", cut_at).unmet
        faults += [f"the call of {call.name}: {fault}" for fault in unmet]
    return faults if parts.calls else [*faults, f"tool_choice: no call fits max_new_tokens={cut_at}"]


def _forced(task: Task, found: Hypothesis, text: str, span: tuple[int, int]) -> bool:
    # In bytes from the end, since a tokenizer may drop the first space.
    start, end = (len(text[at:].encode()) for at in span)
    sizes = [len(task.program.vocabulary.pieces[token]) for token in reversed(found.tokens)]
    costs = found.regrets or [-logprob for logprob in found.token_logprobs]
    places = zip(itertools.accumulate(sizes), sizes, reversed(costs), strict=False)
    cost = sum(cost for first, size, cost in places if first >= end and first - size < start)
    return cost > (_HIGH_REGRET if found.regrets else _HIGH_SURPRISE)
