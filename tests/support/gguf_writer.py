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

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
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
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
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
    own = {f"{architecture}.{key}": value for key, value in _config_keys(model.config)}
    for key, value in (own | _tokenizer_keys(tokenizer, model.config.vocab_size) | (keys or {})).items():
        if value is not None:
            writer.kv_data[0].pop(key, None)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (dict(_tensors(model, architecture)) | (tensors or {})).items():
        if values is not None:
            plain = values.dim() == 1 or name.split(".")[-2] in ("position_embd", "attn_rel_b", "ffn_gate_inp")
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
    for key, names in _KEYS.items():
        yield key, next(filter(None, (getattr(config, name, None) for name in names.split())), None)
    rope = getattr(config, "rope_parameters", None) or {}
    for name, value in rope.get("full_attention", rope).items():
        if name in _ROPE_KEYS and value != "default":
            yield f"rope.{_ROPE_KEYS[name]}", float(value) if name == "rope_theta" else value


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
    for name, weight in model.named_parameters():
        values, module = weight.detach().float().cpu(), model.get_submodule(name.rpartition(".")[0])
        if ".experts." in name:
            parts = {"down": values} if "down" in name else dict(zip(("gate", "up"), values.chunk(2, 1), strict=True))
            yield from ((f"blk.{name.split('.')[2]}.ffn_{key}_exps.weight", part) for key, part in parts.items())
            continue
        if architecture in ("llama", "smollm3") and name.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if type(module).__name__ == "Conv1D" and values.dim() == 2:
            values = torch.t(values)
        yield str(names.get_name(name, (".weight", ".bias"))), values
