"""A model's linear layers on the native kernels, which read the weights where they lie."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.linear import FloatWeights, Matmul, linear, quantized

from .matmuls import is_linear, merged_groups, replace_forwards, weight_of
from .precision import is_experts


def use_native_matmuls(
    module: Any, body: nn.Module, apart: str | None, samples: Mapping[Any, Tensor]
) -> tuple[dict[nn.Module, Matmul], list[Tensor]]:
    """For a shared-weight copy. Returns the product of each group by its first layer, and the weights that were copied.

    The layers that have ``samples`` of their inputs are quantized.
    """
    matmuls: dict[nn.Module, Matmul] = {}
    copied: list[Tensor] = []
    for group in merged_groups(body, filter(is_linear, module.modules()), apart):
        weights = list(map(weight_of, group))
        biases = tuple(None if layer.bias is None else layer.bias.detach() for layer in group)
        matmul: Matmul
        matmul = floats = FloatWeights(tuple(weight.contiguous() for weight in weights), biases)
        if group[0] in samples:
            matmul = quantized(floats, *_evened(samples[group[0]], floats))
        copied += [weight for weight in weights if group[0] in samples or not weight.is_contiguous()]
        matmuls[group[0]] = matmul
        replace_forwards(group, torch.compiler.disable(functools.partial(_forward, matmul)))
    for layer in filter(_plain_experts, body.modules()):
        layer.forward = torch.compiler.disable(functools.partial(_experts, layer))
    return matmuls, copied


def _evened(samples: Tensor, matmul: FloatWeights) -> tuple[Tensor, Tensor]:
    """A few input channels are far larger than the others, whatever the text, and would leave those no precision.

    So each channel's mean moves into the bias, and part of its spread into the weights (SmoothQuant, Xiao et al. 2023).
    """
    samples = samples.nan_to_num(0.0, 0.0, 0.0)
    mean = samples.mean(0)
    spread = (samples - mean).abs().mean(0)
    weights = torch.cat([weight[:: max(1, len(weight) // 1024)] for weight in matmul.weights]).float().abs().mean(0)
    return mean, (weights.clamp(min=weights.mean() / 100 + 1e-9) / spread.clamp(min=spread.median() + 1e-9)).sqrt()


def _forward(matmul: Matmul, x: Tensor) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]).float(), matmul, backend="native").view(*x.shape[:-1], matmul.outputs)


def _plain_experts(layer: Any) -> bool:
    extras = ("is_transposed", "has_bias", "has_post_expert_norm")
    return is_experts(layer) and not any(getattr(layer, name, False) for name in extras)


def _experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[rows, dim], through the experts [rows, k] that were chosen for each."""
    out = torch.zeros_like(hidden_states)
    for expert in top_k_index.unique().tolist():
        rows, places = (top_k_index == expert).nonzero().unbind(1)
        up, down = (FloatWeights((stack[expert],), (None,)) for stack in (layer.gate_up_proj, layer.down_proj))
        x = _forward(down, layer._apply_gate(_forward(up, hidden_states[rows])))  # noqa: SLF001
        out.index_add_(0, rows, x * top_k_weights[rows, places, None])
    return out
