"""Vocabulary scan: partial results for each tile of a row, then a merge."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..scan import Scan
from .common import finite_or_zero, launch

_TILE = 4096
_PICKS = 128


@triton.jit(do_not_specialize=["k"])
def _tile_kernel(
    logits: tl.tensor, blocked: tl.tensor, stats: tl.tensor, values: tl.tensor, ids: tl.tensor,
    row_stride: int, blocked_stride: int, vocab: int, k: int,
    MASKED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    part = row * tl.num_programs(1) + tl.program_id(1)
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * row_stride + token, token < vocab, float("-inf")).to(tl.float32)
    clean = tl.where(x == x, x, float("-inf"))
    peak = tl.max(clean)
    tl.store(stats + 2 * part, peak)
    tl.store(stats + 2 * part + 1, tl.sum(tl.exp(x - finite_or_zero(peak))))  # a NaN logit survives in the sum
    if MASKED:
        clean = tl.where(tl.load(blocked + row * blocked_stride + token, token < vocab, 1) != 0, float("-inf"), clean)
    place = 0
    while place < k:
        best = tl.max(clean)
        winner = tl.min(tl.where(clean == best, token, vocab))
        tl.store(values + part * k + place, best)
        tl.store(ids + part * k + place, winner)
        clean = tl.where(token == winner, float("-inf"), clean)
        place += 1


@triton.jit(do_not_specialize=["k", "picks"])
def _merge_kernel(
    logits: tl.tensor, pick: tl.tensor, stats: tl.tensor, values: tl.tensor, ids: tl.tensor,
    out_lse: tl.tensor, out_ids: tl.tensor, out_logprobs: tl.tensor, out_picked: tl.tensor,
    row_stride: int, vocab: int, tiles: int, k: int, picks: int,
    TILES: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    real = tl.arange(0, TILES) < tiles
    part = row * tiles + tl.arange(0, TILES)
    peaks = tl.load(stats + 2 * part, real, float("-inf"))
    shift = finite_or_zero(tl.max(peaks))
    lse = shift + tl.log(tl.sum(tl.load(stats + 2 * part + 1, real, 0.0) * tl.exp(peaks - shift)))
    tl.store(out_lse + row, lse)

    head = tl.zeros((TILES,), tl.int32)  # each tile's list is sorted, so only its head can win
    place = 0
    while place < k:
        offered = tl.load(values + part * k + head, real, float("-inf"))
        token = tl.load(ids + part * k + head, real, vocab)
        best = tl.max(offered)
        winner = tl.min(tl.where(offered == best, token, vocab))
        found = best > float("-inf")
        tl.store(out_ids + row * k + place, tl.where(found, winner, -1))
        tl.store(out_logprobs + row * k + place, tl.where(found, best - lse, best))
        head += (token == winner).to(tl.int32)
        place += 1

    done = 0
    while done < picks:
        column = done + tl.arange(0, PICKS)
        named = tl.load(pick + row * picks + column, column < picks, -1)
        x = tl.load(logits + row * row_stride + named, named >= 0, float("-inf")).to(tl.float32)
        tl.store(out_picked + row * picks + column, tl.where(x == float("-inf"), x, x - lse), column < picks)
        done += PICKS


def vocab_scan(logits: Tensor, k: int, blocked: Tensor | None, pick: Tensor) -> Scan:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, _TILE)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return logits.new_empty(rows, *shape, dtype=dtype)

    partial = empty(tiles, 2), empty(tiles, k), empty(tiles, k, dtype=torch.int32)
    out = Scan(empty(), empty(k, dtype=torch.int64), empty(k), empty(pick.shape[1]))
    mask = logits if blocked is None else blocked.contiguous()
    launch(
        _tile_kernel, (rows, tiles), logits, mask, *partial,
        logits.stride(0), vocab if mask.dim() == 2 else 0, vocab, k,
        MASKED=blocked is not None, TILE=min(_TILE, triton.next_power_of_2(vocab)), num_warps=8,
    )  # fmt: skip
    launch(
        _merge_kernel, (rows,), logits, pick.contiguous(), *partial, *out,
        logits.stride(0), vocab, tiles, k, pick.shape[1],
        TILES=triton.next_power_of_2(tiles), PICKS=_PICKS, num_warps=1,
    )  # fmt: skip
    return out
