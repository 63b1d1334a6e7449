"""A model's whole forward pass as one native call, once it has given the logits of transformers' own layers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from neurologic_kernels.attention import as_stored
from neurologic_kernels.forward import TOKEN, OpList
from neurologic_kernels.recurrent import StateRows

from .attention import ForwardContext, KVStorage
from .op_builder import OpBuilder

_PROBE_TOKENS = 4
# The root of the mean squared difference, over the logits' spread. Where inputs are rounded to 8 bits, a last bit
# can change a rounding.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 0.1


class NativePass:
    def __init__(self, builder: OpBuilder, logits: slice) -> None:
        self._builder = builder
        self._whole, self._prefill = (OpList(ops, logits.start) for ops in (builder.ops, builder.ops[: builder.stored]))

    def rotations(self, positions: int) -> list[Tensor]:
        """From the model's own rotary modules, so that every kind of scaling is theirs."""
        at, tables = torch.arange(positions)[None], []
        for rotary, *more in self._builder.rotations:
            ids = at.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else at  # text has one place on all axes
            tables.append(torch.cat([part[0].chunk(2, 1)[0] for part in rotary(at.float(), ids, *more)], 1))
        return tables

    def store_sources(self, storage: KVStorage, slots: Tensor, states: Tensor) -> None:
        """``states`` [tokens, dim] are the encoder's."""
        for attention, *layers in self._builder.projections:
            shape = attention.last_call.kv_shape
            pool = storage.of(attention, *shape)
            pool[slots] = as_stored(torch.stack([one(states) for one in layers], 1).unflatten(2, shape), pool)

    def __call__(
        self,
        table: Tensor,
        vectors: Tensor | None,
        storage: KVStorage,
        rotations: list[Tensor],
        bias: Tensor | None,
        head: bool,
        states: StateRows | None = None,
    ) -> Tensor:
        """Logits [rows, vocab]. Without ``head``, only keys, values and states are stored."""
        if not storage.in_order:
            storage.in_order = [storage.of(layer, *layer.last_call.kv_shape) for layer in self._builder.attentions]
        if vectors is None and self._builder.lookups:
            vectors = torch.cat([lookup(table[:, TOKEN]) for lookup in self._builder.lookups], 1)
        ops = self._whole if head else self._prefill
        return ops(table, vectors, storage.in_order, rotations, bias, states, backend="native")


def checked_pass(family: Any, describe: Callable[[OpBuilder, Any], slice]) -> NativePass | None:
    """None if the model has a part without an op, or with a warning, if the two passes differ."""
    n = min(_PROBE_TOKENS, family.context_length or _PROBE_TOKENS)
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        at = torch.arange(n)
        tokens = (11 + 17 * at) % family.vocab
        table = torch.stack([0 * at, at, 0 * at, 0 * at + n, 0 * at + 1, at, tokens, 0 * at, at], 1)
        bias, storages = family.relative_bias(n), [KVStorage(n, 0, n, family.kv_dtype, at.device) for _ in range(2)]
        recurrent = StateRows.of_one_text(n, family.state_width, at.device) if family.state_width else None
        forked = ForwardContext.of(table, storages[0], bias, "torch")._replace(states=recurrent)
        states = torch.randn(n, family.embedding.weight.shape[1], generator=torch.Generator().manual_seed(0))
        if family.encoder_decoder:
            family.store_sources(storages[0], at, states, "torch", bias)
        theirs = family.run(family.embedding(tokens), forked, head=True)
        builder = OpBuilder(family.matmuls, family.embedding)
        try:
            native = NativePass(builder, describe(builder, family))
            native.store_sources(storages[1], at, states)
            ours = native(table, None, storages[1], native.rotations(n), bias, True, recurrent)
            apart = float((ours - theirs).square().mean().sqrt())
        except (AttributeError, LookupError, ValueError, RuntimeError):  # a layer is not as the family has it
            return None
    if apart <= (_QUANTIZED_TOLERANCE if family.quantized else _TOLERANCE) * float(theirs.std()) + 1e-6:
        return native
    if theirs.isfinite().all():
        kind = family.config.model_type
        warnings.warn(f"this {kind!r} model differs from its native pass, so transformers' layers run", stacklevel=2)
    return None
