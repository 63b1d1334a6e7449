"""BART and its relatives, which look their positions up in a table."""

from typing import Any

from .base import EncoderDecoder, Tuning


class Bart(EncoderDecoder):
    cross_attention = "encoder_attn"

    def __init__(self, model: Any, tuning: Tuning) -> None:
        super().__init__(model, tuning)
        # They count positions from the length of a cache. This gives every row its own.
        table, current, dtype = self.body.embed_positions, self.current, self.dtype
        weight, offset = getattr(table, "weight", None), getattr(table, "offset", 0)
        if weight is None:  # M2M100 and NLLB
            weight, offset = table.weights, table.padding_idx + 1
        self.positions = weight, offset
        table.forward = lambda *_, **__: weight[current.forked.positions + offset].to(dtype)

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        heads = self.config.decoder_attention_heads
        return self.config.decoder_layers, heads, self.config.d_model // heads
