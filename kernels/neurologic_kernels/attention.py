"""Forked attention: each row is one new token, which attends to its ancestors' slots in a shared pool."""

import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .backend import needs_gradient, use_native, use_triton

# The torch reference attends densely over every slot that a block of rows can see. These bound the waste in that.
_BLOCK_ROWS = 64
_BLOCK_PREFIX = 256


class _Block(NamedTuple):
    rows: slice
    slots: Tensor | slice  # [slots], or a range of the pool when the rows see nothing else
    distance: Tensor  # [rows, slots]: the row's position less the slot's; negative where it cannot see the slot
    mask: Tensor  # [rows, slots]: 0 where it can, and -inf where it cannot


class AttentionOptions(NamedTuple):
    """As ``forked_attention`` takes them."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class Spans(NamedTuple):
    prefix_start: Tensor
    prefix_length: Tensor
    path: Tensor
    path_length: Tensor


@dataclass(frozen=True, eq=False)
class Context:
    """What each row sees: a run of slots (a prompt, shared by many rows), then a path that ends in its own slot.

    A row with no prefix and no path is padding, and its output is zero. The tensors are int64. Make one context
    for each forward pass and give it to every layer: the torch reference plans its work once for each context.
    """

    prefix_start: Tensor  # [rows]
    prefix_length: Tensor  # [rows]
    path: Tensor  # [rows, any width]
    path_length: Tensor  # [rows]
    # These two only choose the faster kernels.
    independent: bool = False  # a promise that no row sees the slot that another writes
    shares: bool = False  # neighbouring rows have a long start in common, which is worth reading once for 16 of them

    def spans(self) -> Spans:
        """As the kernels read them."""
        path = self.path if self.path.stride(1) == 1 else self.path.contiguous()
        return Spans(
            self.prefix_start.contiguous(), self.prefix_length.contiguous(), path, self.path_length.contiguous()
        )


class _Plan:
    """The torch reference's work for one context: where rows write, and blocks of rows that attend together."""

    def __init__(self, context: Context) -> None:
        rows = context.path_length.nonzero()[:, 0]
        self.slots = context.path[rows, context.path_length[rows] - 1]
        self.writers = slice(None) if len(rows) == len(context.path) else rows
        _, counts = torch.unique_consecutive(context.prefix_start, return_counts=True)
        lengths = context.prefix_length[counts.cumsum(0) - 1]
        cuts, at, prefix = [0], 0, 0
        for count, length in zip(counts.tolist(), lengths.tolist(), strict=True):  # one turn for each prompt
            if at > cuts[-1] and (prefix + length > _BLOCK_PREFIX or at + count - cuts[-1] > _BLOCK_ROWS):
                cuts.append(at)
                prefix = 0
            at, prefix = at + count, prefix + length
            cuts.extend(range(cuts[-1] + _BLOCK_ROWS, at, _BLOCK_ROWS))
        self.blocks = [_block(context, slice(a, b)) for a, b in zip(cuts, [*cuts[1:], at], strict=True)]


_plans: "weakref.WeakKeyDictionary[Context, _Plan]" = weakref.WeakKeyDictionary()  # made by the first layer of a pass


def _block(context: Context, rows: slice) -> _Block:
    start, length = context.prefix_start[rows, None], context.prefix_length[rows, None]
    depth = context.path_length[rows]
    path = context.path[rows, : int(depth.max())]
    steps = torch.arange(path.shape[1], device=path.device)
    on_path = steps < depth[:, None]
    starts, which = torch.unique(start, return_inverse=True)
    longest = torch.zeros_like(starts).scatter_reduce_(0, which[:, 0], length[:, 0], "amax")
    run = torch.arange(int(longest.max()), device=path.device)
    slots = torch.cat([(starts[:, None] + run)[run < longest[:, None]], path[on_path]]).unique()

    position = length + depth[:, None] - 1
    offset = slots - start
    distance = torch.where((offset >= 0) & (offset < length), position - offset, -1)
    row, step = on_path.nonzero().unbind(1)
    distance[row, torch.searchsorted(slots, path[row, step])] = depth[row] - 1 - step
    mask = torch.where(distance >= 0, 0.0, -torch.inf)
    if len(slots) and int(slots[-1] - slots[0]) + 1 == len(slots):
        return _Block(rows, slice(int(slots[0]), int(slots[-1]) + 1), distance, mask)
    return _Block(rows, slots, distance, mask)


