"""Any strategy, with a rule that changes the scores of each next token."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.calls import Extend, Search, Strategy
from ..plugins.host_scores import HostProcessors
from ..search.task import Overrulable, Task
from .relay import relayed
from .single import rescored

# New scores [rows, vocab], from a task, its prompt with the new tokens [rows, length], and the scores.
TokenRule = Callable[[Task, Tensor, Tensor], Tensor]


def under_rule(task: Task, strategy: Callable[[Task], Strategy], rule: TokenRule) -> Strategy:
    """Its outputs have the model's own log-probabilities. Those of a plain search are ranked by the changed ones."""
    scores: dict[tuple[int, ...], float] = {}

    def ask(call: Any) -> Any:
        if isinstance(call, list):
            return list(map(ask, call))
        if isinstance(call, Search):
            return call._replace(task=_with_rule(call.task, rule))
        # A model that runs ahead scans its logits before they are changed.
        return call._replace(scans=()) if isinstance(call, Extend) else call

    def answer(call: Any, given: Any) -> Any:
        if isinstance(call, Search) and task.program.unconstrained:
            scores.update((tuple(one.tokens), one.score) for one in given)
        if not isinstance(call, Extend):
            return given
        texts = (torch.tensor([[*call.task.prompt, *text]], device=given.device) for text in call.texts)
        return torch.cat([rule(call.task, ids, row[None].float()) for ids, row in zip(texts, given, strict=True)])

    found = yield from rescored(task, (yield from relayed(strategy(task), ask, answer)))
    return [one._replace(score=scores.get(tuple(one.tokens[one.thinking :]), one.score)) for one in found]


def _with_rule(task: Task, rule: TokenRule) -> Task:
    """Host rules come last, since they keep only the likeliest tokens."""
    host = task.processors if isinstance(task.processors, HostProcessors) else None
    earlier = host.callers if host else task.processors
    ruled = _Ruled(task, (*earlier.rules, rule) if isinstance(earlier, _Ruled) else (rule,))
    if host:
        host.callers = ruled
    return task._replace(processors=host or ruled)


@dataclasses.dataclass(eq=False)
class _Ruled(Overrulable):
    """As a search's ``Processors``."""

    task: Task
    rules: Sequence[TokenRule]
    reserved: int = 0
    changes_scores: bool = True
    stops_outputs: bool = False
    truncates: bool = False

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        written, scores = tokens.flatten(0, 1), logprobs.flatten(0, 1)
        ids = torch.cat([written.new_tensor(self.task.prompt).expand(len(written), -1), written], 1)
        for rule in self.rules:
            scores = rule(self.task, ids, scores)
        return scores.view_as(logprobs)

    def truncated(self, logprobs: Tensor) -> Tensor:
        return torch.zeros_like(logprobs, dtype=torch.bool)

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        return tokens.new_zeros(tokens.shape[:2], dtype=torch.bool)
