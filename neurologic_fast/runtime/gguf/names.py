"""The name that a GGUF file has for each of a transformers model's modules."""

import re

_WHOLE = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "shared": "token_embd",
    "encoder.embed_tokens": "token_embd",
    "decoder.embed_tokens": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "decoder.final_layer_norm": "dec.output_norm",
}
_LLAMA = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts": "ffn",  # its tensors add _gate_exps, _up_exps and _down_exps
}
_GEMMA2 = _LLAMA | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GPT2 = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_T5_MLP = {"wi": "ffn_up", "wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}
_T5_ENCODER = {
    "layer.0.layer_norm": "attn_norm",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    **{f"layer.0.SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
    "layer.1.layer_norm": "ffn_norm",
    **{f"layer.{at}.DenseReluDense.{part}": name for at in (1, 2) for part, name in _T5_MLP.items()},
}
_T5_DECODER = _T5_ENCODER | {
    "layer.1.layer_norm": "cross_attn_norm",
    **{f"layer.1.EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"},
    "layer.2.layer_norm": "ffn_norm",
}
_STACKS = {
    "model.layers": ("blk", _LLAMA),
    "transformer.h": ("blk", _GPT2),
    "encoder.block": ("enc.blk", _T5_ENCODER),
    "decoder.block": ("dec.blk", _T5_DECODER),
}


def stored_name(architecture: str, module: str) -> str:
    if not (found := re.fullmatch(r"(\w+\.\w+)\.(\d+)\.(.+)", module)):
        return _WHOLE[module]
    stack, names = _STACKS[found[1]]
    names = _GEMMA2 if architecture in ("gemma2", "gemma3") else names
    return f"{stack}.{found[2]}.{names[found[3]]}"
