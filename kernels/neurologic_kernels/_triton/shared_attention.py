"""The keys that a block of rows has in common, read once for all of them, by matrix products."""

import weakref
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import Context
from ..backend import interpreting
from .common import aligned_kernel, carve, finite_or_zero, kernel, launch, widen_dot

BLOCK_ROWS = tl.constexpr(16)
_STEPS = tl.constexpr(64)
_PROGRAMS = 192  # enough to fill a GPU
_counts: "weakref.WeakKeyDictionary[Context, Tensor]" = weakref.WeakKeyDictionary()  # by the first layer of a pass


class Shared(NamedTuple):
    counts: Tensor  # [blocks] int32: the leading positions that are done
    acc: Tensor  # [splits, rows, heads, dim]
    lse: Tensor  # [splits, rows, heads]


@triton.jit
def slots_at(at: tl.tensor, visible: tl.tensor, start: tl.tensor, length: tl.tensor, path: tl.tensor) -> tl.tensor:
    return tl.where(at < length, start + at, tl.load(path + (at - length), visible & (at >= length), 0))


@triton.jit
def weigh(
    scores: tl.tensor, visible: tl.tensor, distance: tl.tensor, peak: tl.tensor, total: tl.tensor,
    bias: tl.tensor, bias_row: tl.tensor, scale: float, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of the online softmax over raw ``scores`` [queries, keys]."""
    scores *= scale
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 / (1 + tl.exp(-2 * scores / SOFTCAP)) - 1)  # tanh
    if WINDOW is not None:
        visible = visible & (distance < WINDOW)
    if bias is not None:
        scores += tl.load(bias + bias_row[:, None] + distance, visible, 0.0).to(tl.float32)
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = finite_or_zero(new_peak)
    weights = tl.exp(scores - shift[:, None])
    decay = tl.exp(peak - shift)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@kernel
def _count_kernel(counts: tl.tensor, spans: tl.tensor, path_pitch: int, rows: int) -> None:
    """How many leading positions the live rows of a block have in common with its first. No row's own is among them."""
    leader = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row = leader + tl.arange(0, BLOCK_ROWS)
    length, depth = tl.load(spans.prefix_length + row, row < rows, 0), tl.load(spans.path_length + row, row < rows, 0)
    idle, own_length = length + depth == 0, tl.load(spans.prefix_length + leader)
    alike = idle | (tl.load(spans.prefix_start + row, row < rows, 0) == tl.load(spans.prefix_start + leader))
    count = tl.minimum(tl.min(tl.where(idle, own_length, tl.where(alike, length, 0))), own_length)
    maximum = tl.min(tl.where(idle, 1 << 30, tl.where(alike & (length == own_length), depth - 1, 0)))
    maximum = tl.minimum(maximum, tl.load(spans.path_length + leader) - 1)
    done = 0
    while done < maximum:
        step = done + tl.arange(0, _STEPS)[None, :]
        mask = ~idle[:, None] & (step < maximum)
        theirs = tl.load(spans.path + row[:, None] * path_pitch + step, mask, 0)
        differs = mask & (theirs != tl.load(spans.path + leader * path_pitch + step, step < maximum, 0))
        maximum = tl.min(tl.where(differs, step, maximum))
        done += _STEPS
    tl.store(counts + tl.program_id(0), count + tl.maximum(maximum, 0))


@aligned_kernel
def _shared_kernel(
    query: tl.tensor, pool: tl.tensor, bias: tl.tensor, spans: tl.tensor, out: tl.tensor,
    query_stride: int, path_pitch: int, distances: int, rows: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, WIDE: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has GROUP heads that share their keys, of a block of rows, and one split of the positions."""
    count = tl.load(out.counts + tl.program_id(0))
    if count > 0:
        leader, split = tl.program_id(0).to(tl.int64) * BLOCK_ROWS, tl.program_id(2)
        m, lane = tl.arange(0, BLOCK_ROWS * GROUP), tl.arange(0, LANES)[None, :]
        row, head = leader + m // GROUP, tl.program_id(1) * GROUP + m % GROUP
        kv, cell = tl.program_id(1) * GROUP // (HEADS // KV_HEADS), (row < rows)[:, None] & (lane < DIM)
        q = tl.load(query + (row * query_stride + head * DIM)[:, None] + lane, cell, 0.0)
        seen = tl.load(spans.prefix_length + row, row < rows, 0) + tl.load(spans.path_length + row, row < rows, 0)
        start, length = tl.load(spans.prefix_start + leader), tl.load(spans.prefix_length + leader).to(tl.int32)
        position, begin = seen.to(tl.int32) - 1, 0
        if WINDOW is not None:
            begin = tl.maximum(count - WINDOW, 0)
        span = tl.cdiv(tl.cdiv(count - begin, tl.num_programs(2)), KEYS) * KEYS
        end = tl.minimum(count, begin + (split + 1) * span)
        peak, total = tl.full(m.shape, float("-inf"), tl.float32), tl.zeros(m.shape, tl.float32)
        acc = tl.zeros((BLOCK_ROWS * GROUP, LANES), tl.float32)
        for done in range(begin + split * span, end, KEYS):
            at = done + tl.arange(0, KEYS)
            slot = slots_at(at, at < end, start, length, spans.path + leader * path_pitch)
            cells = pool + (slot * (2 * KV_HEADS * DIM) + kv * DIM)[:, None] + lane
            stored = (at < end)[:, None] & (lane < DIM)
            keys, values = tl.load(cells, stored, 0.0), tl.load(cells + KV_HEADS * DIM, stored, 0.0)
            if WIDE:  # three TF32 products come close to float32; a single one would not match the torch reference
                scores = tl.dot(q.to(tl.float32), tl.trans(keys.to(tl.float32)), input_precision="tf32x3")
            else:
                scores = tl.dot(q, tl.trans(keys))
            weights, decay, peak, total = weigh(
                scores, (at < end)[None, :] & (position >= 0)[:, None], position[:, None] - at[None, :], peak, total,
                bias, head * distances, scale, WINDOW, SOFTCAP,
            )  # fmt: skip
            if WIDE:
                acc = acc * decay[:, None] + tl.dot(weights, values.to(tl.float32), input_precision="tf32x3")
            else:
                acc = acc * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        total = tl.where(total == 0, 1.0, total)
        part = (split * rows + row) * HEADS + head
        tl.store(out.acc + part[:, None] * DIM + lane, acc / total[:, None], cell)
        tl.store(out.lse + part, peak + tl.log(total), row < rows)


def attend_shared(
    query: Tensor, pool: Tensor, context: Context, bias: Tensor | None, scale: float, sizes: dict[str, Any]
) -> Shared | None:
    (rows, heads, dim), spans, wide = query.shape, context.spans(), widen_dot(query.dtype)
    if dim > (128 if query.dtype == torch.float32 else 256):  # its products would spill registers
        return None
    blocks, pitch, sharing = triton.cdiv(rows, BLOCK_ROWS.value), spans.path.stride(0), heads // pool.shape[2]
    if context not in _counts:
        _counts[context] = query.new_empty(blocks, dtype=torch.int32)
        launch(_count_kernel, (blocks,), _counts[context], spans, pitch, rows)
    # More heads would spill registers in float32, and where a head's size allows no wide loads.
    group = 1 if query.dtype == torch.float32 or dim % 8 else min(sharing & -sharing, 4)
    splits = min(2 if interpreting() else 16, triton.next_power_of_2(-(-_PROGRAMS // max(1, blocks * heads // group))))
    parts = carve(query, (query.dtype, [splits, rows, heads, dim]), (torch.float32, [splits, rows, heads]))
    out = Shared(_counts[context], *parts)
    launch(
        _shared_kernel, (blocks, heads // group, splits), query, pool, bias, spans, out,
        query.stride(0), pitch, 0 if bias is None else bias.shape[1], rows, scale,
        WIDE=wide, GROUP=group, KEYS=32 if wide or dim > 128 or group * dim >= 512 else 64, **sizes,
        num_warps=8 if wide or dim > 128 else 4, num_stages=1 if wide else 2, maxnreg=255,
    )  # fmt: skip
    return out
