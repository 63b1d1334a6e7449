"""Rows of the search tree, as the pool keeps them and as the model takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels.forward import PREFIX_LENGTH

from ..common.tensors import rows_of


class Branches(NamedTuple):
    """Rows of the tree, each a prompt and the slots of the tokens after it."""

    prompt: Tensor  # [rows]: its number
    path: Tensor  # [rows, max_tokens]
    length: Tensor  # [rows]: how much of the path is in use

    def select(self, rows: Tensor) -> "Branches":
        """Fork, drop or reorder."""
        return rows_of(self, rows)


class Rows(NamedTuple):
    """The rows of a batch that go through the model."""

    places: Tensor  # [n]: in the batch
    table: Tensor  # [n, PATH + any], as one tensor so that one copy hands it to a graph. A row of zeros is padding.
    vectors: Tensor | None = None  # [n, dim]: embeddings that stand in for the tokens


def tabled(places: Tensor, spans: Tensor, branches: Branches, inputs: Tensor) -> Rows:
    """``spans`` [n, 4] holds the first four columns, and ``inputs`` token ids or embeddings."""
    length, soft = branches.length, inputs.is_floating_point()
    zero = torch.zeros_like(length)
    header = torch.stack([*spans.T, length, spans[:, PREFIX_LENGTH] + length - 1, zero if soft else inputs, zero], 1)
    return Rows(places, torch.cat([header * (length > 0)[:, None], branches.path], 1), inputs if soft else None)
