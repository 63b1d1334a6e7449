"""A caller's logits processors and stopping criteria, as transformers calls them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList


class CallersProcessors:
    """They expect every row of the batch at every step, so the rows that have ended are shown as padding.

    ``prefix`` [rows, length] is the ids before the first new token.
    """

    def __init__(self, prefix: Tensor, processors: Any, warpers: Any, criteria: Any, reserved: int) -> None:
        self._prefix, self._criteria, self.reserved = prefix, StoppingCriteriaList(criteria), reserved
        self._processors, self._warpers = LogitsProcessorList(processors), LogitsProcessorList(warpers)
        self.changes_scores, self.truncates, self.stops_outputs = bool(processors), bool(warpers), bool(criteria)
        self._written = prefix.new_zeros(len(prefix), 1, 0)  # the first beam of each row, when it was last seen

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        scores = logprobs.new_zeros(len(self._prefix), *logprobs.shape[1:])
        scores[rows] = logprobs
        return self._processors(self._ids(rows, tokens), scores.flatten(0, 1)).view_as(scores)[rows]

    def truncated(self, logprobs: Tensor) -> Tensor:
        idle = logprobs[:, :1] == -torch.inf  # a row without tokens would give the warpers NaN
        return self._warpers(self._prefix[:1].expand(len(idle), -1), logprobs.masked_fill(idle, 0.0)) == -torch.inf

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        return self._criteria(self._ids(rows, tokens), None).view(len(self._prefix), -1)[rows]

    def _ids(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        _, n, length = tokens.shape
        self._written = torch.nn.functional.pad(self._written, (0, length - self._written.shape[2]))
        self._written[rows] = tokens[:, :1]
        written = self._written.repeat(1, n, 1)
        written[rows] = tokens
        return torch.cat([self._prefix[:, None].expand(-1, n, -1), written], 2).flatten(0, 1)
