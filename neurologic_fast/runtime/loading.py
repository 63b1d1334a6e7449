"""Load a model and its tokenizer by name, from a folder or from a GGUF file."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    Mxfp4Config,
)
from transformers.utils import cached_file

from neurologic_kernels import BackendError

from ..errors import InputError, ModelError
from .devices import choose_backend
from .families import FAMILIES, Tuning, check_config
from .families.causal import Causal
from .gguf import GgufFile, load_gguf
from .matmuls import lay_out
from .precision import HALVES, narrow, widen
from .quantize import quantize_in_place
from .towers import TEXT_WEIGHTS, text_config_of, without_load_report
from .trial import check_logits

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder", "trust_remote_code")
_GPU_METHODS = ("AWQ", "GPTQ", "bitsandbytes")
_PACKED = re.compile(r"\.(qweight|weight_packed|absmax|SCB|scales|weight_scale\w*)$")


def load(
    name: Any, gguf_file: str | None, device: Any, dtype: Any, backend: str, tuning: Tuning, **options: Any
) -> tuple[Any, Any, Tuning]:
    """The model, its tokenizer, and what is left to do of ``tuning``."""
    device, dtype = _device(device), _dtype(dtype)
    try:
        backend = choose_backend(backend, device, torch.float32) if device.type == "cpu" else backend
    except BackendError as error:
        raise InputError(str(error)) from error
    native = device.type == "cpu" and backend == "native"
    if tuning.quantize == "int4" and not native:
        raise ModelError("quantize='int4' needs the native back end, on a CPU")
    if gguf_file is not None or str(name).lower().endswith(".gguf") or os.path.isfile(str(name)):
        model, tokenizer = _from_gguf(name, gguf_file, device, dtype, backend, tuning, options)
    elif not Path(str(name), "config.json").exists() and (files := sorted(Path(str(name)).glob("*.gguf"))):
        raise _cannot_load(name, f"it has GGUF files, so name one, or pass gguf_file={files[0].name!r}")
    else:
        model, tokenizer = _from_checkpoint(name, device, dtype, native, tuning.unlisted, options)
    if tuning.quantize and native:
        family = FAMILIES.get(model.config.model_type)
        if not family:  # while rounding cannot hide a fault
            check_logits(Causal(model, Tuning(native=True)))
        quantize_in_place(model, tuning.quantize, family.cross_attention if family else None)
        tuning = tuning._replace(quantize=None)
    lay_out(model, native)
    return model, tokenizer, tuning


def _from_checkpoint(
    name: Any, device: torch.device, dtype: Any, native: bool, unlisted: bool, options: dict[str, Any]
) -> tuple[Any, Any]:
    as_stored, stated = native and dtype is None, []

    def generator(config: Any) -> tuple[Any, dict[str, Any]]:
        text = text_config_of(config)
        config = text or config
        check_config(config, unlisted)
        stated.append(config.dtype)
        if config.is_encoder_decoder:
            return AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else AutoModelForSeq2SeqLM, {}
        own: dict[str, Any] = {"config": text, "key_mapping": TEXT_WEIGHTS} if text else {}
        if as_stored and options.keys() <= set(_HUB_OPTIONS):
            config.dtype = None  # so that the weights say which it is, since a config can be wrong
            own |= {"config": config, "dtype": "auto"}
        if text:  # transformers changes only a config that it has read itself
            text.update({key: options.pop(key) for key in text.to_dict().keys() & options.keys()})
        return AutoModelForCausalLM, own

    model, tokenizer = _load(generator, name, device, dtype, options)
    if as_stored:
        _compute_in_float32(model, *stated)
    return model, tokenizer


def _from_gguf(
    name: Any,
    filename: str | None,
    device: torch.device,
    dtype: Any,
    backend: str,
    tuning: Tuning,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    if other := [option for option in options if option not in _HUB_OPTIONS]:
        raise InputError(f"{other[0]} does not apply to a GGUF file")

    def find(part: str) -> str:
        if filename is not None:
            return cached_file(str(name), part, **{key: options[key] for key in options if key != "trust_remote_code"})
        if not os.path.isfile(part):
            raise FileNotFoundError(f"there is no file {part!r}. For one on the hub, give its repository and gguf_file")
        return part

    try:
        file = GgufFile(os.path.expanduser(name) if filename is None else os.fspath(filename), find)
        if tuning.quantize and file.quantized and not dtype:
            raise ValueError(f"it is quantized already, so leave out quantize={tuning.quantize!r}")
        if device.type != "cpu":
            dtype = dtype or _half_for(device)
        elif backend != "native" and not file.quantized:
            dtype = dtype or torch.float32
        model, tokenizer = load_gguf(file, device, dtype, backend)
    except Exception as error:  # the hub and tokenizers have errors of their own
        raise _cannot_load(name if filename is None else f"{name}/{filename}", error) from error
    if not dtype:
        widen(model)
    return model, tokenizer


def _half_for(device: torch.device) -> torch.dtype:
    """Gemma's activations overflow float16, so it is only for cards without bfloat16."""
    old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if old else torch.bfloat16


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
    dtype = _dtype(dtype) or ("auto" if device.type == "cuda" else torch.float32)  # most CPUs only emulate 16 bits
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    languages = {name: options.pop(name) for name in ("src_lang", "tgt_lang") if name in options}
    method = None
    try:
        config = AutoConfig.from_pretrained(name, **hub)
        method = _quantization_method(config)
        if method in _GPU_METHODS and device.type == "cpu":
            raise ValueError("that method runs only on a GPU")
        loader, own = choose(config)
        if method == "mxfp4":  # gpt-oss. transformers would download kernels, and put experts of its own in the model.
            options.setdefault("quantization_config", Mxfp4Config(dequantize=True))
        tokenizer = AutoTokenizer.from_pretrained(name, **hub, **languages)
        settings, has_towers = {"dtype": dtype, "output_loading_info": True} | options | own, "key_mapping" in own
        with without_load_report() if has_towers else contextlib.nullcontext():
            model, report = loader.from_pretrained(name, **settings)
        # transformers would leave random weights where it does not know the method, or is not told of one.
        if report["missing_keys"] and (packed := sorted(filter(_PACKED.search, report["unexpected_keys"]))):
            method = method or "AWQ, GPTQ or bitsandbytes"
            raise ValueError(f"transformers did not read its tensor {packed[0]!r}")
        if report["missing_keys"] and has_towers:
            raise ValueError(f"its text model lacks the tensor {min(report['missing_keys'])!r}")
    except ModelError:
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each have errors of their own
        if method:
            advice = "Use a GGUF file, or the original checkpoint with quantize='int4'"
            raise _cannot_load(name, f"it is quantized with {method}, and {error}. {advice}") from error
        raise _cannot_load(name, error) from error
    if "device_map" not in options:
        model.to(device)
    return model, tokenizer


def _quantization_method(config: Any) -> str | None:
    if not (stated := getattr(config, "quantization_config", None)):
        return None
    method = str(stated.get("quant_method", "bitsandbytes")).lower()  # its early configs name none
    return method.upper() if method in ("awq", "gptq") else method


def _cannot_load(name: Any, why: object) -> ModelError:
    return ModelError(f"cannot load the model {str(name)!r}: {' '.join(str(why).split())}")


def _dtype(name: Any) -> torch.dtype | None:
    if name is not None and DTYPES.get(name, name) not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES.get(name, name)


def _device(name: Any) -> torch.device:
    try:
        device = torch.device(name if name is not None else "cuda" if torch.cuda.is_available() else "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device
