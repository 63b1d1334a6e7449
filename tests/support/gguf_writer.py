"""Writes a transformers model as llama.cpp's converter would, with the gguf package's names and writer."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.rounding import encode

_DELTA_NETS = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"gemma4_text": "gemma4", **_DELTA_NETS}
_UNQUANTIZED = ("position_embd", "attn_rel_b", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "conv")
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "decoder_block_count": "num_decoder_layers",
    "feed_forward_length": "intermediate_size d_ff n_inner",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "shortconv.l_cache": "conv_L_cache",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
}


def write_gguf(
    model: Any,
    tokenizer: Any,
    path: Path,
    kind: Callable[[str], str] = lambda name: "F32",
    keys: dict[str, Any] | None = None,
    tensors: dict[str, Tensor | None] | None = None,
    **splitting: int,
) -> Path:
    """``kind`` gives a matrix's type by its name. ``keys`` and ``tensors`` add to the file, and None removes one."""
    architecture = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **splitting)  # type: ignore[arg-type]
    own = {f"{architecture}.{key}": value for key, value in (*_config_keys(model.config), *_layer_keys(model))}
    for key, value in (own | _tokenizer_keys(tokenizer, model.config.vocab_size) | (keys or {})).items():
        if value is not None:
            writer.kv_data[0].pop(key, None)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (dict(_tensors(model, architecture)) | (tensors or {})).items():
        if values is not None:
            plain = values.dim() == 1 or name.split(".")[-2] in _UNQUANTIZED
            stored = gguf.GGMLQuantizationType["F32" if plain else kind(name)]
            writer.add_tensor(name, _rounded(values.contiguous(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _rounded(values: Tensor, kind: Any) -> np.ndarray:
    if kind.name.endswith("_K"):  # the gguf package cannot make these
        return encode(values.flatten(0, -2), kind.name).view(*values.shape[:-1], -1).numpy()
    return gguf.quantize(values.numpy(), kind)


def _config_keys(config: Any) -> Iterator[tuple[str, Any]]:
    first = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    for key, names in _KEYS.items():
        yield key, next(filter(None, (getattr(first, name, None) for name in names.split())), None)
    rope = getattr(config, "rope_parameters", None) or {}
    for name, value in rope.get("full_attention", rope).items():
        if name in _ROPE_KEYS and value not in ("default", "proportional"):
            yield f"rope.{_ROPE_KEYS[name]}", float(value) if name == "rope_theta" else value


def _layer_keys(model: Any) -> Iterator[tuple[str, Any]]:
    """Of a model whose layers differ."""
    config, kinds = model.config, getattr(model.config, "layer_types", ())
    if config.model_type in _DELTA_NETS:
        yield "ssm.inner_size", config.linear_num_value_heads * config.linear_value_head_dim
        yield "rope.dimension_count", config.head_dim // 4
        yield "attention.recurrent_layers", [kind == "linear_attention" for kind in kinds]
    elif config.model_type == "lfm2":
        yield "attention.head_count_kv", [0 if kind == "conv" else config.num_key_value_heads for kind in kinds]
        yield "feed_forward_length", model.model.layers[0].feed_forward.w1.out_features
    elif config.model_type == "gemma4_text":
        yield "attention.sliding_window_pattern", [kind == "sliding_attention" for kind in kinds]
        yield "attention.head_count_kv", [own.num_key_value_heads for own in config.per_layer_config]
        yield "feed_forward_length", [layer.mlp.up_proj.out_features for layer in model.model.layers]
        yield "attention.key_length_swa", config.per_layer_config[0].head_dim
        yield "attention.key_length", config.per_layer_config[len(kinds) - 1].head_dim


def _tokenizer_keys(tokenizer: Any, size: int) -> dict[str, Any]:
    recipe, added = json.loads(tokenizer.backend_tokenizer.to_str())["model"], tokenizer.added_tokens_decoder
    tokens = [
        *tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        *map("[PAD{}]".format, range(len(tokenizer), size)),
    ]
    types = [1 if index < len(tokenizer) else 5 for index in range(size)]
    for index, token in added.items():
        types[index] = 3 if token.special else 4
    keys = {"tokens": tokens, "token_type": types, "add_bos_token": False}
    keys |= {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    if recipe["byte_fallback"]:
        keys |= {
            "model": "llama",
            "scores": [-float(at) for at in range(size)],
            "unknown_token_id": tokenizer.unk_token_id,
        }
    else:
        keys |= {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(pair) for pair in recipe["merges"]]}
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, Tensor]]:
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    if architecture == "gemma4":
        rotates = model.model.rotary_emb.full_attention_inv_freq > 0
        yield "rope_freqs.weight", torch.where(rotates, 1.0, 1e30)
        for at, layer in enumerate(model.model.layers):
            yield f"blk.{at}.layer_output_scale.weight", layer.layer_scalar
    for name, weight in model.named_parameters():
        values, module = weight.detach().float().cpu(), model.get_submodule(name.rpartition(".")[0])
        if ".experts." in name:
            parts = {"down": values} if "down" in name else dict(zip(("gate", "up"), values.chunk(2, 1), strict=True))
            parts = {"gate_up": values} if architecture == "gemma4" and "gate" in parts else parts
            yield from ((f"blk.{name.split('.')[2]}.ffn_{key}_exps.weight", part) for key, part in parts.items())
            continue
        if name.endswith("scale"):
            stored = "ffn_down_exps" if "per_expert" in name else "ffn_gate_inp"
            yield f"blk.{name.split('.')[2]}.{stored}.scale", values
            continue
        values = values.squeeze(1) if values.dim() == 3 else values
        if "linear_attn" in name:
            for stored, part in _of_delta_net(name.split(".")[4], values, model.config).items():
                yield f"blk.{name.split('.')[2]}.{stored}", part
            continue
        if architecture in ("llama", "smollm3") and name.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture in ("gemma", "gemma2", "gemma3", *_DELTA_NETS.values()) and name.endswith("norm.weight"):
            values = values + 1
        if type(module).__name__ == "Conv1D" and values.dim() == 2:
            values = torch.t(values)
        yield str(names.get_name(name, (".weight", ".bias"))), values


def _of_delta_net(name: str, values: Tensor, config: Any) -> dict[str, Tensor]:
    """Qwen3.5's value heads are stored by their place within a key head, and Qwen3-Next's projections apart."""
    key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
    each = config.linear_num_value_heads // key_heads

    def tiled(part: Tensor, first: int = 0) -> Tensor:
        heads = part[first:].unflatten(0, (key_heads, each, -1)).transpose(0, 1).flatten(0, 2)
        return part if config.model_type == "qwen3_next" else torch.cat([part[:first], heads])

    if name == "in_proj_qkvz":
        sizes = [key_dim, key_dim, *[each * config.linear_value_head_dim] * 2]
        *qkv, gate = (part.flatten(0, 1) for part in values.unflatten(0, (key_heads, -1)).split(sizes, 1))
        return {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": gate}
    if name in ("in_proj_qkv", "conv1d"):
        return {"ssm_conv1d.weight" if name == "conv1d" else "attn_qkv.weight": tiled(values, 2 * key_heads * key_dim)}
    if name == "out_proj":
        return {"ssm_out.weight": tiled(values.T).T}
    if name in ("norm", "in_proj_ba"):
        return {f"ssm_{name.removeprefix('in_proj_')}.weight": values}
    stored = {"in_proj_z": "attn_gate.weight", "in_proj_a": "ssm_alpha.weight", "in_proj_b": "ssm_beta.weight"}
    stored |= {"A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
    return {stored[name]: tiled(-values.exp() if name == "A_log" else values)}
