"""The forward methods that stand in for those of transformers' recurrent layers. Each row is one token."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from neurologic_kernels.recurrent import Convolution, DeltaRule, convolve, delta_rule

_DELTA_NETS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
_SHORT_CONVOLUTIONS = ("Lfm2ShortConv", "Lfm2MoeShortConv")


def fork_recurrent_layers(body: nn.Module) -> int:
    """For a shared-weight copy. Returns the width of a state, in which each of these layers gets its part."""
    width = 0
    for layer in list[Any](body.modules()):
        kind = type(layer).__name__
        if kind in _DELTA_NETS:
            layer.convolution = _convolution(layer.conv1d, width)
            rates = layer.A_log.detach().float().exp(), layer.dt_bias.detach().float()
            sizes = layer.num_k_heads, layer.head_k_dim, layer.head_v_dim
            layer.rule = DeltaRule(*rates, *sizes, layer.convolution.part.stop)
            layer.forward, width = functools.partial(_gated_delta_net, layer), layer.rule.part.stop
        elif kind in _SHORT_CONVOLUTIONS:
            layer.convolution = _convolution(layer.conv, width)
            layer.forward, width = functools.partial(_short_convolution, layer), layer.convolution.part.stop
    return width


def _convolution(layer: Any, offset: int) -> Convolution:
    bias = None if layer.bias is None else layer.bias.detach().float()
    return Convolution(layer.weight.detach()[:, 0].T.float().contiguous(), bias, offset)


@torch.compiler.disable
def _short_convolution(layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    forked = layer.current.forked
    before, after, x = layer.in_proj(hidden_states)[:, 0].chunk(3, 1)
    mixed = convolve((before * x).float(), layer.convolution, forked.states, backend=forked.backend)
    return layer.out_proj((after * mixed.to(x.dtype))[:, None])


@torch.compiler.disable
def _gated_delta_net(layer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    forked = layer.current.forked
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next has them in one layer, head by head
        *parts, z, beta, decay = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states)
        )
        x = torch.cat([part.flatten(2) for part in parts], 2)
    else:
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        x, z, beta, decay = (projection(hidden_states) for projection in projections)
    mixed = ACT2FN[layer.activation](
        convolve(x[:, 0].float(), layer.convolution, forked.states, backend=forked.backend)
    )
    gates = torch.cat([beta, decay], 2)[:, 0].float()
    out = delta_rule(mixed, gates, layer.rule, forked.states, backend=forked.backend).to(x.dtype)
    out = layer.norm(out.view(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
    return layer.out_proj(out.view(len(x), 1, -1))
