"""Models with recurrent layers, shared keys or sinks: tiny ones, and the shapes of the smallest released checkpoints.

The shapes are those of pytorch/executorch's examples/models (qwen3_5/config/0_8b_config.json,
gemma4/config/e2b_config.json, lfm2/config/lfm2_350m_config.json) and of THUDM/slime's scripts/models/gpt-oss-20B.sh.
The rest is the default of transformers' config class. They have not been compared with the hub's files.
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

LINEAR, SLIDING, FULL, CONV = "linear_attention", "sliding_attention", "full_attention", "conv"
WRAPPERS = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text", "gemma4": "gemma4_text"}
# The types that only this module can build. Gemma 4's text model also comes without shared keys.
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "gpt_oss", *WRAPPERS]

_COMMON = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
# Three value heads to each of two key heads, so that an order by key heads differs from its own inverse.
_DELTA_NET = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
TINY: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _DELTA_NET | {"intermediate_size": 48},
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS,
    "qwen3_next": _DELTA_NET | _EXPERTS | {"intermediate_size": 48},
    "gemma4_text": {
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "intermediate_size": 48,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 4,
        "final_logit_softcapping": 30.0,
    },
    "lfm2": {"layer_types": [CONV, FULL, CONV], "intermediate_size": 72, "block_multiple_of": 16},
    "gpt_oss": {
        "layer_types": [SLIDING, FULL],
        "intermediate_size": 48,
        "head_dim": 8,
        "sliding_window": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,  # what its rotary scaling implies
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWERS = {"vision_config": _TOWER | {"out_hidden_size": 32, "patch_size": 4, "num_position_embeddings": 4}}
_GEMMA_TOWERS = {
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 8},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
}

# checkpoint: (model type, config)
RELEASED: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        {
            "vocab_size": 248320,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "tie_word_embeddings": True,  # or it would have a billion parameters
        },
    ),
    "gemma-4-E2B": (
        "gemma4_text",
        {
            "vocab_size": 262144,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "layer_types": [SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 7,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "global_head_dim": 512,
            "sliding_window": 512,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 256,
            "final_logit_softcapping": 30.0,
        },
    ),
    "LFM2-350M": (
        "lfm2",
        {
            "vocab_size": 65536,
            "hidden_size": 1024,
            "intermediate_size": 4608,
            "block_auto_adjust_ff_dim": False,
            "layer_types": [FULL if layer in (2, 5, 8, 10, 12, 14) else CONV for layer in range(16)],
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        },
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "layer_types": [SLIDING, FULL] * 12,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
        },
    ),
}


def released_config(checkpoint: str, **overrides: Any) -> Any:
    kind, fields = RELEASED[checkpoint]
    return _config(kind, fields | overrides)


def hybrid_config(kind: str, vocab: int, **overrides: Any) -> Any:
    """Of a tiny model. A wrapper's ``overrides`` are for its text model."""
    if kind in WRAPPERS:
        text = hybrid_config(WRAPPERS[kind], vocab, **overrides)
        towers = _GEMMA_TOWERS if kind == "gemma4" else _QWEN_TOWERS
        return AutoConfig.for_model(kind, text_config=text, tie_word_embeddings=text.tie_word_embeddings, **towers)
    return _config(kind, _COMMON | TINY[kind] | {"vocab_size": vocab} | overrides)


def hybrid_model(kind: str, vocab: int, seed: int = 0, **overrides: Any) -> Any:
    """No norm, bias or scale keeps its neutral first value, and a recurrent state fades slowly enough to matter."""
    loader = AutoModelForImageTextToText if kind in WRAPPERS else AutoModelForCausalLM
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = loader.from_config(hybrid_config(kind, vocab, **overrides))
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):
                tensor.uniform_(-5.0, -1.0)
            elif name.endswith("sinks"):
                tensor.normal_(1.0, 2.0)
            elif tensor.ndim == 1 or name.endswith("bias"):
                tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model.eval()


def _config(kind: str, fields: dict[str, Any]) -> Any:
    per_layer = {"vocab_size_per_layer_input": fields["vocab_size"]} if kind == "gemma4_text" else {}
    return AutoConfig.for_model(kind, num_hidden_layers=len(fields["layer_types"]), **per_layer | fields)
