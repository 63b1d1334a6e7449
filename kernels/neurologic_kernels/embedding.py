"""Soft embedding: the embedding that a model expects its next token to have."""

import torch
from torch import Tensor

from . import native
from .backend import needs_gradient, use_native, use_triton
from .blocks import QuantizedMatrix

_TILE = 4096


def soft_embedding(
    logits: Tensor,
    table: Tensor | QuantizedMatrix,
    temperature: float = 1.0,
    *,
    backend: str = "auto",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """``softmax(logits / temperature) @ table``, [rows, vocab] x [vocab, dim], without storing the probabilities.

    The result has the table's dtype, unless ``dtype`` is given. A quantized table may have more rows than are used.
    """
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if isinstance(table, QuantizedMatrix):
        return _by_tiles(logits, table, temperature).to(dtype or torch.float32)
    dtype = dtype or table.dtype
    if use_triton(backend, logits.device):
        from ._triton import embedding as kernels

        return kernels.soft_embedding(logits, table, temperature).to(dtype)
    if use_native(backend, logits.device) and table.dtype != torch.float64 and not needs_gradient(logits, table):
        return native.kernels().soft_embedding(logits.float(), table, temperature).to(dtype)
    return _by_tiles(logits, table, temperature).to(dtype)


def _by_tiles(logits: Tensor, table: Tensor | QuantizedMatrix, temperature: float) -> Tensor:
    if len(table) < logits.shape[1] or (isinstance(table, Tensor) and len(table) > logits.shape[1]):
        raise ValueError("the table needs a row for each logit")
    peak = logits.amax(1, keepdim=True).float()
    total = torch.zeros_like(peak)
    out = peak.new_zeros(len(logits), table.shape[1])
    for at in range(0, logits.shape[1], _TILE):
        exponents = (logits[:, at : at + _TILE] - peak).div_(temperature)
        # Weights this small add nothing, and as denormal numbers they would slow the product many times over.
        weights = exponents.masked_fill_(exponents < -60, -torch.inf).exp_()
        total += weights.sum(1, keepdim=True)
        out.addmm_(weights, table[at : at + weights.shape[1]].float())
    return out / total
