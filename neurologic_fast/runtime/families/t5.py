"""T5, whose positions are a bias on attention."""

from torch import Tensor

from .base import EncoderDecoder


class T5(EncoderDecoder):
    cross_attention = "EncDecAttention"

    @property
    def context_length(self) -> None:
        """Relative positions have no end."""

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return self.config.num_decoder_layers, self.config.num_heads, self.config.d_kv

    def relative_bias(self, distances: int) -> Tensor:
        attention = self.body.block[0].layer[0].SelfAttention
        last_row = attention.compute_bias(1, distances, self.device, past_seen_tokens=distances - 1)[0, :, 0]
        return last_row.flip(1).float().contiguous()
