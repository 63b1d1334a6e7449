"""Turns a model's layers into the ops of a native forward pass. families/descriptions.py says in what order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.layers import ACTIVATIONS, Activate, Attend, Embed, Linear, Norm, Op, Rotate
from neurologic_kernels.linear import Matmul, outputs_of

_LINE = 16  # floats in a cache line


class OpBuilder:
    """Each method adds an op, and returns the columns of its result. Layers reuse each other's columns."""

    def __init__(self, matmuls: Mapping[nn.Module, Sequence[Matmul]], embedding: Any) -> None:
        self._matmuls, self.embedding = matmuls, embedding
        self._columns: dict[tuple[str, int], slice] = {}
        self.ops: list[Op] = []
        self.attentions: list[Any] = []  # the layers that own the pools, in the order of the ops' numbers
        self.rotations: list[tuple[Any, ...]] = []  # a rotary module and its other arguments, likewise
        self.projections: list[tuple[Any, Any, Any]] = []  # each cross-attention, and its layers for keys and values

    def embed(self, positions: Tensor | None = None, offset: int = 0, scale: float = 1.0) -> slice:
        """A pass on a quantized embedding is given vectors, and reads no table."""
        table, own_scale = self.embedding.weight, float(getattr(self.embedding, "embed_scale", 1))
        table = table.detach() if isinstance(table, Tensor) else torch.empty(0, table.shape[1], dtype=torch.float32)
        out = self._place("residual", table.shape[1])
        self.ops.append(Embed(out, table, own_scale, scale, None if positions is None else positions.detach(), offset))
        return out

    def norm(self, layer: Any, x: slice, out: slice | None = None, *, add: bool = False, scale: float = 1.0) -> slice:
        out, centred = out or self._place("normed", _width(x)), type(layer) is nn.LayerNorm
        eps, offset = getattr(layer, "eps", None), float(type(layer).__name__.startswith("Gemma"))
        bias = layer.bias.detach() if centred and layer.bias is not None else None
        eps = layer.variance_epsilon if eps is None else eps
        self.ops.append(Norm(x, out, layer.weight.detach(), bias, eps, centred, offset, scale, add))
        return out

    def linear(self, layer: Any, x: slice, *, add_to: slice | None = None) -> slice:
        """If ``layer`` is the first of q, k and v, or of gate and up, the result has them all."""
        sizes = list(map(outputs_of, self._matmuls[layer]))
        out = add_to or self._place(f"from {x.start}", sum(sizes))
        start = out.start
        for matmul, size in zip(self._matmuls[layer], sizes, strict=True):
            self.ops.append(Linear(x, slice(start, start + size), matmul, add_to is not None))
            start += size
        return out

    def heads(self, attention: Any, merged: slice) -> tuple[slice, slice, slice]:
        """The queries, keys and values among ``merged``."""
        kv_heads, dim = attention.last_call.kv_shape
        keys, values = merged.stop - 2 * kv_heads * dim, merged.stop - kv_heads * dim
        return slice(merged.start, keys), slice(keys, values), slice(values, merged.stop)

    def rotate(self, attention: Any, query: slice, key: slice, *rotary: Any) -> None:
        self.rotations += [rotary] * (rotary not in self.rotations)
        self.ops.append(
            Rotate(slice(query.start, key.stop), attention.last_call.kv_shape[1], self.rotations.index(rotary))
        )

    def attend(self, attention: Any, query: slice, key: slice | None, value: slice | None) -> slice:
        """With the scale, the window and the soft cap that transformers' own layer asked for."""
        out = self._place("attended", _width(query))
        options = attention.last_call.options
        if type(attention).__name__ == "WhisperAttention":  # it scales its queries itself
            options = options._replace(scale=attention.scaling)
        self.ops.append(Attend(query, key, value, out, len(self.attentions), options))
        self.attentions.append(attention)
        return out

    def attend_to_source(self, attention: Any, query: slice, keys: Any, values: Any) -> slice:
        self.projections.append((attention, keys, values))
        return self.attend(attention, query, None, None)

    def activate(self, function: Any, x: slice, *, gated: bool = False) -> slice:
        """A gate is the first half of ``x``."""
        probe = torch.linspace(-5, 5, 41)
        same = (kind for kind, own in ACTIVATIONS.items() if own(probe).allclose(function(probe.clone()), atol=1e-5))
        if (kind := next(same, None)) is None:
            raise ValueError(f"there is no op for {function}")
        middle = x.start + _width(x) // 2 if gated else x.stop
        self.ops.append(Activate(slice(x.start, middle), kind, slice(middle, x.stop) if gated else None))
        return slice(x.start, middle)

    def logits(self, head: Any, x: slice, *, bias: Tensor | None = None, cap: float | None = None) -> slice:
        """They have the last columns."""
        (matmul,) = self._matmuls[head]
        if bias is not None:
            matmul = matmul._replace(biases=(bias if matmul.biases[0] is None else matmul.biases[0] + bias,))
        out = self._place("logits", outputs_of(matmul))
        self.ops += [Linear(x, out, matmul), *([Activate(out, "tanh", cap=cap)] if cap else [])]
        return out

    def _place(self, role: str, width: int) -> slice:
        start = -(-max((one.stop for one in self._columns.values()), default=0) // _LINE) * _LINE
        return self._columns.setdefault((role, width), slice(start, start + width))


def _width(columns: slice) -> int:
    return columns.stop - columns.start
