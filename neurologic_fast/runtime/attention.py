"""The attention function that transformers' layers call in place of their own, and the memory behind it."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from neurologic_kernels import Context, forked_attention
from neurologic_kernels.attention import AttentionOptions, as_stored
from neurologic_kernels.forward import TOKEN, contexts
from neurologic_kernels.recurrent import StateRows

ATTENTION = "neurologic_forked"


class KVStorage:
    """Keys and values by slot, [slots, 2, kv heads, dim] for each layer, made when the layer first shows that shape.

    Self-attention has the slots of the tree, and after them those of prompts. Cross-attention has those of sources.
    """

    def __init__(self, tree: int, prompts: int, sources: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tree, self.prompts, self.sources, self._dtype, self._device = tree, prompts, sources, dtype, device
        self.layers: dict[nn.Module, Tensor] = {}
        self.in_order: list[Tensor] = []  # as a native pass numbers them

    def of(self, layer: Any, kv_heads: int, dim: int) -> Tensor:
        if layer not in self.layers:
            slots = self.sources if layer.reads_source else self.tree + self.prompts
            self.layers[layer] = torch.empty(slots, 2, kv_heads, dim, dtype=self._dtype, device=self._device)
        return self.layers[layer]


class ForwardContext(NamedTuple):
    """What one forward pass hands down to every attention layer."""

    storage: KVStorage
    context: Context
    source: Context
    positions: Tensor  # [rows, 1]
    tokens: Tensor  # [rows, 1]
    bias: Tensor | None  # T5's [heads, distances]
    backend: str
    source_slots: Tensor | None = None  # where to store the sources, in the pass that brings them
    run: range | None = None  # the slots of one prompt, if the rows are its last tokens
    states: StateRows | None = None  # of recurrent layers

    @classmethod
    def of(cls, table: Tensor, storage: KVStorage, bias: Tensor | None, backend: str, *hints: bool) -> "ForwardContext":
        context, source, positions = contexts(table, *hints)
        return cls(storage, context, source, positions[:, None], table[:, TOKEN, None], bias, backend)


class AttentionCall(NamedTuple):
    """What a layer asks of its attention. It is the same in every pass."""

    kv_shape: tuple[int, int]  # heads, and the size of one
    options: AttentionOptions


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, 1, dim] and returns [rows, 1, heads, dim], as transformers expects."""
    forked: ForwardContext = layer.current.forked
    shape, window = (key.shape[1], key.shape[3]), options.get("sliding_window") or vars(layer).get("own_window")
    scaling = query.shape[3] ** -0.5 if scaling is None else scaling
    sinks = None if options.get("s_aux") is None else options["s_aux"].detach().float()
    own = AttentionOptions(scaling, window, options.get("softcap"), sinks)
    vars(layer)["last_call"] = AttentionCall(shape, own)
    # A layer that shares another's keys and values is handed those of these rows too, and writes them once more.
    pool = forked.storage.of(vars(layer).get("kv_owner", layer), *shape)
    queries = query[:, :, 0].to(layer.attends_in)
    if layer.reads_source:
        if forked.source_slots is not None:  # the sources, end to end, as [1, heads, tokens, dim]
            pool[forked.source_slots] = as_stored(torch.stack([key[0], value[0]]).permute(2, 0, 1, 3), pool)
        out = forked_attention(queries, None, None, pool, forked.source, scale=scaling, backend=forked.backend)
    elif (
        forked.run
        and forked.bias is None
        and sinks is None
        and not own.softcap
        and len(forked.run) <= (window or sys.maxsize)
    ):
        out = _causal(queries, key[:, :, 0], value[:, :, 0], pool[forked.run.start : forked.run.stop], scaling)
    else:
        key, value = as_stored(key[:, :, 0], pool), as_stored(value[:, :, 0], pool)
        out = forked_attention(
            queries, key, value, pool, forked.context, **own._asdict(), bias=forked.bias, backend=forked.backend
        )
    return out[:, None].to(value.dtype), None


def _causal(query: Tensor, key: Tensor, value: Tensor, slots: Tensor, scale: float) -> Tensor:
    """torch's own fused attention, for the last tokens [rows, heads, dim] of the prompt in ``slots``."""
    slots[-len(key) :, 0], slots[-len(key) :, 1] = as_stored(key, slots), as_stored(value, slots)
    keys, values = (
        slots.to(query.dtype).permute(1, 2, 0, 3).repeat_interleave(query.shape[1] // key.shape[1], 1)[:, None]
    )
    mask = causal_lower_right(len(query), len(slots))
    out = nn.functional.scaled_dot_product_attention(query.transpose(0, 1)[None], keys, values, mask, scale=scale)
    return out[0].transpose(0, 1).contiguous()


def register_attention() -> None:
    AttentionInterface.register(ATTENTION, torch.compiler.disable(_attention))
