"""A GGUF file's keys as a transformers config. What a file leaves unsaid is as llama.cpp takes it (src/models)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, GenerationConfig

from .file import FLOAT_TYPES, GgufFile, StoredTensor

_MAX_SIZE = 1 << 31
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
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _Keys:
    """Those of the file's architecture."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file

    def __contains__(self, key: str) -> bool:
        return f"{self.file.architecture}.{key}" in self.file.metadata

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        return self.file.get(f"{self.file.architecture}.{key}", kind, *default)

    def size(self, key: str, *default: Any, maximum: int = _MAX_SIZE) -> Any:
        return self._positive(key, self.get(key, int, *default), maximum)

    def real(self, key: str, *default: Any) -> Any:
        return self._positive(key, self.get(key, float, *default), math.inf)

    def layers(self, key: str = "block_count", *default: int) -> int:
        return self.size(key, *default, maximum=len(self.file.tensors) + 1)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.file.tensors:
            raise ValueError(f"it lacks the tensor {name!r}")
        return self.file.tensors[name]

    def floats(self, name: str) -> list[float]:
        tensor = self.tensor(name)
        if tensor.kind not in FLOAT_TYPES or len(tensor.shape) > 1:
            raise ValueError(f"the tensor {name!r} is no list of numbers")
        row = torch.empty(1, tensor.row_bytes, dtype=torch.uint8)
        return tensor.read(0, row)[0].view(FLOAT_TYPES[tensor.kind]).tolist()

    def _positive(self, key: str, value: Any, maximum: float) -> Any:
        if key in self and not 0 < value < maximum:
            raise ValueError(f"its key '{self.file.architecture}.{key}' has an impossible value: {value}")
        return value


def config_of(file: GgufFile) -> Any:
    if file.architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"its architecture {file.architecture!r:.60} is not supported. These are: {known}")
    keys = _Keys(file)
    if not keys.get("attention.causal", bool, True):
        raise ValueError("its attention is not causal, so it writes no text")
    common = {
        "vocab_size": keys.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return AutoConfig.for_model(**common | _ARCHITECTURES[file.architecture](keys))


def generation_config_of(file: GgufFile, tokenizer: Any) -> Any:
    marks = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
    stated = [file.get(f"tokenizer.ggml.{name}_token_id", int, None) for name in ("eot", "eom")]
    ends = [tokenizer.eos_token_id, *(index for index in stated if index in marks.values()), *map(marks.get, _ENDS)]
    config = GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=[index for index in dict.fromkeys(ends) if index is not None] or None,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=_Keys(file).get("decoder_start_token_id", int, 0 if file.architecture == "t5" else None),
        suppress_tokens=file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.zeros(0)).tolist() or None,
    )
    for key, name in _SAMPLING.items():
        if (value := file.get(f"general.sampling.{key}", int | float, None)) is not None:
            setattr(config, name, round(value, 6))  # it was stored in float32
    return config


