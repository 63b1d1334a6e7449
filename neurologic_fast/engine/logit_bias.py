"""A request's bias on token ids. It is added to the logits of its own rows, before any strategy sees them."""

from typing import NamedTuple

from torch import Tensor

from ..common.tensors import upload


class LogitBias(NamedTuple):
    tokens: Tensor  # [n], distinct, on the host
    values: Tensor  # [n]

    def add(self, logits: Tensor, rows: Tensor | None = None) -> None:
        """To ``logits`` [rows, vocab] in place, or only to the ``rows`` [rows] that are True."""
        tokens, values = upload(self, logits.device)
        values = values.expand(len(logits), -1) if rows is None else values * rows[:, None]
        logits.index_add_(1, tokens, values.to(logits.dtype))
