"""Soft embedding: an online softmax feeding a matrix product, split over the vocabulary to fill the device."""

import triton
import triton.language as tl
from torch import Tensor

from .common import Scratch, aligned_kernel, finite_or_zero, kernel, launch, rows_a_program, widen_dot
from .scan import own_rows

_ROWS, _LANES, _TOKENS, _SPAN = 32, 128, 32, 4096
_STATS = tl.constexpr(16)  # after each partial sum: its peak, its total, and room to keep the next aligned


@aligned_kernel
def _embedding_kernel(
    logits: tl.tensor, table: tl.tensor, blocked: tl.tensor, parts: tl.tensor,
    row_stride: int, rows: int, vocab: int, table_stride: int, coldness: float,
    WIDE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    split = tl.program_id(2).to(tl.int64)
    live, dim = row < rows, table_stride
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, LANES), tl.float32)
    for done in range(0, SPAN, TOKENS):
        token = split * SPAN + done + tl.arange(0, TOKENS)
        real = token < vocab
        if blocked is not None:
            real = tl.load(blocked + token, real, 1) == 0
        x = tl.load(logits + row[:, None] * row_stride + token[None, :], live[:, None] & real[None, :], float("-inf"))
        x = x.to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x, 1))
        shift = finite_or_zero(new_peak)
        weights = tl.exp((x - shift[:, None]) * coldness)  # shifted first, so that a tiny temperature is safe
        decay = tl.exp((peak - shift) * coldness)
        vectors = tl.load(table + token[:, None] * dim + lane[None, :], real[:, None] & (lane < dim)[None, :], 0.0)
        acc *= decay[:, None]
        if WIDE:  # three TF32 products come close to float32; a single one would not match the torch reference
            acc += tl.dot(weights, vectors.to(tl.float32), input_precision="tf32x3")
        else:
            acc += tl.dot(weights.to(vectors.dtype), vectors)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    parts += (split * rows + row) * (dim + _STATS)
    tl.store(parts[:, None] + lane[None, :], acc, live[:, None] & (lane < dim)[None, :])
    if tl.program_id(1) == 0:
        tl.store(parts + dim, peak, live)
        tl.store(parts + dim + 1, total, live)


@kernel
def _blend_kernel(
    parts: tl.tensor, places: tl.tensor, out: tl.tensor, rows: int, splits: int, dim: int, coldness: float,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, real, place = own_rows(places, rows, ROWS)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, LANES), tl.float32)
    split = 0
    while split < splits:
        part = parts + (split * rows + row) * (dim + _STATS)
        top = tl.maximum(peak, tl.load(part + dim))
        fade = tl.exp((peak - finite_or_zero(top)) * coldness)
        share = tl.exp((tl.load(part + dim) - finite_or_zero(top)) * coldness)
        acc = acc * fade[:, None] + tl.load(part[:, None] + lane, lane < dim, 0.0) * share[:, None]
        total, peak = total * fade + tl.load(part + dim + 1) * share, top
        split += 1
    tl.store(out + place[:, None] * dim + lane, acc / total[:, None], real[:, None] & (lane < dim))


def embed_into(
    out: Tensor,
    logits: Tensor,
    table: Tensor,
    temperature: float,
    blocked: Tensor | None,
    places: Tensor | None,
    scratch: Scratch,
) -> None:
    """Row i writes row ``places[i]`` of ``out``."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (rows, vocab), dim = logits.shape, table.shape[1]
    span = min(_SPAN, triton.cdiv(vocab, _TOKENS) * _TOKENS)
    splits, each = triton.cdiv(vocab, span), rows_a_program(rows, 1)
    parts = scratch.floats(logits, splits * rows * (dim + _STATS.value))
    launch(
        _embedding_kernel, (triton.cdiv(rows, _ROWS), triton.cdiv(dim, _LANES), splits),
        logits, table.contiguous(), blocked, parts, logits.stride(0), rows, vocab, dim, 1.0 / temperature,
        WIDE=widen_dot(table.dtype), ROWS=_ROWS, LANES=_LANES, TOKENS=_TOKENS, SPAN=span, num_warps=8, num_stages=2,
    )  # fmt: skip
    grid = triton.cdiv(rows, each), triton.cdiv(dim, 512)
    launch(_blend_kernel, grid, parts, places, out, rows, splits, dim, 1.0 / temperature, ROWS=each, LANES=512)


def soft_embedding(logits: Tensor, table: Tensor, temperature: float) -> Tensor:
    out = table.new_empty(len(logits), table.shape[1])
    embed_into(out, logits, table, temperature, None, None, Scratch())
    return out
