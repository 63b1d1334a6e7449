"""Vocabulary scan: from a row of logits, the normaliser, the best tokens and the scores of named ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .backend import use_native, use_triton

_TILE = 128
_CACHED_VALUES = 1 << 19  # so many floats stay in a CPU's cache between the passes of a log-sum-exp


class Scan(NamedTuple):
    lse: Tensor  # [rows] float32 log-sum-exp of the whole row, blocked tokens included. NaN if the row has one.
    top_ids: Tensor  # [rows, k] int64, best first; -1 once no token is left
    top_logprobs: Tensor  # [rows, k] float32; -inf beside an id of -1
    picked: Tensor  # [rows, picks] float32 log-probabilities of ``pick``; -inf where that is negative


def vocab_scan(
    logits: Tensor, k: int = 1, *, blocked: Tensor | None = None, pick: Tensor | None = None, backend: str = "auto"
) -> Scan:
    """Scan ``logits`` [rows, vocab], leaving ``blocked`` ([vocab] or [rows, vocab] bool) out of the top ``k``.

    Ties go to the lowest id. A NaN or -inf logit is never in the top k.
    """
    if pick is None:
        pick = torch.empty(len(logits), 0, dtype=torch.int64, device=logits.device)
    if use_triton(backend, logits.device):
        from ._triton import scan as kernels

        return kernels.vocab_scan(logits, k, blocked, pick)
    logits = logits.float()
    if use_native(backend, logits.device):
        blocked = None if blocked is None else blocked.expand_as(logits)
        return Scan(*native.kernels().vocab_scan(logits, k, blocked, pick.long()))
    peaks = _tile_peaks(logits)
    lse = _logsumexp(logits, peaks.amax(1, keepdim=True))
    if lse.isnan().any():
        blocked = logits.isnan() if blocked is None else logits.isnan() | blocked
    ids, values = _top(logits, peaks, k, blocked)
    picked = logits.gather(1, pick.clamp(min=0)).masked_fill_(pick < 0, -torch.inf)
    return Scan(lse, ids, _normalise(values, lse), _normalise(picked, lse))


def _normalise(values: Tensor, lse: Tensor) -> Tensor:
    return torch.where(values == -torch.inf, values, values - lse[:, None])


def _tile_peaks(logits: Tensor) -> Tensor:
    """[rows, tiles] maxima. ``amax`` is vectorised, and several times faster than ``argmax`` or ``topk``."""
    rows, vocab = logits.shape
    whole = vocab // _TILE
    peaks = logits[:, : whole * _TILE].view(rows, whole, _TILE).amax(2)
    if vocab % _TILE:
        peaks = torch.cat([peaks, logits[:, whole * _TILE :].amax(1, keepdim=True)], 1)
    return peaks


def _logsumexp(logits: Tensor, peak: Tensor) -> Tensor:
    shift = peak.masked_fill(peak.isinf(), 0)
    block = max(1, _CACHED_VALUES // logits.shape[1]) if logits.is_cpu else max(1, len(logits))
    scratch = logits.new_empty(min(block, len(logits)), logits.shape[1])
    total = logits.new_empty(len(logits))
    for part, by, out in zip(logits.split(block), shift.split(block), total.split(block), strict=True):
        torch.sum(torch.sub(part, by, out=scratch[: len(part)]).exp_(), 1, out=out)
    return total.log_() + shift[:, 0]


def _top(logits: Tensor, peaks: Tensor, k: int, blocked: Tensor | None) -> tuple[Tensor, Tensor]:
    """The top k lie in the k tiles with the highest peaks, so only those are searched."""
    rows, vocab = logits.shape
    if not k or not rows:
        return logits.new_zeros(rows, k, dtype=torch.int64), logits.new_zeros(rows, k)
    lanes = torch.arange(_TILE, device=logits.device)
    if blocked is not None and blocked.dim() == 2:
        logits, blocked = logits.masked_fill(blocked, -torch.inf), None
        peaks = _tile_peaks(logits)
    outside = torch.ones(peaks.shape[1] * _TILE, dtype=torch.bool, device=logits.device)
    outside[:vocab] = False if blocked is None else blocked
    outside = outside.view(-1, _TILE)

    def read(tiles: Tensor) -> tuple[Tensor, Tensor]:  # [rows, n] -> ids and values, [rows, n * tile]
        ids = (tiles[..., None] * _TILE + lanes).flatten(1).clamp_(max=vocab - 1)
        hidden = outside.index_select(0, tiles.reshape(-1)).view_as(ids)
        return ids, logits.gather(1, ids).masked_fill_(hidden, -torch.inf)

    if blocked is not None:
        touched = outside.any(1).nonzero()[:, 0]
        peaks[:, touched] = read(touched.expand(rows, -1))[1].view(rows, len(touched), _TILE).amax(2)
    ids, values = read(_stable_topk(peaks, k).sort(1).values)
    best = _stable_topk(values, k)
    values = torch.nn.functional.pad(values.gather(1, best), (0, k - best.shape[1]), value=-torch.inf)
    ids = torch.nn.functional.pad(ids.gather(1, best), (0, k - best.shape[1]))
    return ids.masked_fill_(values == -torch.inf, -1), values


def _stable_topk(values: Tensor, k: int) -> Tensor:
    """Columns of the top k of each row, the lowest column first among equals."""
    if k == 1:
        return values.argmax(1, keepdim=True)
    top = values.topk(min(k + 1, values.shape[1]))
    columns = top.indices[:, :k]
    tied = (top.values[:, 1:] == top.values[:, :-1]).any(1).nonzero()[:, 0]
    if len(tied):  # topk leaves their order open
        columns[tied] = values[tied].sort(dim=1, descending=True, stable=True).indices[:, :k]
    return columns
