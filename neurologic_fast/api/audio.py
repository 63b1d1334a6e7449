"""A recording as Whisper takes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ..errors import InputError, LimitError
from ..runtime.families import Features, Whisper

_RATE, _SAMPLES_A_POSITION = 16_000, 320


def features_of(prompt: Any, config: Any) -> Features:
    """From samples at 16 kHz, alone or in a dict as datasets and pipelines have them, or from log-mel features."""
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
    values, positions = values.squeeze(), config.max_source_positions
    if not values.is_floating_point() or not values.numel() or not values.isfinite().all():
        raise InputError("the audio must hold finite floating-point samples, between -1 and 1")
    if values.shape == (config.num_mel_bins, 2 * positions):
        return Features(values, positions)
    if values.dim() != 1:
        wanted = f"one channel of samples, or features of {config.num_mel_bins} x {2 * positions}"
        raise InputError(f"expected {wanted}, not {tuple(values.shape)}")
    if len(values) > (most := positions * _SAMPLES_A_POSITION):
        raise LimitError(f"the audio lasts {len(values) / _RATE:.1f} seconds; the limit is {most / _RATE:g}")
    extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
    features = extractor(values.float().numpy(), sampling_rate=_RATE, max_length=most, return_tensors="pt")
    return Features(features["input_features"][0], positions)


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
