"""Load a model and its tokenizer by name or from a folder."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

from ..errors import InputError, ModelError
from .families import check_config
from .products import lay_out

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


def load(name: Any, device: Any, dtype: Any, unlisted: bool, **options: Any) -> tuple[Any, Any]:
    def generator(config: Any) -> Any:
        check_config(config, unlisted)
        if config.model_type == "whisper":
            return AutoModelForSpeechSeq2Seq
        return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM

    model, tokenizer = _load(generator, name, device, dtype, options)
    lay_out(model)
    return model, tokenizer


def load_classifier(name: Any, device: Any, dtype: Any, **options: Any) -> tuple[Any, Any]:
    def classifier(config: Any) -> Any:
        # transformers would give any other model a head of random weights.
        if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
            raise ModelError(f"{str(name)!r} is not a sequence-classification model: it is {config.architectures}")
        return AutoModelForSequenceClassification

    return _load(classifier, name, device, dtype, options)


def _load(choose: Callable[[Any], Any], name: Any, device: Any, dtype: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """``choose`` sees the config, and gives the loader or refuses, before the weights are downloaded."""
    device = _device(device)
    if dtype is None:
        dtype = "auto" if device.type == "cuda" else torch.float32  # most CPUs emulate half precision, slowly
    elif DTYPES.get(dtype, dtype) not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    languages = {name: options.pop(name) for name in ("src_lang", "tgt_lang") if name in options}
    try:
        loader = choose(AutoConfig.from_pretrained(name, **hub))
        tokenizer = AutoTokenizer.from_pretrained(name, **hub, **languages)
        model = loader.from_pretrained(name, dtype=DTYPES.get(dtype, dtype), **options)
    except ModelError:
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each have errors of their own
        raise ModelError(f"cannot load the model {str(name)!r}: {' '.join(str(error).split())}") from error
    if "device_map" not in options:
        model.to(device)
    return model, tokenizer


def _device(name: Any) -> torch.device:
    try:
        device = torch.device(name if name is not None else "cuda" if torch.cuda.is_available() else "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device
