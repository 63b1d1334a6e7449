"""Whisper, whose source is audio."""

import hashlib
from typing import Any, Self

import torch
from torch import Tensor

from .bart import Bart


class Features(tuple[int, ...]):
    """Log-mel ``values`` [bins, frames] in the place of a source's ids: a digest, as long as the encoding."""

    values: Tensor

    def __new__(cls, values: Tensor, positions: int) -> Self:
        digest = hashlib.blake2b(values.detach().float().cpu().numpy().tobytes()).digest()
        self = super().__new__(cls, digest.ljust(positions, b"\0")[:positions])
        self.values = values
        return self


class Whisper(Bart):
    is_speech_model = True

    @property
    def context_length(self) -> int:
        return self.config.max_target_positions

    def idle_source(self, vectors: Tensor) -> Tensor:
        return vectors[:, None]  # its layers want one for each row

    def encode(self, source: Any) -> Tensor:
        return self.module.get_encoder()(source.values[None].to(self.device, self.dtype))[0][0]

    @torch.inference_mode()
    def language_of(self, features: Features, start: int, languages: list[int]) -> int:
        """The likeliest of their ids to follow the start id."""
        ids = torch.tensor([[start]], device=self.device)
        logits = self.stock(
            encoder_outputs=(self.encode(features)[None],), decoder_input_ids=ids, use_cache=False
        ).logits
        return languages[int(logits[0, -1, languages].argmax())]
