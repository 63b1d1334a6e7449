"""Decoder-only models."""

from torch import Tensor

from ..attention import ForwardContext
from .base import Family


class Causal(Family):
    @property
    def kv_shape(self) -> tuple[int, int, int]:
        config, heads = self.config, self.config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, dim

    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        module, common = self.module if head else self.body, {"use_cache": False, "return_dict": True}
        return module(inputs_embeds=vectors[:, None], position_ids=forked.positions, forked=forked, **common)[0][:, 0]
