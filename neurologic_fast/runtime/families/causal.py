"""Decoder-only models."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..attention import ForwardContext
from ..recurrent_layers import fork_recurrent_layers
from .base import Family, Tuning

_RECURRENT = ("linear_attention", "conv")  # among a config's layer_types


class Causal(Family):
    def __init__(self, model: Any, tuning: Tuning) -> None:
        super().__init__(model, tuning)
        config, owners = self.config, dict[str, Any]()
        self.state_width = fork_recurrent_layers(self.body)
        self.layer_embedding = getattr(self.body, "embed_tokens_per_layer", None)
        # Recurrent states are planned on the host, and so is the torch form of attention, which sinks take on a GPU.
        self._stays_on_device &= not self.state_width and not any(hasattr(one, "sinks") for one in self.body.modules())
        if self.module.config.model_type == "gemma4":  # it would compare each row with the embeddings of media tokens
            self.module.base_model.get_placeholder_mask = _no_media
        for layer in self.body.modules():
            if getattr(layer, "is_kv_shared_layer", False):
                vars(layer)["kv_owner"] = owners[layer.layer_type]
            elif getattr(layer, "store_full_length_kv", False):
                owners[layer.layer_type] = layer
            # Only the masks of these say that a layer has a window.
            if config.model_type in ("qwen2_moe", "phimoe", "smollm3") and hasattr(layer, "layer_idx"):
                kinds = None if config.model_type == "phimoe" else config.layer_types
                layer.own_window = config.sliding_window if not kinds or "sliding" in kinds[layer.layer_idx] else None
            if config.model_type == "phimoe" and hasattr(layer, "rope_init_fn"):
                # Its own forward makes its frequencies on the host, and reads the positions back to choose a scale.
                (frequencies, scale), rope = layer.rope_init_fn(config), config.rope_parameters
                if layer.rope_type != "default":
                    scale, self.checked_length = rope["short_mscale"], rope["original_max_position_embeddings"]
                layer.forward = functools.partial(_rotation, frequencies.to(self.device, torch.float32), scale)
            elif getattr(layer, "rope_type", None) in ("longrope", "dynamic"):
                # Up to its original length it keeps its first frequencies, and need not read the positions back.
                longrope = layer.rope_type == "longrope"
                self.checked_length = config.rope_parameters["original_max_position_embeddings"] if longrope else None
                vars(layer).update(inv_freq=layer.original_inv_freq)
                layer.rope_type = "static"

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Gemma 4's layers differ in shape, and there it is the largest."""
        config = self.config
        kinds = getattr(config, "layer_types", None) or ()
        others = sum(kind in _RECURRENT for kind in kinds) + (getattr(config, "num_kv_shared_layers", 0) or 0)
        largest = max((shape[1:] for shape in head_shapes(config)), key=math.prod)
        return max(1, config.num_hidden_layers - others), *largest

    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        module, common = self.module if head else self.body, {"use_cache": False, "return_dict": True}
        if self.layer_embedding is not None:
            common["per_layer_inputs"] = self.layer_embedding(forked.tokens).unflatten(2, (len(self.body.layers), -1))
        with self._within(forked):
            return module(inputs_embeds=vectors[:, None], position_ids=forked.positions, **common)[0][:, 0]


def _no_media(input_ids: None, inputs_embeds: Tensor) -> list[Tensor]:
    """Where the images, the videos and the audio are."""
    return [inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.bool)] * 3


def _rotation(frequencies: Tensor, scale: float, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    angles = position_ids[..., None] * frequencies
    angles = torch.cat([angles, angles], -1)
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)


def head_shapes(config: Any) -> list[tuple[int, int, int]]:
    """The heads, the KV heads and the size of one. Where the layers differ, for each of them."""
    shapes = []
    for own in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        heads = own.num_attention_heads
        dim = getattr(own, "head_dim", None) or own.hidden_size // heads
        shapes.append((heads, getattr(own, "num_key_value_heads", None) or heads, dim))
    return shapes
