"""Linear layers that compute in float32, on weights of any precision."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import native
from .backend import use_native

GROUP = 64  # inputs that share a scale in int8, so that an outlier spoils only its own group
_QUANTIZED_AT_ONCE = 1 << 18  # weights


class FloatWeights(NamedTuple):
    """Layers that take the same input, and whose outputs stand side by side."""

    weights: tuple[Tensor, ...]  # [outputs, inputs] each, in one of float32, bfloat16 and float16
    biases: tuple[Tensor | None, ...]  # float32

    @property
    def outputs(self) -> int:
        return sum(map(len, self.weights))

    def reference(self, x: Tensor) -> Tensor:
        parts = zip(self.weights, self.biases, strict=True)
        return torch.cat([torch.nn.functional.linear(x, weight.float(), bias) for weight, bias in parts], 1)


class Int8Weights(NamedTuple):
    """It multiplies ``(x - mean) * shrink``. The weights and the bias make up for both."""

    packed: Tensor  # [panels, groups, GROUP / 4, outputs of a panel, 4] uint8: each weight plus 128
    scales: Tensor  # [panels, groups, outputs of a panel]
    bias: Tensor
    mean: Tensor
    shrink: Tensor

    @property
    def outputs(self) -> int:
        return len(self.bias)

    def reference(self, x: Tensor) -> Tensor:
        x = pad((x - self.mean) * self.shrink, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        # Without VNNI a processor adds each pair of products in 16 bits, so the sum of each pair has to fit too.
        pairs = x.unflatten(2, (-1, 2)).sum(3)
        peak = torch.cat([x, pairs], 2).abs().amax(2, keepdim=True).clamp(min=1e-30)
        x = (x * torch.div(127, peak)).round() * (peak / 127)
        weight = (self.packed - 128.0) * self.scales[:, :, None, :, None]
        return x.flatten(1) @ weight.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[: self.outputs].T + self.bias


Matmul = FloatWeights | Int8Weights


def linear(x: Tensor, matmul: Matmul, *, backend: str = "auto") -> Tensor:
    """[rows, inputs] float32 -> [rows, outputs]. Natively, no row's result depends on the others."""
    return native.kernels().linear(x, matmul) if use_native(backend, x.device) else matmul.reference(x)


def quantized(matmul: FloatWeights, mean: Tensor, shrink: Tensor) -> Int8Weights:
    """Packed for the native kernels in use. ``mean`` and ``shrink`` [inputs] bring the inputs to one size."""
    panel, inputs = 2 * native.kernels().LANES, len(mean)
    whole = torch.cat(matmul.weights) if len(matmul.weights) > 1 else matmul.weights[0]
    parts = zip(matmul.weights, matmul.biases, strict=True)
    bias = torch.cat([torch.zeros(len(weight)) if own is None else own for weight, own in parts])
    scales = torch.empty(-(-len(whole) // panel), -(-inputs // GROUP), panel)
    packed = torch.empty(*scales.shape[:2], GROUP // 4, panel, 4, dtype=torch.uint8)
    step = max(1, _QUANTIZED_AT_ONCE // (panel * inputs))
    for at in range(0, len(packed), step):
        rows = slice(at * panel, (at + step) * panel)
        weight = whole[rows].float()
        bias[rows] += weight @ mean
        weight = pad(weight / shrink, (0, -inputs % GROUP, 0, -len(weight) % panel))
        weight = weight.view(-1, panel, scales.shape[1], GROUP)
        scale = weight.abs().amax(3, keepdim=True).clamp_(min=1e-20) / 127
        scales[at : at + step] = scale[..., 0].mT
        packed[at : at + step] = weight.div_(scale).round_().add_(128).unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4)
    return Int8Weights(packed, scales, bias, mean, shrink)
