"""Soft embedding: an online softmax feeding a matrix product, split over the vocabulary to fill the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import finite_or_zero, launch, widen_dot

_ROWS, _LANES, _TOKENS, _SPAN = 32, 128, 32, 4096


@triton.jit(do_not_specialize=["rows"])
def _embedding_kernel(
    logits: tl.tensor, table: tl.tensor, out_sum: tl.tensor, out_peak: tl.tensor, out_total: tl.tensor,
    row_stride: int, rows: int, vocab: int, dim: int, coldness: float,
    WIDE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    split = tl.program_id(2).to(tl.int64)
    live = row < rows
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, LANES), tl.float32)
    for done in range(0, SPAN, TOKENS):
        token = split * SPAN + done + tl.arange(0, TOKENS)
        real = token < vocab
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
    part = split * rows + row
    tl.store(out_sum + part[:, None] * dim + lane[None, :], acc, live[:, None] & (lane < dim)[None, :])
    if tl.program_id(1) == 0:
        tl.store(out_peak + part, peak, live)
        tl.store(out_total + part, total, live)


def soft_embedding(logits: Tensor, table: Tensor, temperature: float) -> Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (rows, vocab), dim = logits.shape, table.shape[1]
    span = min(_SPAN, triton.cdiv(vocab, _TOKENS) * _TOKENS)
    splits = triton.cdiv(vocab, span)
    sums, peaks, totals = (logits.new_empty(splits, rows, width, dtype=torch.float32) for width in (dim, 1, 1))
    launch(
        _embedding_kernel, (triton.cdiv(rows, _ROWS), triton.cdiv(dim, _LANES), splits),
        logits, table.contiguous(), sums, peaks, totals, logits.stride(0), rows, vocab, dim, 1.0 / temperature,
        WIDE=widen_dot(table.dtype), ROWS=_ROWS, LANES=_LANES, TOKENS=_TOKENS, SPAN=span, num_warps=8, num_stages=2,
    )  # fmt: skip
    shares = ((peaks - peaks.amax(0)) / temperature).exp()
    return ((sums * shares).sum(0) / (totals * shares).sum(0)).to(table.dtype)
