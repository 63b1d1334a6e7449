"""Forked attention. A program takes one head of 16 rows, so that a shared prompt is read once for all of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import Context
from ..backend import interpreting
from .common import finite_or_zero, launch, widen_dot

_NO_PREFIX = tl.constexpr(1 << 62)


@triton.jit(do_not_specialize=["rows", "path_stride"])
def _write_kernel(
    key: tl.tensor, value: tl.tensor, pool: tl.tensor, path: tl.tensor, path_length: tl.tensor,
    key_stride: int, value_stride: int, path_stride: int, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    depth = tl.load(path_length + row, row < rows, 0)
    slot = tl.load(path + row * path_stride + depth - 1, depth > 0, 0)
    mask = (depth > 0) & (column < WIDTH)
    target = pool + slot * (2 * WIDTH) + column
    tl.store(target, tl.load(key + row * key_stride + column, mask), mask)
    tl.store(target + WIDTH, tl.load(value + row * value_stride + column, mask), mask)


@triton.jit
def _weigh(
    scores: tl.tensor, visible: tl.tensor, distance: tl.tensor, peak: tl.tensor, total: tl.tensor,
    bias: tl.tensor, scale: float, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BIASED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of the online softmax over raw ``scores`` [rows, keys]."""
    scores *= scale
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 / (1 + tl.exp(-2 * scores / SOFTCAP)) - 1)  # tanh
    if WINDOW is not None:
        visible = visible & (distance < WINDOW)
    if BIASED:
        scores += tl.load(bias + distance, visible, 0.0).to(tl.float32)
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = finite_or_zero(new_peak)
    weights = tl.exp(scores - shift[:, None])
    decay = tl.exp(peak - shift)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["rows", "path_stride", "bias_stride"])
def _attend_kernel(
    query: tl.tensor, pool: tl.tensor, bias: tl.tensor, out: tl.tensor,
    prefix_start: tl.tensor, prefix_length: tl.tensor, path: tl.tensor, path_length: tl.tensor,
    query_stride: int, path_stride: int, bias_stride: int, rows: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BIASED: tl.constexpr, WIDE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(1)
    lane = tl.arange(0, LANES)
    live = row < rows
    cell = live[:, None] & (lane < DIM)[None, :]
    q = tl.load(query + row[:, None] * query_stride + head * DIM + lane[None, :], cell, 0.0)
    start = tl.load(prefix_start + row, live, 0)
    length = tl.load(prefix_length + row, live, 0).to(tl.int32)
    depth = tl.load(path_length + row, live, 0).to(tl.int32)
    pool += head // (HEADS // KV_HEADS) * DIM
    bias += head * bias_stride

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, LANES), tl.float32)

    waiting = tl.where(length > 0, start, _NO_PREFIX)
    base = tl.min(waiting)
    while base < _NO_PREFIX:  # once for each distinct prompt among these rows
        own = tl.where(waiting == base, length, 0)
        longest = tl.max(own)
        done = 0
        while done < longest:
            at = done + tl.arange(0, KEYS)
            keys = pool + (base + at)[:, None] * (2 * KV_HEADS * DIM) + lane[None, :]
            stored = (at < longest)[:, None] & (lane < DIM)[None, :]
            if WIDE:
                scores = tl.sum(q.to(tl.float32)[:, None, :] * tl.load(keys, stored, 0.0).to(tl.float32)[None, :, :], 2)
            else:
                scores = tl.dot(q, tl.trans(tl.load(keys, stored, 0.0)))
            distance = (length + depth - 1)[:, None] - at[None, :]
            weights, decay, peak, total = _weigh(
                scores, at[None, :] < own[:, None], distance, peak, total, bias, scale, WINDOW, SOFTCAP, BIASED
            )
            shared = tl.load(keys + KV_HEADS * DIM, stored, 0.0)
            if WIDE:  # summed over axis 0, since the compiler would turn the usual form into a TF32 product
                mixed = tl.sum(tl.trans(weights)[:, :, None] * shared.to(tl.float32)[:, None, :], 0)
            else:
                mixed = tl.dot(weights.to(shared.dtype), shared)
            acc = tl.where((own > 0)[:, None], acc * decay[:, None] + mixed, acc)  # a weight of 0 would let NaN in
            done += KEYS
        waiting = tl.where(waiting == base, _NO_PREFIX, waiting)
        base = tl.min(waiting)

    deepest = tl.max(depth)
    walked = 0
    while walked < deepest:  # each row has its own keys here, so there is no matrix product to make
        step = walked + tl.arange(0, STEPS)
        visible = step[None, :] < depth[:, None]
        slot = tl.load(path + row[:, None] * path_stride + step[None, :], visible, 0)
        vectors = pool + slot[:, :, None] * (2 * KV_HEADS * DIM) + lane[None, None, :]  # [rows, steps, lanes]
        present = visible[:, :, None] & (lane < DIM)[None, None, :]
        products = tl.sum(q.to(tl.float32)[:, None, :] * tl.load(vectors, present, 0.0).to(tl.float32), 2)
        shares, fade, peak, total = _weigh(
            products, visible, depth[:, None] - 1 - step[None, :], peak, total, bias, scale, WINDOW, SOFTCAP, BIASED
        )
        values = tl.load(vectors + KV_HEADS * DIM, present, 0.0).to(tl.float32)
        acc = acc * fade[:, None] + tl.sum(shares[:, :, None] * values, 1)
        walked += STEPS

    acc /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + (row[:, None] * HEADS + head) * DIM + lane[None, :], acc.to(out.dtype.element_ty), cell)


def _dense_rows(x: Tensor) -> Tensor:
    """Rows may lie apart, as the thirds of a fused projection do, but each must be in one piece."""
    return x if x.stride(2) == 1 and x.stride(1) == x.shape[2] else x.contiguous()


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
    rows, heads, dim = query.shape
    kv_heads = pool.shape[2]
    path, depth = context.path.contiguous(), context.path_length.contiguous()
    block = 128 if interpreting() else 16  # the interpreter pays by the program, a GPU by the register
    if key is not None and value is not None:
        key, value = _dense_rows(key), _dense_rows(value)
        launch(
            _write_kernel, (triton.cdiv(rows, block), triton.cdiv(kv_heads * dim, 128)),
            key, value, pool, path, depth, key.stride(0), value.stride(0), path.shape[1], rows,
            WIDTH=kv_heads * dim, ROWS=block, BLOCK=128,
        )  # fmt: skip
    query = _dense_rows(query)
    out = torch.empty_like(query, memory_format=torch.contiguous_format)
    lanes = max(16, triton.next_power_of_2(dim))
    # A float32 matrix product spills registers at wide heads, so float32 takes a few keys at a time instead.
    wide, steps = widen_dot(query.dtype), 16 if interpreting() else max(1, 256 // lanes)
    launch(
        _attend_kernel, (triton.cdiv(rows, block), heads),
        query, pool, query if bias is None else bias.contiguous(), out,
        context.prefix_start.contiguous(), context.prefix_length.contiguous(), path, depth,
        query.stride(0), path.shape[1], 0 if bias is None else bias.shape[1], rows, float(scale),
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim,
        WINDOW=window, SOFTCAP=softcap, BIASED=bias is not None, WIDE=wide,
        ROWS=block, LANES=lanes, KEYS=steps if wide else 32,
        STEPS=steps, num_warps=4 if lanes <= 64 else 8, num_stages=1,
        maxnreg=255,  # left to itself, ptxas spills a few bytes to fit a round number
    )  # fmt: skip
    return out
