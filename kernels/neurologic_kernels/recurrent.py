"""Recurrent layers on forked state: a short convolution, and the gated delta rule (Yang et al. 2025).

A state is one float32 vector for all the layers of a model, and each layer has its own part of it.
kernels/native/recurrent.h has the native forms.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import native
from .backend import use_native

_CHUNK = 64  # rows of one text that the reference takes in one go


class _Runs(NamedTuple):
    """Runs of rows that are equally long, and of which none needs another."""

    rows: Tensor  # [runs, length]
    reads: list[int]
    writes: list[int]


@dataclass(frozen=True, eq=False)
class StateRows:
    """Row by row, each goes on from one of the ``states`` and writes one, which may be the same.

    To read -1 is to begin a text. A row that writes -1 is padding.
    """

    states: Sequence[Tensor]
    reads: Sequence[int]
    writes: Sequence[int]

    @classmethod
    def of_one_text(cls, rows: int, width: int, device: torch.device) -> "StateRows":
        return cls([torch.empty(width, dtype=torch.float32, device=device)], [-1] + [0] * (rows - 1), [0] * rows)

    @functools.cached_property
    def batches(self) -> list[_Runs]:
        """The reference's order of work. A run writes after every earlier run that uses the same state."""
        runs: list[list[int]] = []
        for row, (read, write) in enumerate(zip(self.reads, self.writes, strict=True)):
            if write >= 0 and runs and read == write == self.writes[runs[-1][-1]] and len(runs[-1]) < _CHUNK:
                runs[-1].append(row)
            elif write >= 0:
                runs.append([row])
        written, used = defaultdict[int, int](int), defaultdict[int, int](int)  # in which wave, for each state
        waves = defaultdict[tuple[int, int], list[list[int]]](list)
        for run in runs:
            read, write = self.reads[run[0]], self.writes[run[0]]
            wave = 1 + max(written[read], used[write])
            used[read], used[write], written[write] = max(used[read], wave), wave, wave
            waves[wave, len(run)].append(run)
        return [
            _Runs(
                torch.tensor(some, device=self.states[0].device),
                [self.reads[run[0]] for run in some],
                [self.writes[run[0]] for run in some],
            )
            for _, some in sorted(waves.items())
        ]

    def scan(
        self, x: Tensor, width: int, part: slice, step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        """[rows, width]. ``step`` takes inputs [runs, length, any] and states [runs, part], and gives both anew."""
        out, zeros = x.new_zeros(len(x), width), x.new_zeros(part.stop - part.start)
        for rows, reads, writes in self.batches:
            out[rows], after = step(x[rows], torch.stack([self.states[at][part] if at >= 0 else zeros for at in reads]))
            for at, state in zip(writes, after.flatten(1), strict=True):
                self.states[at][part] = state
        return out


class Convolution(NamedTuple):
    """Causal, and for each channel apart. Its state is the last inputs, [taps - 1, channels]."""

    weight: Tensor  # [taps, channels], the newest input's last
    bias: Tensor | None
    offset: int  # of its part of a state

    @property
    def part(self) -> slice:
        return slice(self.offset, self.offset + self.weight[1:].numel())

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        taps, channels = self.weight.shape
        inputs = torch.cat([state.view(len(x), taps - 1, channels), x], 1)
        out = (inputs.unfold(1, taps, 1) * self.weight.T).sum(3)
        return out if self.bias is None else out + self.bias, inputs[:, x.shape[1] :]


class DeltaRule(NamedTuple):
    """Its state is [value heads, key dim, value dim]. Neighbouring value heads share a head of keys and queries."""

    rate: Tensor  # [value heads]: the log of a step's decay is -rate * softplus(input + rate_bias)
    rate_bias: Tensor
    key_heads: int
    key_dim: int
    value_dim: int
    offset: int  # of its part of a state

    @property
    def part(self) -> slice:
        return slice(self.offset, self.offset + len(self.rate) * self.key_dim * self.value_dim)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """All the tokens of a run at once: their changes to the state solve a triangular system."""
        heads, keys = len(self.rate), self.key_heads * self.key_dim
        query, key, value, beta, decay = x.split([keys, keys, heads * self.value_dim, heads, heads], 2)
        query, key = self._unit_heads(query) * self.key_dim**-0.5, self._unit_heads(key)
        value, beta = value.unflatten(2, (heads, -1)).transpose(1, 2), beta.mT[..., None].sigmoid()
        state = state.view(len(x), heads, self.key_dim, self.value_dim)
        decay = (-self.rate * functional.softplus(decay + self.rate_bias)).mT.cumsum(2)[
            ..., None
        ]  # [runs, heads, n, 1]
        between = (decay - decay.mT).tril().exp().tril()  # [runs, heads, n, n]
        errors = beta * (value - decay.exp() * key @ state)
        system = beta * between * (key @ key.mT)
        changes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        out = decay.exp() * query @ state + (between * (query @ key.mT)) @ changes
        state = decay[:, :, -1:].exp() * state + (between[:, :, -1, :, None] * key).mT @ changes
        return out.transpose(1, 2).flatten(2), state

    def _unit_heads(self, x: Tensor) -> Tensor:
        """[runs, n, key heads x dim] -> [runs, value heads, n, dim]"""
        x = x.unflatten(2, (self.key_heads, -1)).transpose(1, 2)
        x = x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(len(self.rate) // self.key_heads, 1)


def convolve(x: Tensor, convolution: Convolution, states: StateRows, *, backend: str = "auto") -> Tensor:
    """``x`` and the result are [rows, channels] float32."""
    if use_native(backend, x.device):
        return native.kernels().convolve(x.contiguous(), convolution, states)
    return states.scan(x, x.shape[1], convolution.part, convolution.step)


def delta_rule(x: Tensor, gates: Tensor, rule: DeltaRule, states: StateRows, *, backend: str = "auto") -> Tensor:
    """``x`` has each row's queries, keys and values. ``gates`` has its heads' inputs to beta, then those to the decay.

    The result is [rows, value heads x value dim]. All are float32.
    """
    if use_native(backend, x.device):
        return native.kernels().delta_rule(x.contiguous(), gates.contiguous(), rule, states)
    with torch.autocast(x.device.type, enabled=False):
        return states.scan(torch.cat([x, gates], 1), len(rule.rate) * rule.value_dim, rule.part, rule.step)
