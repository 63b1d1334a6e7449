"""A generation config's ``begin_suppress_tokens``, with which no text may begin.

A text seldom does, and a rule for one step would slow every other. So the rule applies only in a second attempt.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..engine.calls import Strategy
from ..search.task import Task
from .relay import unstreamed
from .token_rules import under_rule


def without_suppressed(task: Task, strategy: Callable[[Task], Strategy]) -> Strategy:
    found = yield from (strategy(task) if task.outputs == 1 else unstreamed(strategy(task)))
    allowed = [one for one in found if set(one.tokens[:1]).isdisjoint(task.never_first)]
    if allowed[: task.outputs] == found[: task.outputs]:
        return allowed

    def rule(own: Task, ids: Tensor, scores: Tensor) -> Tensor:
        if own.written or ids.shape[1] > len(own.prompt):
            return scores
        return scores.index_fill(-1, ids.new_tensor(task.never_first), -torch.inf)

    return (yield from under_rule(task, strategy, rule))
