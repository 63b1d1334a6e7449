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

from neurologic_kernels import BackendError

from ..errors import InputError, ModelError
from .devices import choose_backend
from .families import check_config
from .matmuls import lay_out
from .precision import HALVES, narrow, widen

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")


def load(name: Any, device: Any, dtype: Any, backend: str, unlisted: bool, **options: Any) -> tuple[Any, Any]:
    device = _device(device)
    try:
        native = device.type == "cpu" and choose_backend(backend, device, torch.float32) == "native"
    except BackendError as error:
        raise InputError(str(error)) from error
    as_stored, stated = native and dtype is None, []

    def generator(config: Any) -> tuple[Any, dict[str, Any]]:
        check_config(config, unlisted)
        stated.append(config.dtype)
        if config.is_encoder_decoder:
            return AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else AutoModelForSeq2SeqLM, {}
        if not as_stored or not options.keys() <= set(_HUB_OPTIONS):
            return AutoModelForCausalLM, {}
        config.dtype = None  # so that the weights say which it is, since a config can be wrong
        return AutoModelForCausalLM, {"config": config, "dtype": "auto"}

    model, tokenizer = _load(generator, name, device, dtype, options)
    if as_stored:
        _compute_in_float32(model, *stated)
    lay_out(model, native)
    return model, tokenizer


def _compute_in_float32(model: Any, stated: torch.dtype | None) -> None:
    """With weights in the checkpoint's dtype.

    An encoder-decoder model works out tables in the dtype that it is loaded in, so it comes here in float32.
    """
    if model.dtype == torch.float64:
        model.float()
    if model.dtype == torch.float32 and stated in HALVES:
        narrow(model, stated)
    widen(model)
    for layer in model.modules():
        if hasattr(layer, "scalar_embed_scale"):  # Gemma has rounded it
            layer.embed_scale.fill_(layer.scalar_embed_scale)


def load_classifier(name: Any, device: Any, dtype: Any, **options: Any) -> tuple[Any, Any]:
    def classifier(config: Any) -> tuple[Any, dict[str, Any]]:
        # transformers would give any other model a head of random weights.
        if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
            raise ModelError(f"{str(name)!r} is not a sequence-classification model: it is {config.architectures}")
        return AutoModelForSequenceClassification, {}

    return _load(classifier, name, device, dtype, options)


def _load(choose: Callable[[Any], Any], name: Any, device: Any, dtype: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """``choose`` sees the config, and gives a loader and its arguments, or refuses before any weights download."""
    device = _device(device)
    if dtype is None:
        dtype = "auto" if device.type == "cuda" else torch.float32  # most CPUs emulate half precision, slowly
    elif DTYPES.get(dtype, dtype) not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    languages = {name: options.pop(name) for name in ("src_lang", "tgt_lang") if name in options}
    try:
        loader, own = choose(AutoConfig.from_pretrained(name, **hub))
        tokenizer = AutoTokenizer.from_pretrained(name, **hub, **languages)
        model = loader.from_pretrained(name, **{"dtype": DTYPES.get(dtype, dtype)} | options | own)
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
