"""A model's linear layers on the native kernels, which read the weights where they lie."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.linear import FloatWeights, Matmul, merged

from .matmuls import is_linear, merged_groups, replace_forwards, weight_of
from .precision import expert_weights, is_plain_experts
from .quantized_layers import QuantizedExperts, QuantizedLinear, mix_experts, multiply, multiply_all


def use_native_matmuls(
    module: Any, body: nn.Module, apart: str | None, stand_ins: Mapping[Any, Any]
) -> tuple[dict[nn.Module, list[Matmul]], list[Tensor]]:
    """For a shared-weight copy. Returns the matmuls of each group by its first layer, and the weights that were copied.

    ``stand_ins`` has a quantized layer for some of the copy's own.
    """
    matmuls: dict[nn.Module, list[Matmul]] = {}
    copied = [weight.detach() for layer in stand_ins for weight in layer.parameters(recurse=False)]

    def matmul_of(layer: Any) -> Matmul:
        layer = stand_ins.get(layer, layer)
        if isinstance(layer, QuantizedLinear):
            return layer.matmul
        if not (weight := weight_of(layer)).is_contiguous():
            copied.append(weight)
        return FloatWeights((weight.contiguous(),), (None if layer.bias is None else layer.bias.detach(),))

    for group in merged_groups(body, filter(_multiplies, module.modules()), apart, _multiplies):
        matmuls[group[0]] = merged(map(matmul_of, group))
        replace_forwards(group, torch.compiler.disable(functools.partial(multiply_all, matmuls[group[0]], "native")))
    for layer in body.modules():
        if isinstance(experts := stand_ins.get(layer, layer), QuantizedExperts):
            layer.forward = torch.compiler.disable(experts.forward)
        elif is_plain_experts(layer):
            layer.forward = torch.compiler.disable(functools.partial(mix_experts, functools.partial(_expert, layer)))
    return matmuls, copied


def _multiplies(layer: Any) -> bool:
    return is_linear(layer) or isinstance(layer, QuantizedLinear)


def _expert(layer: Any, number: int, x: Tensor) -> Tensor:
    up, down = (FloatWeights((weight,), (bias,)) for weight, bias in expert_weights(layer, number))
    return multiply(down, "native", layer._apply_gate(multiply(up, "native", x)))  # noqa: SLF001
