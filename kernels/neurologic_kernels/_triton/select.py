"""Grouped top-k. A batch row's candidates stay in one block's registers, and each of the k is one reduction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import MAX_CANDIDATES
from .common import absent, block, carve, kernel, launch

CANDIDATE_BLOCKS = (256, 1024, 4096, MAX_CANDIDATES)
_LAST_COLUMN, _LAST_ROUND = tl.constexpr(0xFFFF), tl.constexpr(0x3FFF)


@triton.jit
def sort_key(score: tl.tensor, column: tl.tensor) -> tl.tensor:
    """48 bits that are greatest for the best score, and then for the lowest column; -1 for NaN and -inf."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 0x7FFFFFFF + 1
    return tl.where(score > float("-inf"), (ordered << 16) | (column ^ _LAST_COLUMN), -1)


@triton.jit
def column_of(key: tl.tensor) -> tl.tensor:
    return ~key & _LAST_COLUMN


@kernel
def _select_kernel(
    scores: tl.tensor, groups: tl.tensor, valid: tl.tensor, ends: tl.tensor, columns: tl.tensor, rounds: tl.tensor,
    n: int, k: int, masked: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    batch, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    cell, open_ = batch * n + column, column < n
    if masked != 0:
        open_ = (tl.load(valid + cell, open_, 0) != 0) & (tl.load(ends + cell, open_, 0) == 0)
    group = tl.load(groups + cell, open_, 0)
    key = sort_key(tl.load(scores + cell, open_, float("-inf")), column)
    one_round = tl.full((), 1 << 48, tl.int64)
    key = tl.where(key >= 0, key + one_round * _LAST_ROUND, key)
    place, best = 0, tl.max(key)
    while (place < k) & (best >= 0):
        winner = column_of(best)
        tl.store(columns + batch * k + place, winner)
        tl.store(rounds + batch * k + place, (best >> 48) ^ _LAST_ROUND)
        key = tl.where(key == best, -1, tl.where(group == tl.load(groups + batch * n + winner), key - one_round, key))
        place, best = place + 1, tl.max(key)
    while place < k:
        tl.store(columns + batch * k + place + column, -1, place + column < k)
        tl.store(rounds + batch * k + place + column, -1, place + column < k)
        place += BLOCK


def candidate_block(n: int) -> dict[str, int]:
    size = block(n, CANDIDATE_BLOCKS)
    return {"BLOCK": size, "num_warps": min(16, max(1, size // 256))}


def empty_selection(like: Tensor, k: int) -> list[Tensor]:
    return carve(like, *[(torch.int64, [len(like), k])] * 2)


def select_into(
    out: list[Tensor], scores: Tensor, groups: Tensor, valid: Tensor | None = None, ends: Tensor | None = None
) -> None:
    """Of the candidates that are ``valid``, and not among those that are ``ends``. All are contiguous."""
    n, k = scores.shape[1], out[0].shape[1]
    masks = (absent(torch.bool, scores.device),) * 2 if valid is None else (valid, ends)
    launch(
        _select_kernel, (len(scores),), scores, groups, *masks, *out, n, k, int(valid is not None), **candidate_block(n)
    )


def grouped_topk(scores: Tensor, groups: Tensor, k: int) -> tuple[Tensor, Tensor]:
    out = empty_selection(scores, k)
    select_into(out, scores.float().contiguous(), groups.contiguous())
    return out[0], out[1]