def forked_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pool: Tensor,
    context: Context,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Write each row's key and value to its own slot, then attend. A row can see what other rows write in this call.

    ``query`` is [rows, heads, dim] and so is the result. ``key`` and ``value`` are [rows, kv heads, dim], or None
    to only read. ``pool`` is [slots, 2, kv heads, dim], contiguous. ``window`` limits a row to that many of the
    latest positions. ``bias`` [heads, distances] is added to a score by how far back the key lies.
    ``sinks`` [heads] are the scores of one more key, whose value is zero. They have no Triton kernel.
    A NaN in the pool never reaches the rows of another prompt.
    """
    if use_triton(backend, query.device) and sinks is None:
        from ._triton import attention as kernels

        return kernels.forked_attention(query, key, value, pool, context, scale, window, softcap, bias)
    options = AttentionOptions(scale, window, softcap, None if sinks is None else sinks.float())
    plain = pool.dtype in (torch.float32, torch.float16) and pool.is_contiguous()
    if use_native(backend, query.device) and plain and not needs_gradient(query, key, value, pool, bias, sinks):
        rows = (None if x is None else x.flatten(1).float() for x in (query, key, value))
        spans, bias = Spans(*(x.long() for x in context.spans())), None if bias is None else bias.float()
        out = native.kernels().forked_attention(*rows, pool, spans, bias, options)
        return out.view(query.shape).to(query.dtype)
    plan = _plans.get(context) or _plans.setdefault(context, _Plan(context))
    if key is not None and value is not None:
        pool.index_copy_(0, plan.slots, as_stored(torch.stack([key, value], 1)[plan.writers], pool))
    parts = [_attend(query[block.rows], pool, block, options, bias) for block in plan.blocks]
    out = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(query.dtype).contiguous()
    if math.isnan(out.sum()):  # 0 x NaN is NaN, so one row's NaN spreads over its block
        for row in out.isnan().flatten(1).any(1).nonzero()[:, 0].tolist():
            block = _block(context, slice(row, row + 1))
            out[block.rows] = _attend(query[block.rows], pool, block, options, bias)
    return out


def as_stored(x: Tensor, pool: Tensor) -> Tensor:
    """In the pool's dtype. What is too large for float16 becomes its largest number."""
    if pool.dtype == torch.float16 != x.dtype:
        x = x.clamp(-torch.finfo(pool.dtype).max, torch.finfo(pool.dtype).max)
    return x.to(pool.dtype)


def _attend(query: Tensor, pool: Tensor, block: _Block, options: AttentionOptions, bias: Tensor | None) -> Tensor:
    scale, window, softcap, sinks = options
    seen = pool[block.slots] if isinstance(block.slots, slice) else pool.index_select(0, block.slots)
    if not len(seen):
        return torch.zeros_like(query)
    queries = query.transpose(0, 1)[None].float()  # [1, heads, rows, dim]
    keys, values = seen.float().permute(1, 2, 0, 3)[:, None]  # [1, kv heads, slots, dim]
    mask = block.mask if window is None else block.mask.masked_fill(block.distance >= window, -torch.inf)
    if softcap is None and bias is None and sinks is None:
        out = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=queries.shape[1] != keys.shape[1]
        )
        return out[0].transpose(0, 1)
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # [1, kv heads, group, rows, dim]
    scores = grouped @ keys[:, :, None].mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores += bias[:, block.distance.clamp(min=0)].view_as(scores)
    weights = scores.masked_fill_(mask < 0, -torch.inf).softmax(-1).masked_fill_(mask < 0, 0)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[1:3], 1, 1)).sigmoid()
    return (weights @ values[:, :, None]).flatten(0, 2).transpose(0, 1)
