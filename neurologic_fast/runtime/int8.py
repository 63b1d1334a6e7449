"""Linear layers in 8 bits for the torch back end, through oneDNN.

A few channels of a transformer's activations are far larger than the others, whatever the text, and would leave those
no precision. So each channel's size is partly moved into the weights (SmoothQuant, Xiao et al. 2023), and in the head
the largest stay in float32 (LLM.int8(), Dettmers et al. 2022).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HEAD_OUTLIERS = 16
_PROBE_TOKENS = 32


@torch.no_grad()
def input_samples(copy: Any, is_linear: Callable[[Any], bool]) -> dict[str, Tensor]:
    """By each linear layer's name, its inputs [tokens, channels] on a fixed run of tokens. ``copy`` is used up."""
    samples = {}

    def recorded(name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        samples[name] = x.flatten(0, -2)[1:]  # a text's first token is unlike all others
        return forward(x)

    for name, layer in copy.named_modules():
        if is_linear(layer):
            layer.forward = functools.partial(recorded, name, layer.forward)
    run_probe(copy)
    return samples


def run_probe(copy: Any) -> None:
    """An encoder does not run."""
    vocab, dim = copy.get_output_embeddings().weight.shape
    ids = (300 + 37 * torch.arange(_PROBE_TOKENS))[None] % vocab
    if copy.config.is_encoder_decoder:
        states = torch.randn(1, _PROBE_TOKENS, dim, generator=torch.Generator().manual_seed(0))
        copy(decoder_input_ids=ids, encoder_outputs=(states,), use_cache=False)
    else:
        copy(input_ids=ids, use_cache=False)


def int8_matmul(
    weight: Tensor, bias: Tensor | None, samples: Tensor | None, outliers: int
) -> Callable[[Tensor], Tensor]:
    """Weights have a scale for each output, and inputs one for each row, so no row depends on another."""
    sizes = torch.ones(weight.shape[1]) if samples is None else samples.abs().mean(0).nan_to_num(1.0)
    moved = (sizes.clamp(min=sizes.median() + 1e-9) / weight.abs().mean(0).clamp(min=1e-9)).sqrt()
    apart = sizes.topk(min(outliers, len(sizes) // 2)).indices
    exact, shrink = weight[:, apart].T.contiguous(), (1 / moved).index_fill(0, apart, 0)
    multiply = _packed(weight * moved.index_fill(0, apart, 0), _weight_range())

    def matmul(x: Tensor) -> Tensor:
        out = multiply(x * shrink, bias)
        if outliers:
            out.view(-1, out.shape[-1]).addmm_(x[..., apart].flatten(0, -2).float(), exact)
        return out

    return matmul


def _packed(weight: Tensor, maximum: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    scales = weight.abs().amax(1).clamp_(min=1e-12) / maximum
    packed = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round_().to(torch.int8), None)
    zeros, qlinear = torch.zeros_like(scales, dtype=torch.int64), torch.ops.onednn.qlinear_pointwise.default
    scales, middle = scales / 127, torch.tensor(128.5)  # the cast to bytes rounds down

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
        peak = x.abs().amax(-1, keepdim=True)  # a row with NaN gets it back from here
        inputs = torch.add(middle, x.div_(peak), alpha=127, out=x).to(torch.uint8)
        out = qlinear(inputs, 1.0, 128, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
        return out.mul_(peak) if bias is None else torch.addcmul(bias, out, peak, out=out)

    return multiply


@functools.cache
def _weight_range() -> int:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which weights of full range would overflow."""
    return 127 if abs(_packed(torch.ones(64, 64), 127)(torch.ones(4, 64), None) - 64).max() < 1 else 63
