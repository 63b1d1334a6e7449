"""Decoder-only models."""

import math
from typing import Any

from torch import Tensor

from ..attention import ForwardContext
from .base import Family, Tuning


class Causal(Family):
    def __init__(self, model: Any, tuning: Tuning) -> None:
        super().__init__(model, tuning)
        config = self.config
        for layer in self.body.modules():
            if config.model_type in ("qwen2_moe", "phimoe") and hasattr(layer, "layer_idx"):  # only their masks say it
                kinds = getattr(config, "layer_types", None)
                layer.own_window = config.sliding_window if not kinds or "sliding" in kinds[layer.layer_idx] else None
            if getattr(layer, "rope_type", None) in ("longrope", "dynamic"):
                # Up to its original length it keeps its first frequencies, and need not read the positions back.
                longrope = layer.rope_type == "longrope"
                self.checked_length = config.rope_parameters["original_max_position_embeddings"] if longrope else None
                vars(layer).update(inv_freq=layer.original_inv_freq)
                layer.rope_type = "static"

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Gemma 4's layers differ in shape, and there it is the largest."""
        differ = getattr(self.config, "is_heterogeneous", False)
        configs = [*self.config.per_layer_config] if differ else [self.config]
        return self.config.num_hidden_layers, *max(map(_heads, configs), key=math.prod)

    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        self.current.forked = forked
        module, common = self.module if head else self.body, {"use_cache": False, "return_dict": True}
        return module(inputs_embeds=vectors[:, None], position_ids=forked.positions, **common)[0][:, 0]


def _heads(config: Any) -> tuple[int, int]:
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "num_key_value_heads", None) or heads, dim
