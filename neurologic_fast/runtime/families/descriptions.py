"""The forward pass of each family that has a native one. Each function returns the columns of the logits."""

from collections.abc import Callable
from typing import Any

from ..op_builder import OpBuilder


def gpt2(ops: OpBuilder, family: Any) -> slice:
    body = family.body
    x = ops.embed(body.wpe.weight)
    for block in body.h:
        attention, mlp = block.attn, block.mlp
        heads = ops.heads(attention, ops.linear(attention.c_attn, ops.norm(block.ln_1, x)))
        ops.linear(attention.c_proj, ops.attend(attention, *heads), add_to=x)
        ops.linear(mlp.c_proj, ops.activate(mlp.act, ops.linear(mlp.c_fc, ops.norm(block.ln_2, x))), add_to=x)
    return ops.logits(family.head, ops.norm(body.ln_f, x))


def llama(ops: OpBuilder, family: Any) -> slice:
    body, kind, x = family.body, family.config.model_type, ops.embed()

    def add(layer: Any, inputs: slice, norm: Any) -> None:
        if norm is None:
            ops.linear(layer, inputs, add_to=x)
        else:
            ops.norm(norm, ops.linear(layer, inputs), x, add=True)

    for block in body.layers:
        attention, mlp = block.self_attn, block.mlp
        qkv, gate_up, activation = (
            (attention.qkv_proj, mlp.gate_up_proj, mlp.activation_fn)
            if kind == "phi3"
            else (attention.q_proj, mlp.gate_proj, mlp.act_fn)
        )
        after_attention, before_mlp, after_mlp = (
            (block.post_attention_layernorm, block.pre_feedforward_layernorm, block.post_feedforward_layernorm)
            if kind in ("gemma2", "gemma3_text")
            else (None, block.post_attention_layernorm, None)
        )
        query, key, value = ops.heads(attention, ops.linear(qkv, ops.norm(block.input_layernorm, x)))
        if hasattr(attention, "q_norm"):
            ops.norm(attention.q_norm, query, query)
            ops.norm(attention.k_norm, key, key)
        if getattr(attention, "use_rope", True):
            ops.rotate(attention, query, key, body.rotary_emb, *([attention.layer_type] if "gemma3" in kind else []))
        add(attention.o_proj, ops.attend(attention, query, key, value), after_attention)
        hidden = ops.activate(activation, ops.linear(gate_up, ops.norm(before_mlp, x)), gated=True)
        add(mlp.down_proj, hidden, after_mlp)
    return ops.logits(family.head, ops.norm(body.norm, x), cap=getattr(family.config, "final_logit_softcapping", None))


def t5(ops: OpBuilder, family: Any) -> slice:
    body, config, x = family.body, family.config, ops.embed()
    for first, second, third in (block.layer for block in body.block):
        own, cross, mlp = first.SelfAttention, second.EncDecAttention, third.DenseReluDense
        heads = ops.heads(own, ops.linear(own.q, ops.norm(first.layer_norm, x)))
        ops.linear(own.o, ops.attend(own, *heads), add_to=x)
        query = ops.linear(cross.q, ops.norm(second.layer_norm, x))
        ops.linear(cross.o, ops.attend_to_source(cross, query, cross.k, cross.v), add_to=x)
        gated = hasattr(mlp, "wi_0")
        hidden = ops.linear(mlp.wi_0 if gated else mlp.wi, ops.norm(third.layer_norm, x))
        ops.linear(mlp.wo, ops.activate(mlp.act, hidden, gated=gated), add_to=x)
    scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    return ops.logits(family.head, ops.norm(body.final_layer_norm, x, scale=scale))


def bart(ops: OpBuilder, family: Any) -> slice:
    body, kind = family.body, family.config.model_type
    positions, offset = family.positions
    x = ops.embed(positions, offset, body.embed_scale if kind in ("marian", "pegasus") else 1.0)
    norms_last = kind in ("bart", "marian")

    def inputs(norm: Any) -> slice:
        return x if norms_last else ops.norm(norm, x)

    def add(layer: Any, hidden: slice, norm: Any) -> None:
        ops.linear(layer, hidden, add_to=x)
        if norms_last:
            ops.norm(norm, x, x)

    if hasattr(body, "layernorm_embedding"):
        ops.norm(body.layernorm_embedding, x, x)
    for block in body.layers:
        own, cross = block.self_attn, block.encoder_attn
        heads = ops.heads(own, ops.linear(own.q_proj, inputs(block.self_attn_layer_norm)))
        add(own.out_proj, ops.attend(own, *heads), block.self_attn_layer_norm)
        query = ops.linear(cross.q_proj, inputs(block.encoder_attn_layer_norm))
        add(
            cross.out_proj,
            ops.attend_to_source(cross, query, cross.k_proj, cross.v_proj),
            block.encoder_attn_layer_norm,
        )
        hidden = ops.activate(block.activation_fn, ops.linear(block.fc1, inputs(block.final_layer_norm)))
        add(block.fc2, hidden, block.final_layer_norm)
    bias = getattr(family.module, "final_logits_bias", [None])[0]
    return ops.logits(family.head, inputs(getattr(body, "layer_norm", None)), bias=bias)


_LLAMAS = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "gemma3_text", "phi3")
DESCRIPTIONS: dict[str, Callable[[OpBuilder, Any], slice]] = {
    "gpt2": gpt2,
    **dict.fromkeys(_LLAMAS, llama),
    **dict.fromkeys(("t5", "mt5"), t5),
    **dict.fromkeys(("bart", "blenderbot", "m2m_100", "marian", "mbart", "pegasus", "whisper"), bart),
}
