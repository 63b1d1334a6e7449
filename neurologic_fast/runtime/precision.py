"""Weights that stay in half precision, in a model that computes in float32."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

HALVES = (torch.bfloat16, torch.float16)


class Widening(functools.partial[Tensor]):
    """A layer's forward method, which widens its weights for the length of the call."""


def widen(model: nn.Module) -> None:
    """In place, but without writing to any tensor, so it suits a shared-weight copy too."""
    for name, layer in model.named_modules():
        keeps = _may_stay_narrow(name, layer) and any(p.dtype in HALVES for p in layer.parameters(recurse=False))
        fields = vars(layer)
        fields["_parameters"] = {
            key: nn.Parameter(p.float(), p.requires_grad) if _narrow(p) and not (keeps and p.dim() > 1) else p
            for key, p in fields["_parameters"].items()
        }
        fields["_buffers"] = {key: x.float() if _narrow(x) else x for key, x in fields["_buffers"].items()}
        if keeps:
            # Casting the model casts this buffer, and so changes the dtype that the layer computes in.
            fields["_non_persistent_buffers_set"] = set(fields["_non_persistent_buffers_set"])
            layer.register_buffer("computes_like", torch.zeros(0, dtype=torch.float32), persistent=False)
            layer.forward = Widening(_widened, layer)


def narrow(model: nn.Module, dtype: torch.dtype) -> None:
    """Store in ``dtype`` the float32 weights that lose nothing by it."""
    for name, layer in model.named_modules():
        for weight in layer.parameters(recurse=False) if _may_stay_narrow(name, layer) else ():
            if weight.dim() > 1 and torch.equal(small := weight.data.to(dtype), weight.data):
                weight.data = small


def compute_dtype(model: Any) -> torch.dtype:
    return getattr(model.get_input_embeddings(), "computes_like", model).dtype


def own_forward(layer: nn.Module) -> bool:
    """Whether someone else has replaced its forward method."""
    return not isinstance(vars(layer).get("forward"), Widening | None)


def is_experts(layer: nn.Module) -> bool:
    return hasattr(layer, "gate_up_proj") and hasattr(layer, "is_transposed")


def is_plain_experts(layer: Any) -> bool:
    """Each is a gated MLP. They have biases and are stored as [inputs, outputs], as in gpt-oss, or neither."""
    if not is_experts(layer) or getattr(layer, "has_post_expert_norm", False):
        return False
    return bool(layer.is_transposed) == bool(getattr(layer, "has_bias", False))


def expert_weights(layer: Any, number: int) -> list[tuple[Tensor, Tensor | None]]:
    """Of its gate and up projections together, and of its down projection: [outputs, inputs], and the bias."""
    stacks = layer.gate_up_proj, layer.down_proj
    if not layer.is_transposed:
        return [(stack[number].detach(), None) for stack in stacks]
    biases = layer.gate_up_proj_bias, layer.down_proj_bias
    pairs = zip(stacks, biases, strict=True)
    return [(stack[number].detach().T.contiguous(), bias[number].detach().float()) for stack, bias in pairs]


def is_lookup(layer: nn.Module) -> bool:
    """An embedding that does no more than scale its rows."""
    return type(layer) is nn.Embedding or (isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale"))


def _narrow(x: Tensor | None) -> bool:
    return x is not None and x.dtype in HALVES


def _may_stay_narrow(name: str, layer: nn.Module) -> bool:
    # T5 and LoRA round a layer's input to the dtype of these weights.
    rounds = name.endswith(".wo") or ".lora_" in name
    plain = type(layer) in (nn.Linear, Conv1D) or is_lookup(layer) or is_experts(layer)
    return plain and not (rounds or own_forward(layer))


def _widened(layer: Any, *args: Any, **options: Any) -> Tensor:
    dtype = layer.computes_like.dtype
    if isinstance(layer, nn.Embedding):
        vectors = nn.Embedding.forward(layer, *args, *options.values()).to(dtype)
        return vectors * getattr(layer, "embed_scale", 1)
    wide = object.__new__(type(layer))
    vars(wide).update(vars(layer))
    vars(wide).update({name: weight.to(dtype) for name, weight in layer.named_parameters(recurse=False)})
    return type(layer).forward(wide, *args, **options)
