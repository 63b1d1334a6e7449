"""Turns a model's layers into the ops of a native forward pass. families/descriptions.py says in what order."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.layers import (
    ACTIVATIONS,
    Activate,
    Attend,
    Convolve,
    Copy,
    Embed,
    Linear,
    Norm,
    Op,
    Recur,
    Rotate,
)
from neurologic_kernels.linear import Matmul, outputs_of

_LINE = 16  # floats in a cache line
_ZERO_CENTRED = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm")  # they add 1 to their weight


class OpBuilder:
    """Each method adds an op, and returns the columns of its result. Layers reuse each other's columns."""

    def __init__(self, matmuls: Mapping[nn.Module, Sequence[Matmul]], embedding: Any) -> None:
        self._matmuls, self.embedding = matmuls, embedding
        self._columns: dict[tuple[str, int], slice] = {}
        self.ops: list[Op] = []
        self.stored = 0  # the ops up to the last that stores something for later tokens
        self.lookups: list[Any] = []  # embeddings that no op can read. A pass is given their vectors side by side.
        self.attentions: list[Any] = []  # the layers that own the pools, in the order of the ops' numbers
        self.rotations: list[tuple[Any, ...]] = []  # a rotary module and its other arguments, likewise
        self.projections: list[tuple[Any, Any, Any]] = []  # each cross-attention, and its layers for keys and values

    def embed(self, positions: Tensor | None = None, offset: int = 0, scale: float = 1.0, beside: Any = None) -> slice:
        """The vectors of a second embedding may come ``beside`` the first's."""
        table, own_scale = self.embedding.weight, float(getattr(self.embedding, "embed_scale", 1))
        if beside is not None or not isinstance(table, Tensor):
            self.lookups = [self.embedding] if beside is None else [self.embedding, beside]
            table = torch.empty(0, sum(one.weight.shape[1] for one in self.lookups), dtype=torch.float32)
        out, positions = self._place("residual", table.shape[1]), None if positions is None else positions.detach()
        self.ops.append(Embed(out, table.detach(), own_scale, scale, positions, offset))
        return out

    def norm(
        self, layer: Any, x: slice, out: slice | None = None, *, add: bool = False, scale: float = 1.0, size: int = 0
    ) -> slice:
        """``size`` is that of a head, for a layer that has no weight."""
        out, centred = out or self._place("normed", _width(x)), type(layer) is nn.LayerNorm
        eps, offset = getattr(layer, "eps", None), float(type(layer).__name__ in _ZERO_CENTRED)
        weight = torch.ones(size, dtype=torch.float32) if size else layer.weight.detach()
        bias = layer.bias.detach() if centred and layer.bias is not None else None
        eps = layer.variance_epsilon if eps is None else eps
        self.ops.append(Norm(x, out, weight, bias, eps, centred, offset, scale, add))
        return out

    def scale(self, x: slice, factor: float) -> None:
        self.ops.append(Copy(x, x, factor))

    def gather(self, role: str, parts: Sequence[slice]) -> slice:
        """Copies them side by side, where they stay until the next call with this ``role``."""
        out = self._place(role, sum(map(_width, parts)))
        for part, own in zip(parts, split(out, *map(_width, parts)), strict=True):
            self.ops.append(Copy(part, own))
        return out

    def linear(self, layer: Any, x: slice, *, add_to: slice | None = None) -> slice:
        """If ``layer`` is the first of q, k and v, or of gate and up, the result has them all."""
        if add_to is None:
            return self.side_by_side([layer], x)
        self._multiply(layer, x, add_to, add=True)
        return add_to

    def side_by_side(self, layers: Sequence[Any], x: slice) -> slice:
        """``linear`` for each of several layers."""
        sizes = [sum(map(outputs_of, self._matmuls[layer])) for layer in layers]
        out = self._place(f"from {x.start}", sum(sizes))
        for layer, own in zip(layers, split(out, *sizes), strict=True):
            self._multiply(layer, x, own, add=False)
        return out

    def _multiply(self, layer: Any, x: slice, out: slice, add: bool) -> None:
        matmuls = self._matmuls[layer]
        for matmul, own in zip(matmuls, split(out, *map(outputs_of, matmuls)), strict=True):
            self.ops.append(Linear(x, own, matmul, add))

    def heads(self, attention: Any, merged: slice) -> tuple[slice, slice, slice]:
        """The queries, keys and values among ``merged``."""
        kv_heads, dim = attention.last_call.kv_shape
        keys, values = merged.stop - 2 * kv_heads * dim, merged.stop - kv_heads * dim
        return slice(merged.start, keys), slice(keys, values), slice(values, merged.stop)

    def rotate(self, attention: Any, heads: slice, *rotary: Any) -> None:
        self.rotations += [rotary] * (rotary not in self.rotations)
        self.ops.append(Rotate(heads, attention.last_call.kv_shape[1], self.rotations.index(rotary)))

    def attend(self, attention: Any, query: slice, key: slice | None, value: slice | None) -> slice:
        """With the scale, the window and the soft cap that transformers' own layer asked for."""
        out = self._place("attended", _width(query))
        options = attention.last_call.options
        if type(attention).__name__ == "WhisperAttention":  # it scales its queries itself
            options = options._replace(scale=attention.scaling)
        self.ops.append(Attend(query, key, value, out, len(self.attentions), options))
        self.attentions.append(owner := vars(attention).get("kv_owner", attention))
        if key and owner is attention:
            self.stored = len(self.ops)
        return out

    def convolve(self, layer: Any, x: slice) -> slice:
        self.ops.append(Convolve(x, layer.convolution))
        self.stored = len(self.ops)
        return x

    def delta_rule(self, layer: Any, x: slice, gates: slice) -> slice:
        out = self._place("attended", layer.value_dim)
        self.ops.append(Recur(x, gates, out, layer.rule))
        self.stored = len(self.ops)
        return out

    def attend_to_source(self, attention: Any, query: slice, keys: Any, values: Any) -> slice:
        self.projections.append((attention, keys, values))
        return self.attend(attention, query, None, None)

    def activate(self, function: Any, x: slice, *, gated: bool = False, times: slice | None = None) -> slice:
        """In place. If it is ``gated``, the first half of ``x`` is activated, ``times`` the second."""
        probe = torch.linspace(-5, 5, 41)
        same = (kind for kind, own in ACTIVATIONS.items() if own(probe).allclose(function(probe.clone()), atol=1e-5))
        if (kind := next(same, None)) is None:
            raise ValueError(f"there is no op for {function}")
        if gated:
            x, times = split(x, _width(x) // 2, _width(x) // 2)
        self.ops.append(Activate(x, kind, times))
        return x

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


def split(columns: slice, *widths: int) -> list[slice]:
    edges = itertools.accumulate(widths, initial=columns.start)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _width(columns: slice) -> int:
    return columns.stop - columns.start
