"""BART and Marian, which look their positions up in a table."""

import threading
from typing import Any

from torch import Tensor

from ..attention import ForwardContext
from .base import EncoderDecoder, Tuning


class Bart(EncoderDecoder):
    cross_attention = "encoder_attn"

    def __init__(self, model: Any, tuning: Tuning) -> None:
        super().__init__(model, tuning)
        # They count positions from the length of a cache. This gives every row its own.
        self._rows = rows = threading.local()
        weight, offset = self.body.embed_positions.weight, getattr(self.body.embed_positions, "offset", 0)
        self.body.embed_positions.forward = lambda *_, **__: weight[rows.positions + offset]

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        heads = self.config.decoder_attention_heads
        return self.config.decoder_layers, heads, self.config.d_model // heads

    def run(self, vectors: Tensor, forked: ForwardContext, head: bool, source: Tensor | None = None) -> Tensor:
        self._rows.positions = forked.positions
        return super().run(vectors, forked, head, source)
