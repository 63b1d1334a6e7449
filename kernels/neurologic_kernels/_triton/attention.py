"""Forked attention. Each row walks its own keys, after those that shared_attention.py has done for its whole block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import Context
from ..backend import interpreting
from .common import aligned_kernel, finite_or_zero, launch, rows_a_program, widen_dot
from .shared_attention import BLOCK_ROWS, attend_shared, slots_at, weigh


@aligned_kernel
def _write_kernel(
    key: tl.tensor, value: tl.tensor, pool: tl.tensor, path: tl.tensor, path_length: tl.tensor,
    key_stride: int, value_stride: int, path_pitch: int, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    depth = tl.load(path_length + row, row < rows, 0)
    slot = tl.load(path + row * path_pitch + depth - 1, depth > 0, 0)
    mask = (depth > 0) & (column < WIDTH)
    target = pool + slot * (2 * WIDTH) + column
    tl.store(target, tl.load(key + row * key_stride + column, mask), mask)
    tl.store(target + WIDTH, tl.load(value + row * value_stride + column, mask), mask)


@aligned_kernel
def _row_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, pool: tl.tensor, bias: tl.tensor, out: tl.tensor,
    spans: tl.tensor, shared: tl.tensor, query_stride: int, key_stride: int, value_stride: int, path_pitch: int,
    distances: int, rows: int, splits: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, DOT: tl.constexpr, M: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has M queries. With DOT they are heads of one row that share their keys, and otherwise any."""
    m, lane = tl.arange(0, M), tl.arange(0, LANES)[None, :]
    program = tl.program_id(0).to(tl.int64)
    if DOT:
        PIECES: tl.constexpr = (HEADS // KV_HEADS + M - 1) // M
        group, member = program // PIECES + tl.zeros((1,), tl.int64), program % PIECES * M + m
        row, kv = group // KV_HEADS, group % KV_HEADS
        head, real = kv * (HEADS // KV_HEADS) + member, member < HEADS // KV_HEADS
    else:
        row, head = tl.minimum((program * M + m) // HEADS, rows - 1), (program * M + m) % HEADS
        kv, real = head // (HEADS // KV_HEADS), program * M + m < rows * HEADS
    cell = real[:, None] & (lane < DIM)
    q = tl.load(query + (row * query_stride + head * DIM)[:, None] + lane, cell, 0.0)
    start, length = tl.load(spans.prefix_start + row), tl.load(spans.prefix_length + row).to(tl.int32)
    depth, path = tl.load(spans.path_length + row).to(tl.int32), spans.path + row * path_pitch
    position, end, begin = length + depth - 1, length + depth, length * 0
    peak, total = tl.full((M,), float("-inf"), tl.float32), tl.zeros((M,), tl.float32)
    acc = tl.zeros((M, LANES), tl.float32)

    if key is not None:  # the row's own token opens the softmax, so it is never read back from the pool
        has = (depth > 0)[:, None] & (lane < DIM)
        own_key = tl.load(key + (row * key_stride + kv * DIM)[:, None] + lane, has, 0.0)
        own_value = tl.load(value + (row * value_stride + kv * DIM)[:, None] + lane, has, 0.0)
        own = pool + (tl.load(path + depth - 1, depth > 0, 0) * (2 * KV_HEADS * DIM) + kv * DIM)[:, None] + lane
        if not DOT:
            has &= (real & (head % (HEADS // KV_HEADS) == 0))[:, None]
        tl.store(own, own_key, has)
        tl.store(own + KV_HEADS * DIM, own_value, has)
        own_score = tl.sum(q.to(tl.float32) * own_key.to(tl.float32), 1)[:, None]
        own_weight, _, peak, total = weigh(
            own_score, (real & (depth > 0))[:, None], begin[:, None], peak, total,
            bias, head * distances, scale, WINDOW, SOFTCAP,
        )  # fmt: skip
        acc += own_weight * own_value.to(tl.float32)
        end -= (depth > 0).to(tl.int32)

    if shared is not None:
        begin = tl.where(position >= 0, tl.load(shared.counts + row // BLOCK_ROWS), 0)
        for split in tl.range(splits, loop_unroll_factor=2):
            part = (split * rows + row) * HEADS + head
            lse = tl.load(shared.lse + part, real & (begin > 0), float("-inf"))
            piece = tl.load(shared.acc + part[:, None] * DIM + lane, cell & (begin > 0)[:, None], 0.0)
            top = tl.maximum(peak, lse)
            share, fade = tl.exp(lse - finite_or_zero(top)), tl.exp(peak - finite_or_zero(top))
            acc = acc * fade[:, None] + piece.to(tl.float32) * share[:, None]
            total, peak = total * fade + share, top
    if WINDOW is not None:
        begin = tl.maximum(begin, position + 1 - WINDOW)

    for done in range(0, tl.max(end - begin), KEYS):
        at = (begin + done)[:, None] + tl.arange(0, KEYS)[None, :]
        visible = at < end[:, None]
        slot = slots_at(at, visible, start[:, None], length[:, None], path[:, None])
        if DOT:
            cells = pool + tl.reshape(slot, (KEYS, 1)) * (2 * KV_HEADS * DIM) + kv[:, None] * DIM + lane
            stored = tl.reshape(visible, (KEYS, 1)) & (lane < DIM)
            scores = tl.dot(q, tl.trans(tl.load(cells, stored, 0.0)))
        else:
            cells = pool + (slot * (2 * KV_HEADS * DIM) + kv[:, None] * DIM)[:, :, None] + lane[:, None, :]
            stored = visible[:, :, None] & (lane < DIM)[:, None, :]
            scores = tl.sum(tl.load(cells, stored, 0.0).to(tl.float32) * q.to(tl.float32)[:, None, :], 2)
        values = tl.load(cells + KV_HEADS * DIM, stored, 0.0)
        weights, decay, peak, total = weigh(
            scores, visible & real[:, None], position[:, None] - at, peak, total,
            bias, head * distances, scale, WINDOW, SOFTCAP,
        )  # fmt: skip
        if DOT:
            acc = acc * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        else:
            acc = acc * decay[:, None] + tl.sum(weights[:, :, None] * values.to(tl.float32), 1)
    acc /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + (row * HEADS + head)[:, None] * DIM + lane, acc.to(out.dtype.element_ty), cell)


def _dense_rows(x: Tensor) -> Tensor:
    """Rows may lie apart, as the thirds of a fused projection do, but each must be in one piece."""
    return x if x.stride(2) == 1 and x.stride(1) == x.shape[2] else x.contiguous()


def _tiles(query: Tensor, kv_heads: int, lanes: int) -> dict[str, int]:
    """The best on an H200 at 20 x 64 and at 32/8 x 128 heads. Those of larger heads are what fits on sm_89."""
    rows, heads, _ = query.shape
    few = rows * kv_heads <= 8  # programs, which the interpreter pays for
    if heads > kv_heads and not widen_dot(query.dtype) and (few or not interpreting()):
        keys, warps, stages = (64, 4, 3) if lanes <= 128 else (32, 8, 3) if lanes <= 256 else (16, 8, 2)
        return {"DOT": True, "M": 16, "KEYS": keys, "num_warps": warps, "num_stages": stages}
    warps = max(1, lanes * query.dtype.itemsize // 128)
    each, keys = rows_a_program(rows * heads, 1, 1 << 15 >> lanes.bit_length()), 32 if warps <= 8 else 16
    return {"DOT": False, "M": each, "KEYS": keys, "num_warps": min(8, warps), "num_stages": 1}


def forked_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pool: Tensor,
    context: Context,
    scale: float,
    window: int | None,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    (rows, heads, dim), kv_heads, spans = query.shape, pool.shape[2], context.spans()
    query, bias, pitch = _dense_rows(query), None if bias is None else bias.contiguous(), spans.path.stride(0)
    key, value = (None, None) if key is None or value is None else (_dense_rows(key), _dense_rows(value))
    strides = (0, 0) if key is None or value is None else (key.stride(0), value.stride(0))
    if key is not None and not context.independent:
        each = rows_a_program(rows, 16, 128)
        launch(
            _write_kernel, (triton.cdiv(rows, each), triton.cdiv(kv_heads * dim, 128)),
            key, value, pool, spans.path, spans.path_length, *strides, pitch, rows,
            WIDTH=kv_heads * dim, ROWS=each, BLOCK=128,
        )  # fmt: skip
        key = value = None
    lanes = max(16, triton.next_power_of_2(dim))
    common = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "LANES": lanes, "WINDOW": window, "SOFTCAP": softcap}
    shared = attend_shared(query, pool, context, bias, float(scale), common) if context.shares else None
    out, tiles = torch.empty_like(query, memory_format=torch.contiguous_format), _tiles(query, kv_heads, lanes)
    groups, size = (rows * kv_heads, heads // kv_heads) if tiles["DOT"] else (1, rows * heads)
    launch(
        _row_kernel, (groups * triton.cdiv(size, tiles["M"]),),
        query, key, value, pool, bias, out, spans, shared, query.stride(0), *strides, pitch,
        0 if bias is None else bias.shape[1], rows, len(shared.lse) if shared else 0, float(scale), **common, **tiles,
        maxnreg=255,  # left to itself, ptxas spills a few bytes to fit a round number
    )  # fmt: skip
    return out
