"""A GGUF file's keys as a transformers config. What a file leaves unsaid is as llama.cpp takes it (src/models)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from transformers import AutoConfig

from .file import GgufFile
from .keys import Keys

_PARTLY_ROTATED = ("phi3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def config_of(file: GgufFile) -> Any:
    if file.architecture not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ValueError(f"its architecture {file.architecture!r:.60} is not supported. These are: {known}")
    keys = Keys(file)
    if not keys.get("attention.causal", bool, True):
        raise ValueError("its attention is not causal, so it writes no text")
    common = {
        "vocab_size": keys.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    return AutoConfig.for_model(**common | _ARCHITECTURES[file.architecture](keys))


def _decoder(keys: Keys, model_type: str) -> dict[str, Any]:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    dim = keys.size("attention.key_length", width // heads)
    if heads % (kv_heads := keys.first_size("attention.head_count_kv", heads)):
        raise ValueError(f"its {heads} heads cannot share {kv_heads} heads of keys")
    rope = _rope(keys)
    rotated = keys.size("rope.dimension_count", dim, maximum=dim + 1)
    if model_type in _PARTLY_ROTATED:
        rope["partial_rotary_factor"] = rotated / dim
    elif rotated != dim:
        raise ValueError(f"it rotates {rotated} of a head's {dim} numbers, which a {model_type!r} model cannot")
    all_experts = "expert_count" in keys and "feed_forward_length" not in keys
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": width if all_experts else keys.first_size("feed_forward_length"),
        "num_hidden_layers": keys.layers(),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _rope(keys: Keys) -> dict[str, Any]:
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


def _window(keys: Keys, default: int | None = None) -> int | None:
    """A file may say 0 for none."""
    return keys.size("attention.sliding_window") if keys.get("attention.sliding_window", int, 0) else default


def _llama(keys: Keys) -> dict[str, Any]:
    """Mistral's models are stored as this too."""
    if keys.get("expert_count", int, 0):
        experts = {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": _experts_used(keys)}
        return _decoder(keys, "mixtral") | experts | {"sliding_window": _window(keys)}
    return _decoder(keys, "mistral") | {"sliding_window": _window(keys)} if _window(keys) else _decoder(keys, "llama")


def _experts_used(keys: Keys) -> int:
    return keys.size("expert_used_count", maximum=keys.size("expert_count") + 1)


def _experts(keys: Keys) -> dict[str, Any]:
    return {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": _experts_used(keys),
        "moe_intermediate_size": keys.tensor("blk.0.ffn_down_exps.weight").shape[-1],
        "norm_topk_prob": True,
    }


def _delta_net(keys: Keys, model_type: str) -> dict[str, Any]:
    """The last layers may be for guessing tokens, and no part of the model."""
    layers = keys.layers() - keys.get("nextn_predict_layers", int, 0)
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if not 0 < layers <= keys.layers() or value_heads % key_heads:
        raise ValueError(f"its {layers} layers, or {value_heads} value heads to {key_heads} key heads, are impossible")
    interval = keys.size("full_attention_interval", 4)
    recurrent = keys.for_each("attention.recurrent_layers", layers, np.arange(1, layers + 1) % interval)
    config = _decoder(keys, model_type) | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }
    if model_type == "qwen3_5_text":
        return config
    return config | _experts(keys) | {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}


def _lfm2(keys: Keys) -> dict[str, Any]:
    if _window(keys):
        raise ValueError("it has a sliding window, which an 'lfm2' model cannot")
    config = _decoder(keys, "lfm2")
    kv_heads = keys.for_each("attention.head_count_kv", keys.layers())
    return config | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _smollm3(keys: Keys) -> dict[str, Any]:
    pattern = keys.get("attention.rope_pattern", np.ndarray, None)
    return _decoder(keys, "smollm3") | ({} if pattern is None else {"no_rope_layers": pattern.astype(int).tolist()})


def _windowed_gemma(keys: Keys, model_type: str, window: int | None, period: int, layers_of_27b: int) -> dict[str, Any]:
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


def _gemma2(keys: Keys) -> dict[str, Any]:
    cap = {"attn_logit_softcapping": keys.real("attn_logit_softcapping", 50.0)}
    return _windowed_gemma(keys, "gemma2", _window(keys, 4096), 2, 46) | cap


def _gemma3(keys: Keys) -> dict[str, Any]:
    config = _windowed_gemma(keys, "gemma3_text", _window(keys), 6, 62)
    local = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10_000.0)}
    rope = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return config | {"rope_parameters": rope, "sliding_window": config["sliding_window"] or keys.size("context_length")}


def _gemma4(keys: Keys) -> dict[str, Any]:
    """Its two kinds of layer differ in their heads, and the full ones rotate only their first numbers."""
    config, layers = _decoder(keys, "gemma4_text"), keys.layers()
    slides = keys.for_each("attention.sliding_window_pattern", layers)
    factors = keys.floats("rope_freqs.weight")
    rotated = factors.count(1)
    if slides[-1] or min(factors[rotated:], default=math.inf) < 1e20:
        raise ValueError("its last layer has a window, or its rotary factors are not those of a 'gemma4' model")
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10_000.0)},
        "full_attention": config["rope_parameters"]
        | {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)},
    }
    full = f"blk.{slides.index(0)}"
    config |= {
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": rope,
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": keys.for_each("attention.head_count_kv", layers)[-1],
        "attention_k_eq_v": f"{full}.attn_v.weight" not in keys.file.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": keys.for_each("feed_forward_length", layers)[-1] > config["intermediate_size"],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": keys.tensor("token_embd.weight").shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }
    if not keys.get("expert_count", int, 0):
        return config
    experts = _experts(keys)
    return config | experts | {"enable_moe_block": True, "top_k_experts": experts["num_experts_per_tok"]}


def _phi3(keys: Keys) -> dict[str, Any]:
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    return _decoder(keys, "phi3") | {"sliding_window": _window(keys), "original_max_position_embeddings": original}


def _gpt2(keys: Keys) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.layers(),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.real("attention.layer_norm_epsilon"),
    }


def _t5(keys: Keys) -> dict[str, Any]:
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


_ARCHITECTURES: dict[str, Callable[[Keys], dict[str, Any]]] = {
    "gemma": lambda keys: _decoder(keys, "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen35": lambda keys: _delta_net(keys, "qwen3_5_text"),
    "qwen35moe": lambda keys: _delta_net(keys, "qwen3_5_moe_text"),
    "qwen3moe": lambda keys: _decoder(keys, "qwen3_moe") | _experts(keys),
    "qwen3next": lambda keys: _delta_net(keys, "qwen3_next"),
    "smollm3": _smollm3,
    "t5": _t5,
}
