"""Models from GGUF files, which llama.cpp's converter and quantizer write."""

from typing import Any

import torch

from ...constraints.symbols import Normalization
from ...constraints.vocabulary import Vocabulary
from .config import config_of
from .file import GgufFile
from .generation import generation_config_of
from .tokenizer import checked_kind, tokenizer_of
from .weights import building_model

__all__ = ["GgufFile", "load_gguf"]


def load_gguf(file: GgufFile, device: torch.device, dtype: torch.dtype | None, backend: str) -> tuple[Any, Any]:
    """Without a ``dtype``, which is on a CPU only, the weights stay as they are stored."""
    config = config_of(file)
    checked_kind(file)
    with building_model(file, config, device, dtype, backend) as model:
        tokenizer = tokenizer_of(file)
        # A first request would wait for these, and here they overlap with other work.
        Vocabulary.of(tokenizer).text(Normalization(ignore_case=True), device)
        Vocabulary.of(tokenizer).kinds(device)
    model.generation_config = generation_config_of(file, tokenizer)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(model.config, name, getattr(model.generation_config, name))
    model.name_or_path = model.config.name_or_path = tokenizer.name_or_path = file.path
    return model.eval(), tokenizer
