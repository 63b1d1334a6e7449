"""A GGUF file's end ids and sampling settings, as a generation config."""

from typing import Any

import numpy as np
from transformers import GenerationConfig

from .file import GgufFile
from .keys import Keys

# A file names one end id. llama.cpp knows the others of a chat model by their texts.
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config_of(file: GgufFile, tokenizer: Any) -> Any:
    marks = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    stated = [file.get(f"tokenizer.ggml.{name}_token_id", int, None) for name in ("eot", "eom")]
    ends = [tokenizer.eos_token_id, *(index for index in stated if index in marks.values()), *map(marks.get, _ENDS)]
    config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=[index for index in dict.fromkeys(ends) if index is not None] or None,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=Keys(file).get("decoder_start_token_id", int, 0 if file.architecture == "t5" else None),
        suppress_tokens=file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.zeros(0)).tolist() or None,
    )
    for key, name in _SAMPLING.items():
        if (value := file.get(f"general.sampling.{key}", int | float, None)) is not None:
            setattr(config, name, round(value, 6))  # it was stored in float32
    return config
