"""A model's linear layers on the native kernels, which read the weights where they lie."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from neurologic_kernels.linear import FloatWeights, Product, linear, quantized

from .precision import is_experts
from .products import is_linear, merged_groups, replace_forwards, weight_of


def use_native_products(
    module: Any, body: nn.Module, apart: str | None, samples: Mapping[Any, Tensor]
) -> tuple[dict[nn.Module, Product], list[Tensor]]:
    """For a shared-weight copy. Returns the product of each group by its first layer, and the weights that were copied.

    The layers that have ``samples`` of their inputs are quantized.
    """
    products: dict[nn.Module, Product] = {}
    copied: list[Tensor] = []
    for group in merged_groups(body, filter(is_linear, module.modules()), apart):
        weights = list(map(weight_of, group))
        biases = tuple(None if layer.bias is None else layer.bias.detach() for layer in group)
        product: Product
        product = floats = FloatWeights(tuple(weight.contiguous() for weight in weights), biases)
        if group[0] in samples:
            product = quantized(floats, *_evened(samples[group[0]], floats))
        copied += [weight for weight in weights if group[0] in samples or not weight.is_contiguous()]
        products[group[0]] = product
        replace_forwards(group, torch.compiler.disable(functools.partial(_forward, product)))
    for layer in filter(_plain_experts, body.modules()):
        layer.forward = torch.compiler.disable(functools.partial(_experts, layer))
    return products, copied


def _evened(samples: Tensor, product: FloatWeights) -> tuple[Tensor, Tensor]:
    """A few input channels are far larger than the others, whatever the text, and would leave those no precision.

    So each channel's mean moves into the bias, and part of its spread into the weights (SmoothQuant, Xiao et al. 2023).
    """
    samples = samples.nan_to_num(0.0, 0.0, 0.0)
    mean = samples.mean(0)
    spread = (samples - mean).abs().mean(0)
    weights = torch.cat([weight[:: max(1, len(weight) // 1024)] for weight in product.weights]).float().abs().mean(0)
    return mean, (weights.clamp(min=weights.mean() / 100 + 1e-9) / spread.clamp(min=spread.median() + 1e-9)).sqrt()


def _forward(product: Product, x: Tensor) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]).float(), product, backend="native").view(*x.shape[:-1], product.outputs)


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
