"""A recording as Whisper takes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ..errors import InputError
from ..runtime.families import Features, Whisper

_RATE, _SAMPLES_A_FRAME = 16_000, 160
_PAUSE = 30  # frames. The quietest stretch of this length is seldom inside a word.


class Recording(Sequence[Features]):
    """The windows that Whisper hears at once. Each but the last ends in the quietest place of its last third.

    ``prompt`` is samples at 16 kHz, alone or in a dict as datasets and pipelines have them, or log-mel features.
    """

    def __init__(self, prompt: Any, config: Any) -> None:
        self._values, self._config, self._frames = _values(prompt, config), config, 2 * config.max_source_positions
        self._step = _SAMPLES_A_FRAME if self._values.dim() == 1 else 1
        self.window_seconds = self._frames * _SAMPLES_A_FRAME / _RATE
        self._cuts = [0]
        while self._values.shape[-1] - self._cuts[-1] > self._frames * self._step:
            self._cuts.append(self._quietest(self._cuts[-1]))
        self._cuts.append(self._values.shape[-1])

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, at: int) -> Features:  # type: ignore[override]
        config, values = self._config, self._values[..., self._cuts[at] : self._cuts[at + 1]]
        if values.dim() == 2:
            values = torch.nn.functional.pad(values, (0, self._frames - values.shape[1]), value=float(values.min()))
        else:
            extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
            sizes = {"sampling_rate": _RATE, "max_length": self._frames * _SAMPLES_A_FRAME}
            values = extractor(values.float().numpy(), **sizes, return_tensors="pt")["input_features"][0]
        return Features(values, config.max_source_positions)

    def _quietest(self, start: int) -> int:
        first, pause = start + self._frames * 2 // 3 * self._step, min(_PAUSE, self._frames // 6)
        part = self._values[..., first : start + self._frames * self._step].float()
        loudness = part.mean(0) if part.dim() == 2 else part.view(-1, self._step).var(1)
        return first + (int(loudness.unfold(0, pause, 1).sum(1).argmin()) + pause // 2) * self._step


def _values(prompt: Any, config: Any) -> torch.Tensor:
    """[samples] or [bins, frames]"""
    if isinstance(prompt, Mapping):
        if prompt.get("sampling_rate", _RATE) != _RATE:
            raise InputError(
                f"Whisper takes {_RATE:,} samples a second, not {prompt['sampling_rate']}. Resample it first"
            )
        prompt = next((prompt[name] for name in ("array", "raw", "input_features") if name in prompt), prompt)
    try:
        values = prompt.detach().cpu() if isinstance(prompt, torch.Tensor) else torch.from_numpy(np.array(prompt))
    except (TypeError, ValueError):
        raise InputError(f"Whisper's prompt is audio: an array of samples at 16 kHz, not {prompt!r:.60}") from None
    values = values.squeeze().contiguous()
    if not values.is_floating_point() or not values.numel() or not values.isfinite().all():
        raise InputError("the audio must hold finite floating-point samples, between -1 and 1")
    if values.dim() != 1 and values.shape[:-1] != (config.num_mel_bins,):
        wanted = f"one channel of samples, or features of {config.num_mel_bins} bins x frames"
        raise InputError(f"expected {wanted}, not {tuple(values.shape)}")
    return values


def task_tokens(model: Whisper, config: Any, features: Features, language: str | None) -> list[int]:
    """Those that ask for a transcript without timestamps. Without a ``language``, the model says which it hears."""
    tokens, languages = [config.decoder_start_token_id], getattr(config, "lang_to_id", None)
    language = language or getattr(config, "language", None)
    code = language and "<|{}|>".format(TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>")))
    if code and code not in (languages or ["<|en|>"]):
        raise InputError(f"this Whisper model does not know the language {language!r}")
    if languages:
        tokens.append(languages[code] if code else model.language_of(features, tokens[0], list(languages.values())))
        tokens.append(config.task_to_id[getattr(config, "task", None) or "transcribe"])
    return tokens + [config.no_timestamps_token_id] * hasattr(config, "no_timestamps_token_id")
