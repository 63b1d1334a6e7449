"""Grouped top-k: fill a beam round-robin from groups of candidates."""

import torch
from torch import Tensor

from . import native
from .backend import use_native, use_triton
from .constants import MAX_CANDIDATES


def grouped_topk(scores: Tensor, groups: Tensor, k: int, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Take every group's best, then every group's second, and so on; each round in order of score.

    ``scores`` (float32) and ``groups`` (any int64 labels) are [batch, n]. Returns the columns taken and the round
    of each, both [batch, k] int64 and -1 once none is left. Ties go to the lowest column. A NaN or -inf score is
    never taken.
    """
    if use_triton(backend, scores.device):
        from ._triton import select as kernels

        if scores.shape[1] <= MAX_CANDIDATES:  # for more, the sorts below serve on a GPU too
            return kernels.grouped_topk(scores, groups, k)
    if use_native(backend, scores.device) and scores.dtype != torch.float64:
        return native.kernels().grouped_topk(scores.float(), groups.long(), k, None, None)
    n = scores.shape[1]
    valid = scores > -torch.inf
    columns = scores.masked_fill(~valid, -torch.inf).argsort(dim=1, descending=True, stable=True)
    labels, places = groups.gather(1, columns).sort(dim=1, stable=True)  # by group, and by score inside each
    index = torch.arange(n, device=scores.device)
    rounds = index - (index * (labels != labels.roll(1, 1))).cummax(1).values
    order = torch.where(places < valid.sum(1, keepdim=True), rounds * n + places, n * n)
    order = torch.nn.functional.pad(order, (0, max(0, k - n)), value=n * n).topk(k, largest=False).values
    none = order == n * n
    return columns.gather(1, order % n).masked_fill_(none, -1), (order // n).masked_fill_(none, -1)
