"""Randomness as a function of where a choice is made.

A draw depends on the request's seed and its place in the search, and on no generator's state. So a row of a batch
equals its solo run, a pruned candidate changes nothing for the others, and a step that is run again draws the same.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.constants import MULTIPLIERS, OFFSETS, PRIME, SALT

from .settings import Layout, Settings


def hash_combine(key: Any, *parts: Tensor | int) -> Any:
    """Hash whole numbers into ``key``; they broadcast, and may all be Python's."""
    for part in parts:
        key = (key + part + SALT) % PRIME
        for multiplier in MULTIPLIERS:
            key = (key ^ key >> 15) * multiplier % PRIME
    return key


def sample_keys(layout: Layout, settings: Settings, written: Tensor) -> Tensor:
    """[R, K]. Near a baseline every beam gets the baseline's noise, so that its path again costs nothing."""
    return hash_combine(
        settings.seed,
        written + 1,
        torch.arange(layout.num_beams, device=written.device) * (not layout.objective.changes_scores),
    )


@functools.cache
def gumbel_rows(vocab: int, device: torch.device) -> Tensor:
    """[offsets, vocab], as overlapping windows of one table: the argmax of logits plus a row is a sample."""
    table = np.random.RandomState(0).gumbel(size=OFFSETS + vocab - 1).astype(np.float32)  # a frozen stream
    return torch.from_numpy(table).to(device).unfold(0, vocab, 1)


def gumbel(key: Tensor, vocab: int, tokens: Tensor | None = None) -> Tensor:
    """For each key, noise for the whole vocabulary, or for its ``tokens`` [..., n]."""
    rows = gumbel_rows(vocab, key.device)
    return rows[key % OFFSETS] if tokens is None else rows[key[..., None] % OFFSETS, tokens]
