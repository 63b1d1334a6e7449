"""Linear layers that compute in float32, on weights of any precision.

Each kind holds layers that take the same input, and whose outputs stand side by side.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import native
from .backend import use_native
from .blocks import Arena, Blocks, QuantizedMatrix

GROUP = 64  # inputs that share a scale in int8, so that an outlier spoils only its own group
_BLOCK_GROUP = 32  # the same, beside weights in blocks
_QUANTIZED_AT_ONCE = 1 << 18  # weights
_WIDENED_AT_ONCE = 1 << 20


class FloatWeights(NamedTuple):
    weights: tuple[Tensor, ...]  # [outputs, inputs] each, in one of float32, bfloat16 and float16
    biases: tuple[Tensor | None, ...]  # float32

    def reference(self, x: Tensor) -> Tensor:
        parts = zip(self.weights, self.biases, strict=True)
        return torch.cat([torch.nn.functional.linear(x, weight.float(), bias) for weight, bias in parts], 1)


@dataclass(frozen=True, eq=False)
class Int8Matrix(QuantizedMatrix):
    """What it stores is each weight over its input's ``shrink``."""

    packed: Tensor  # [panels, groups, GROUP / 4, outputs of a panel, 4] uint8: each plus 128
    scales: Tensor  # [panels, groups, outputs of a panel] bfloat16
    shrink: Tensor  # [inputs]
    outputs: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.outputs, len(self.shrink)))

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes

    def read(self, rows: Tensor, *, backend: str = "auto") -> Tensor:
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.outputs:
            raise IndexError(f"an index is out of range for the matrix, of size {self.outputs}")
        panels, lanes = rows // self.scales.shape[2], rows % self.scales.shape[2]
        stored = (self.packed[panels, :, :, lanes].flatten(2).float() - 128) * self.scales[panels, :, lanes, None]
        return stored.flatten(1)[:, : len(self.shrink)] * self.shrink


class Int8Weights(NamedTuple):
    """It multiplies ``(x - mean) * shrink``. The weights and the biases make up for both."""

    weights: tuple[Int8Matrix, ...]
    biases: tuple[Tensor, ...]
    mean: Tensor
    shrink: Tensor

    def reference(self, x: Tensor) -> Tensor:
        x = _rounded((x - self.mean) * self.shrink, GROUP)
        return FloatWeights(tuple(weight[:] for weight in self.weights), self.biases).reference(x / self.shrink)


class BlockWeights(NamedTuple):
    weights: tuple[Blocks, ...]  # of any types
    biases: tuple[Tensor | None, ...]

    def reference(self, x: Tensor) -> Tensor:
        x, parts = _rounded(x, _BLOCK_GROUP), []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            for rows in torch.arange(len(weight)).split(max(1, _WIDENED_AT_ONCE // x.shape[1])):
                own_bias = None if bias is None else bias[rows]
                parts.append(torch.nn.functional.linear(x, weight.read(rows, backend="torch"), own_bias))
        return torch.cat(parts, 1)


Matmul = FloatWeights | Int8Weights | BlockWeights


def linear(x: Tensor, matmul: Matmul, *, backend: str = "auto") -> Tensor:
    """[rows, inputs] float32 -> [rows, outputs]. Natively, no row's result depends on the others."""
    return native.kernels().linear(x, matmul) if use_native(backend, x.device) else matmul.reference(x)


def outputs_of(matmul: Matmul) -> int:
    return sum(weight.shape[0] for weight in matmul.weights)


def layers_of(matmul: Any) -> list[Matmul]:
    """Each of its layers alone."""
    parts = zip(matmul.weights, matmul.biases, strict=True)
    return [matmul._replace(weights=(weight,), biases=(bias,)) for weight, bias in parts]


def merged(matmuls: Iterable[Matmul]) -> list[Matmul]:
    """The same outputs in the same order, from as few as can hold them."""

    def kind(matmul: Any) -> tuple[Any, ...]:
        return type(matmul), getattr(matmul.weights[0], "dtype", None), id(getattr(matmul, "shrink", None))

    runs: list[list[Any]] = [list(run) for _, run in itertools.groupby(matmuls, kind)]
    return [
        run[0]._replace(weights=sum((one.weights for one in run), ()), biases=sum((one.biases for one in run), ()))
        for run in runs
    ]


def quantized(matmul: FloatWeights, mean: Tensor, shrink: Tensor, arena: Arena | None = None) -> Int8Weights:
    """Packed for the native kernels in use. ``mean`` and ``shrink`` [inputs] bring the inputs to one size."""
    weights = tuple(_int8(weight, shrink, arena or Arena()) for weight in matmul.weights)
    return Int8Weights(weights, linear(mean[None], matmul)[0].split(list(map(len, matmul.weights))), mean, shrink)


def _int8(whole: Tensor, shrink: Tensor, arena: Arena) -> Int8Matrix:
    panel, inputs = 2 * native.kernels().LANES, len(shrink)
    panels, groups = -(-len(whole) // panel), -(-inputs // GROUP)
    scales = arena.empty(panels, groups, 2 * panel).view(torch.bfloat16)
    packed = arena.empty(panels, groups, GROUP // 4, panel, 4)
    step = max(1, _QUANTIZED_AT_ONCE // (panel * inputs))
    for at in range(0, panels, step):
        weight = whole[at * panel : (at + step) * panel].float() / shrink
        if inputs % GROUP or len(weight) % panel:
            weight = pad(weight, (0, -inputs % GROUP, 0, -len(weight) % panel))
        weight = weight.reshape(-1, panel, groups, GROUP)
        # Rounding to bfloat16 takes off one part in 256 at most, so that no weight passes 127.5.
        scale = (weight.abs().amax(3, keepdim=True).clamp_(min=1e-20) / 126.9).bfloat16().float()
        scales[at : at + step] = scale[..., 0].mT
        words = weight.div_(scale).round_().add_(128).to(torch.uint8).view(torch.int32)
        packed[at : at + step].view(torch.int32)[..., 0] = words.permute(0, 2, 3, 1)
    return Int8Matrix(packed, scales, shrink, len(whole))


def _rounded(x: Tensor, group: int) -> Tensor:
    """[rows, inputs] to 8 bits, with a scale for each ``group`` of inputs."""
    groups = pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    # Without VNNI a processor adds each pair of products in 16 bits, so the sum of each pair has to fit too.
    pairs = groups.unflatten(2, (-1, 2)).sum(3)
    peak = torch.cat([groups, pairs], 2).abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((groups * torch.div(127, peak)).round() * (peak / 127)).flatten(1)[:, : x.shape[1]]