def _decoder(keys: _Keys, model_type: str) -> dict[str, Any]:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    dim = keys.size("attention.key_length", width // heads)
    if heads % (kv_heads := keys.size("attention.head_count_kv", heads)):
        raise ValueError(f"its {heads} heads cannot share {kv_heads} heads of keys")
    rope = _rope(keys)
    if (rotated := keys.size("rope.dimension_count", dim, maximum=dim + 1)) != dim:
        if model_type != "phi3":
            raise ValueError(f"it rotates {rotated} of a head's {dim} numbers, which a {model_type!r} model cannot")
        rope["partial_rotary_factor"] = rotated / dim
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _rope(keys: _Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base", 10_000.0)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, 0.0) or keys.get("rope.scale_linear", float, 0.0) or 1.0
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    if "rope_factors_long.weight" in keys.file.tensors:
        return rope | {
            "rope_type": "longrope",
            "factor": keys.size("context_length") / original,
            "original_max_position_embeddings": original,
            "attention_factor": keys.real("rope.scaling.attn_factor", 1.0),
            **{f"{name}_factor": keys.floats(f"rope_factors_{name}.weight") for name in ("long", "short")},
        }
    if kind == "none" or (kind == "linear" and factor == 1):
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise ValueError(f"its rotary scaling {kind!r:.40} is not supported")
    names = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
    given = {name: keys.real(f"rope.scaling.yarn_{key}", None) for key, name in names.items()}
    rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    rope |= {"truncate": keys.get("rope.scaling.yarn_truncate", bool, True)}
    return rope | {name: value for name, value in given.items() if value}


def _window(keys: _Keys, default: int | None = None) -> int | None:
    """A file may say 0 for none."""
    return keys.size("attention.sliding_window") if keys.get("attention.sliding_window", int, 0) else default


def _llama(keys: _Keys) -> dict[str, Any]:
    """Mistral's models are stored as this too."""
    if keys.get("expert_count", int, 0):
        experts = {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": _experts_used(keys)}
        return _decoder(keys, "mixtral") | experts | {"sliding_window": _window(keys)}
    return _decoder(keys, "mistral") | {"sliding_window": _window(keys)} if _window(keys) else _decoder(keys, "llama")


def _experts_used(keys: _Keys) -> int:
    return keys.size("expert_used_count", maximum=keys.size("expert_count") + 1)


def _qwen3_moe(keys: _Keys) -> dict[str, Any]:
    return _decoder(keys, "qwen3_moe") | {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": _experts_used(keys),
        "moe_intermediate_size": keys.tensor("blk.0.ffn_down_exps.weight").shape[-1],
        "norm_topk_prob": True,
    }


def _smollm3(keys: _Keys) -> dict[str, Any]:
    pattern = keys.get("attention.rope_pattern", np.ndarray, None)
    return _decoder(keys, "smollm3") | ({} if pattern is None else {"no_rope_layers": pattern.astype(int).tolist()})


def _windowed_gemma(
    keys: _Keys, model_type: str, window: int | None, period: int, layers_of_27b: int
) -> dict[str, Any]:
    config = _decoder(keys, model_type)
    layers, width, heads = (config[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    pattern = keys.get("attention.sliding_window_pattern", int | np.ndarray, period)
    slides = [not pattern or (at + 1) % pattern for at in range(layers)] if isinstance(pattern, int) else pattern
    return config | {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and one else "full_attention" for one in slides],
        "query_pre_attn_scalar": width // heads if layers == layers_of_27b else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0 * (model_type == "gemma2")) or None,
    }


def _gemma2(keys: _Keys) -> dict[str, Any]:
    cap = {"attn_logit_softcapping": keys.real("attn_logit_softcapping", 50.0)}
    return _windowed_gemma(keys, "gemma2", _window(keys, 4096), 2, 46) | cap


def _gemma3(keys: _Keys) -> dict[str, Any]:
    config = _windowed_gemma(keys, "gemma3_text", _window(keys), 6, 62)
    local = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10_000.0)}
    rope = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return config | {"rope_parameters": rope, "sliding_window": config["sliding_window"] or keys.size("context_length")}


def _phi3(keys: _Keys) -> dict[str, Any]:
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    return _decoder(keys, "phi3") | {"sliding_window": _window(keys), "original_max_position_embeddings": original}


def _gpt2(keys: _Keys) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.layers(),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.real("attention.layer_norm_epsilon"),
    }


def _t5(keys: _Keys) -> dict[str, Any]:
    gated = "enc.blk.0.ffn_gate.weight" in keys.file.tensors  # T5 1.1, which does not scale its outputs
    return {
        "model_type": "t5",
        "d_model": keys.size("embedding_length"),
        "d_ff": keys.size("feed_forward_length"),
        "d_kv": keys.size("attention.key_length"),
        "num_layers": keys.layers(),
        "num_decoder_layers": keys.layers("decoder_block_count", keys.layers()),
        "num_heads": keys.size("attention.head_count"),
        "relative_attention_num_buckets": keys.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.real("attention.layer_norm_rms_epsilon"),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "tie_word_embeddings": not gated,
        "decoder_start_token_id": keys.get("decoder_start_token_id", int, 0),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys], dict[str, Any]]] = {
    "gemma": lambda keys: _decoder(keys, "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
    "t5": _t5,
}
