"""A generation config's ``begin_suppress_tokens``, with which no text may begin.

A text seldom does, and a rule for one step would slow every other. So the rule applies only in a second attempt.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..engine.calls import Extend, Search, Strategy
from ..search.task import Task
from .relay import relayed, unstreamed
from .single import rescored


def without_suppressed(task: Task, strategy: Callable[[Task], Strategy]) -> Strategy:
    found = yield from (strategy(task) if task.outputs == 1 else unstreamed(strategy(task)))
    allowed = [one for one in found if set(one.tokens[:1]).isdisjoint(task.never_first)]
    if allowed[: task.outputs] == found[: task.outputs]:
        return allowed

    def ask(call: object) -> object:
        if isinstance(call, list):
            return list(map(ask, call))
        if isinstance(call, Search) and not call.task.written:
            return call._replace(task=call.task._replace(processors=_Suppress(task.never_first)))
        # A model that runs ahead scans its logits before they are masked.
        return call._replace(scans=()) if isinstance(call, Extend) else call

    def answer(call: object, logits: Tensor) -> Tensor:
        if isinstance(call, Extend) and not call.task.written and not call.texts[0]:
            return _masked(logits, task.never_first)
        return logits

    return (yield from rescored(task, (yield from relayed(strategy(task), ask, answer))))


@dataclasses.dataclass(eq=False)
class _Suppress:
    """As a search's ``Processors``."""

    ids: Sequence[int]
    reserved: int = 0
    changes_scores: bool = True
    stops_outputs: bool = False
    truncates: bool = False

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        return logprobs if tokens.shape[2] else _masked(logprobs, self.ids)

    def truncated(self, logprobs: Tensor) -> Tensor:
        return torch.zeros_like(logprobs, dtype=torch.bool)

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        return tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)


def _masked(scores: Tensor, ids: Sequence[int]) -> Tensor:
    return scores.index_fill(-1, torch.tensor(ids, device=scores.device), -torch.inf)
