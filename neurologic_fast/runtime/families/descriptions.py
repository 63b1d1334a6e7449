"""The forward pass of each family that has a native one. Each function returns the columns of the logits."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.activations import ACT2FN

from ..op_builder import OpBuilder, split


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
            rotary = (body.rotary_emb, attention.layer_type) if "gemma3" in kind else (body.rotary_emb,)
            ops.rotate(attention, slice(query.start, key.stop), *rotary)
        add(attention.o_proj, ops.attend(attention, query, key, value), after_attention)
        hidden = ops.activate(activation, ops.linear(gate_up, ops.norm(before_mlp, x)), gated=True)
        add(mlp.down_proj, hidden, after_mlp)
    return ops.logits(family.head, ops.norm(body.norm, x), cap=getattr(family.config, "final_logit_softcapping", None))


def qwen3_5(ops: OpBuilder, family: Any) -> slice:
    body, x = family.body, ops.embed()
    for block in body.layers:
        normed, mlp = ops.norm(block.input_layernorm, x), block.mlp
        if layer := getattr(block, "linear_attn", None):
            merged = ops.side_by_side([layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a], normed)
            qkv, gate, gates = split(merged, layer.conv_dim, layer.value_dim, 2 * layer.num_v_heads)
            mixed = ops.delta_rule(layer, ops.activate(ACT2FN[layer.activation], ops.convolve(layer, qkv)), gates)
            ops.norm(layer.norm, mixed, mixed)
            ops.linear(layer.out_proj, ops.activate(nn.SiLU(), gate, times=mixed), add_to=x)
        else:
            attention = block.self_attn
            both, key, value = ops.heads(attention, ops.linear(attention.q_proj, normed))
            parts = split(both, *[attention.head_dim] * 2 * family.config.num_attention_heads)  # a query, then its gate
            query, gate = ops.gather("queries", parts[::2]), ops.gather("gates", parts[1::2])
            for norm, heads in ((attention.q_norm, query), (attention.k_norm, key)):
                ops.rotate(attention, ops.norm(norm, heads, heads), body.rotary_emb)
            attended = ops.attend(attention, query, key, value)
            ops.linear(attention.o_proj, ops.activate(nn.Sigmoid(), gate, times=attended), add_to=x)
        hidden = ops.activate(
            mlp.act_fn, ops.linear(mlp.gate_proj, ops.norm(block.post_attention_layernorm, x)), gated=True
        )
        ops.linear(mlp.down_proj, hidden, add_to=x)
    return ops.logits(family.head, ops.norm(body.norm, x))


def lfm2(ops: OpBuilder, family: Any) -> slice:
    body, x = family.body, ops.embed()
    for block in body.layers:
        normed, mlp = ops.norm(block.operator_norm, x), block.feed_forward
        if layer := getattr(block, "conv", None):
            before, after, inputs = split(ops.linear(layer.in_proj, normed), *[family.config.hidden_size] * 3)
            mixed = ops.convolve(layer, ops.activate(nn.Identity(), inputs, times=before))
            ops.linear(layer.out_proj, ops.activate(nn.Identity(), mixed, times=after), add_to=x)
        else:
            attention = block.self_attn
            query, key, value = ops.heads(attention, ops.linear(attention.q_proj, normed))
            for norm, heads in ((attention.q_layernorm, query), (attention.k_layernorm, key)):
                ops.rotate(attention, ops.norm(norm, heads, heads), body.rotary_emb)
            ops.linear(attention.out_proj, ops.attend(attention, query, key, value), add_to=x)
        hidden = ops.activate(nn.SiLU(), ops.side_by_side([mlp.w1, mlp.w3], ops.norm(block.ffn_norm, x)), gated=True)
        ops.linear(mlp.w2, hidden, add_to=x)
    return ops.logits(family.head, ops.norm(body.embedding_norm, x))


def gemma4(ops: OpBuilder, family: Any) -> slice:
    body, config = family.body, family.config
    if config.enable_moe_block:
        raise ValueError("there is no op for experts")
    own_width, shared = config.hidden_size_per_layer_input or 0, dict[str, list[slice]]()
    embedded = ops.embed(beside=family.layer_embedding)
    x, *own_inputs = split(embedded, config.hidden_size, *[own_width] * len(body.layers))
    if own_width:
        everyones, projected = slice(x.stop, embedded.stop), ops.linear(body.per_layer_model_projection, x)
        ops.scale(projected, body.per_layer_model_projection_scale)
        ops.norm(body.per_layer_projection_norm, projected, everyones, add=True)
        ops.scale(everyones, body.per_layer_input_scale)
    for block, own_input in zip(body.layers, own_inputs, strict=True):
        attention, mlp = block.self_attn, block.mlp
        attended = ops.attend(
            attention, *_gemma4_heads(ops, body, attention, ops.norm(block.input_layernorm, x), shared)
        )
        ops.norm(block.post_attention_layernorm, ops.linear(attention.o_proj, attended), x, add=True)
        hidden = ops.activate(
            mlp.act_fn, ops.linear(mlp.gate_proj, ops.norm(block.pre_feedforward_layernorm, x)), gated=True
        )
        ops.norm(block.post_feedforward_layernorm, ops.linear(mlp.down_proj, hidden), x, add=True)
        if own_width:
            gated = ops.activate(block.act_fn, ops.linear(block.per_layer_input_gate, x), times=own_input)
            ops.norm(block.post_per_layer_input_norm, ops.linear(block.per_layer_projection, gated), x, add=True)
        ops.scale(x, float(block.layer_scalar))
    return ops.logits(family.head, ops.norm(body.norm, x), cap=config.final_logit_softcapping)


def _gemma4_heads(ops: OpBuilder, body: Any, attention: Any, x: slice, shared: dict[str, list[slice]]) -> list[slice]:
    """The queries, keys and values. ``shared`` has the last two of the layers that later ones reuse, by their type."""
    rotary, (kv_heads, dim) = (body.rotary_emb, attention.layer_type), attention.last_call.kv_shape
    if attention.is_kv_shared_layer:
        query, (key, value) = ops.linear(attention.q_proj, x), shared[attention.layer_type]
    else:
        if attention.v_proj is None:  # its values are its keys, before their norm
            query, key, value = ops.heads(attention, ops.side_by_side([attention.q_proj, *[attention.k_proj] * 2], x))
        else:
            query, key, value = ops.heads(attention, ops.linear(attention.q_proj, x))
        ops.rotate(attention, ops.norm(attention.k_norm, key, key), *rotary)
        ops.norm(attention.v_norm, value, value, size=dim)
        if attention.store_full_length_kv:
            shared[attention.layer_type] = split(ops.gather(attention.layer_type, [key, value]), *[kv_heads * dim] * 2)
    ops.rotate(attention, ops.norm(attention.q_norm, query, query), *rotary)
    return [query, key, value]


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
    "qwen3_5_text": qwen3_5,
    "lfm2": lfm2,
    "gemma4_text": gemma4,
    **dict.fromkeys(("t5", "mt5"), t5),
    **dict.fromkeys(("bart", "blenderbot", "m2m_100", "marian", "mbart", "pegasus", "whisper"), bart),
}
