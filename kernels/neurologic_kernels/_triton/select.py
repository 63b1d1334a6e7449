"""Grouped top-k. A candidate's place is the number of candidates ahead of it, so two counts replace a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import interpreting
from .common import launch


@triton.jit(do_not_specialize=["n", "k"])
def _count_kernel(
    scores: tl.tensor, labels: tl.tensor, out: tl.tensor, out_rounds: tl.tensor, n: int, k: int,
    PLACE: tl.constexpr, BLOCK: tl.constexpr, RIVALS: tl.constexpr,
) -> None:  # fmt: skip
    """First pass: ``labels`` are groups, and the count is the round. With PLACE they are those rounds."""
    batch = tl.program_id(0).to(tl.int64)
    scores += batch * n
    labels += batch * n
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + column, column < n, float("-inf"))
    label = tl.load(labels + column, column < n, 0)
    count = tl.zeros((BLOCK,), tl.int32)
    done = 0
    while done < n:
        rival = done + tl.arange(0, RIVALS)
        rival_score = tl.load(scores + rival, rival < n, float("-inf"))[None, :]
        rival_label = tl.load(labels + rival, rival < n, 0)[None, :]
        better = (rival_score > score[:, None]) | ((rival_score == score[:, None]) & (rival[None, :] < column[:, None]))
        ahead = better & (rival_label == label[:, None])
        if PLACE:
            ahead = ahead | ((rival_label < label[:, None]) & (rival_score > float("-inf")))
        count += tl.sum(ahead.to(tl.int32), 1)
        done += RIVALS
    if PLACE:
        taken = (score > float("-inf")) & (count < k)
        tl.store(out + batch * k + count, column, taken)
        tl.store(out_rounds + batch * k + count, label, taken)
    else:
        tl.store(out + batch * n + column, count, column < n)


def grouped_topk(scores: Tensor, groups: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, n = scores.shape
    scores = scores.contiguous()
    rounds = groups.new_empty(batch, n, dtype=torch.int32)
    columns, taken_rounds = groups.new_full((batch, k), -1), groups.new_full((batch, k), -1)
    block, rivals = (256, 256) if interpreting() else (32, 128)
    grid = batch, triton.cdiv(n, block)
    sizes = {"BLOCK": block, "RIVALS": rivals}
    launch(_count_kernel, grid, scores, groups.contiguous(), rounds, rounds, n, k, PLACE=False, **sizes)
    launch(_count_kernel, grid, scores, rounds, columns, taken_rounds, n, k, PLACE=True, **sizes)
    return columns, taken_rounds
