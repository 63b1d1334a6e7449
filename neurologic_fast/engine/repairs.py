"""What every search gets before its strategy sees it: a repair if it needs one, and its scorer's verdicts."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..common.profiling import Meter
from ..search.hypotheses import Searched
from ..search.repair import repaired
from ..search.task import Hypothesis, Task
from .calls import Calls, Compute, Score, Search, Strategy


def with_repairs(strategy: Strategy, unusable: Callable[[Task], set[int]], meter: Meter) -> Strategy:
    """``strategy``, as the engine runs it."""

    def repair(task: Task, searched: Searched) -> Hypothesis:
        with torch.inference_mode(), meter.phase("repair"):
            found = searched.found
            return repaired(task, found[0].tokens if found else searched.tokens, unusable(task), bool(found))

    def concluded(task: Task, searched: Searched) -> Calls[list[Hypothesis]]:
        found = searched.found
        if not found or not all(found[0].met):
            one = yield Compute(functools.partial(repair, task, searched))
            if all(one.met) or not found:
                rows = yield Score(task, one.tokens)
                one = one._replace(token_logprobs=[row[0] for row in rows])
                found = [one.normalized(one.logprob, task.options.length_penalty)]
        if task.rescorer:
            with meter.phase("judge"):
                found = task.rescorer.conclude(found)
        return found

    answer: Any = None
    while True:
        try:
            asked = strategy.send(answer)
        except StopIteration as end:
            return end.value
        answer = yield asked
        if isinstance(asked, Search):
            answer = yield from concluded(asked.task, answer)
        elif isinstance(asked, list):
            for at, search in enumerate(asked):
                answer[at] = yield from concluded(search.task, answer[at])
