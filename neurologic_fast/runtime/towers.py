"""A checkpoint that also has a vision or an audio tower, as its text model. The towers' weights are never read."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

# In these, text goes through the text model as it would alone. Others, such as PaliGemma, give it a mask of their own.
_WITH_TOWERS = ("gemma3", "gemma4", "lfm2_vl", "mistral3", "qwen3_5", "qwen3_5_moe")
_FROM_WHOLE = ("quantization_config", "dtype", "eos_token_id")
TEXT_WEIGHTS = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}  # the second is an older layout


def text_config_of(config: Any) -> Any | None:
    if config.model_type not in _WITH_TOWERS:
        return None
    text = config.get_text_config()
    text.tie_word_embeddings |= getattr(config, "tie_word_embeddings", False)
    for name in _FROM_WHOLE:
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    return text


@contextlib.contextmanager
def without_load_report() -> Iterator[None]:
    """transformers would list each of the towers' weights as unexpected."""

    def keeps(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)
