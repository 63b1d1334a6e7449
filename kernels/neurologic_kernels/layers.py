"""The ops of a forward pass. Each reads and writes slices of the columns of one float32 matrix, a row for each token.

``reference`` is an op's torch form, and kernels/native/layers.h has the other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .attention import AttentionOptions, Context, forked_attention
from .linear import Matmul
from .recurrent import Convolution, DeltaRule, StateRows, convolve, delta_rule

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


class Pass(NamedTuple):
    """What changes from one pass to the next."""

    activations: Tensor
    tokens: Tensor
    vectors: Tensor | None  # they stand in for the tokens
    positions: Tensor
    context: Context
    source: Context
    pools: Sequence[Tensor]
    rotations: Sequence[Tensor]  # [positions, cosines and then sines]
    bias: Tensor | None  # of self-attention
    states: StateRows | None


class Embed(NamedTuple):
    out: slice
    table: Tensor
    token_scale: float = 1.0  # vectors have it already
    scale: float = 1.0
    positions: Tensor | None = None  # a table to add
    offset: int = 0  # the row of position 0

    def reference(self, on: Pass) -> None:
        x = (self.table[on.tokens].float() * self.token_scale if on.vectors is None else on.vectors) * self.scale
        on.activations[:, self.out] = x if self.positions is None else x + self.positions[on.positions + self.offset]


class Norm(NamedTuple):
    """LayerNorm if ``centred``, else RMSNorm. Columns that are wider than ``weight`` are heads, each normed apart."""

    x: slice
    out: slice
    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool
    offset: float = 0.0  # added to the weight
    scale: float = 1.0
    add: bool = False  # to what ``out`` holds

    def reference(self, on: Pass) -> None:
        x = on.activations[:, self.x].unflatten(1, (-1, len(self.weight)))
        x = x - x.mean(2, keepdim=True) if self.centred else x
        x = functional.rms_norm(x, self.weight.shape, self.weight + self.offset, self.eps) * self.scale
        _write(on, self.out, (x if self.bias is None else x + self.bias).flatten(1), self.add)


class Linear(NamedTuple):
    x: slice
    out: slice
    matmul: Matmul
    add: bool = False

    def reference(self, on: Pass) -> None:
        _write(on, self.out, self.matmul.reference(on.activations[:, self.x]), self.add)


class Rotate(NamedTuple):
    """RoPE, in place, on as much of each head as the table is wide."""

    x: slice
    dim: int  # of a head
    table: int  # in Pass.rotations

    def reference(self, on: Pass) -> None:
        turns = on.rotations[self.table][on.positions, None]
        heads = on.activations[:, self.x].unflatten(1, (-1, self.dim))[..., : turns.shape[2]]
        (a, b), (cos, sin) = heads.chunk(2, 2), turns.chunk(2, 2)
        heads[:] = torch.cat([a * cos - b * sin, b * cos + a * sin], 2)


class Attend(NamedTuple):
    """Without a key and a value it is cross-attention, and reads the source."""

    query: slice
    key: slice | None
    value: slice | None
    out: slice
    pool: int  # in Pass.pools
    options: AttentionOptions

    def reference(self, on: Pass) -> None:
        pool = on.pools[self.pool]

        def heads(columns: slice) -> Tensor:
            return on.activations[:, columns].unflatten(1, (-1, pool.shape[3]))

        key, value = (None if columns is None else heads(columns) for columns in (self.key, self.value))
        context, bias = (on.source, None) if key is None else (on.context, on.bias)
        out = forked_attention(
            heads(self.query), key, value, pool, context, **self.options._asdict(), bias=bias, backend="torch"
        )
        on.activations[:, self.out] = out.flatten(1)


class Activate(NamedTuple):
    """In place: ``kind(x / cap) * cap``, times other columns if it is a gate."""

    x: slice
    kind: str
    times: slice | None = None
    cap: float = 1.0

    def reference(self, on: Pass) -> None:
        x = ACTIVATIONS[self.kind](on.activations[:, self.x] / self.cap) * self.cap
        on.activations[:, self.x] = x if self.times is None else x * on.activations[:, self.times]


class Copy(NamedTuple):
    x: slice
    out: slice  # the same columns, or wholly others
    scale: float = 1.0

    def reference(self, on: Pass) -> None:
        on.activations[:, self.out] = on.activations[:, self.x] * self.scale


class Convolve(NamedTuple):
    """In place."""

    x: slice
    convolution: Convolution

    def reference(self, on: Pass) -> None:
        assert on.states
        on.activations[:, self.x] = convolve(on.activations[:, self.x], self.convolution, on.states, backend="torch")


class Recur(NamedTuple):
    """As ``delta_rule``."""

    x: slice
    gates: slice
    out: slice
    rule: DeltaRule

    def reference(self, on: Pass) -> None:
        assert on.states
        x, gates = on.activations[:, self.x], on.activations[:, self.gates]
        on.activations[:, self.out] = delta_rule(x, gates, self.rule, on.states, backend="torch")


Op = Embed | Norm | Linear | Rotate | Attend | Activate | Copy | Convolve | Recur


def _write(on: Pass, out: slice, x: Tensor, add: bool) -> None:
    on.activations[:, out] = on.activations[:, out] + x if add else x
