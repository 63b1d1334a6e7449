"""Qwen3.5, Gemma 4 and LFM2 from GGUF files, and checkpoints with towers as their text models."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from test_gguf import error, load, logits, one_of
from test_native_models import REQUEST, native_pass
from tokenizers import AddedToken

from neurologic_fast import ModelError
from neurologic_fast.runtime.gguf import GgufFile, load_gguf
from neurologic_fast.runtime.precision import widen
from support.gguf_writer import write_gguf
from support.hybrid_models import WRAPPERS, hybrid_model
from support.judge import has, rescore
from support.synthetic import sentencepiece_tokenizer, tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.05}
DELTA_NET = WIDE | {"linear_value_head_dim": 32}
# With all experts in use, no rounding can send a token to another.
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
GEMMA = WIDE | {"hidden_size_per_layer_input": 32}
LARGE_GEMMA = WIDE | {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 4,
    "moe_intermediate_size": 32,
}
MODELS = {
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_NET | EXPERTS),
    "gemma4": ("gemma4_text", GEMMA),
    "gemma4_moe": ("gemma4_text", LARGE_GEMMA),
    "lfm2": ("lfm2", WIDE | {"intermediate_size": 96}),
}


def model_of(name, vocab, **more):
    kind, sizes = MODELS[name]
    return hybrid_model(kind, vocab, **sizes | more)


def read(path, dtype=None):
    model, _ = load_gguf(GgufFile(str(path), str), torch.device("cpu"), dtype, "native")
    widen(model)
    return model


def stored(path):
    return {one.name: torch.from_numpy(one.data.copy()) for one in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_has_its_originals_logits_and_keeps_its_matrices_in_blocks(bpe, name, tmp_path):
    model = model_of(name, len(bpe))
    torch.testing.assert_close(logits(read(write_gguf(model, bpe, tmp_path / "f"))), logits(model), atol=1e-4, rtol=0)
    path = write_gguf(model, bpe, tmp_path / "mixed", one_of("Q8_0", "Q5_0", "Q5_1", "Q8_0"))
    blocks, widened = read(path), read(path, torch.float32)
    torch.testing.assert_close(blocks.state_dict(), widened.state_dict(), atol=2e-3, rtol=0)
    assert error(logits(blocks), logits(widened)) < 0.15 and error(logits(widened), logits(model)) < 0.5
    assert blocks.num_parameters() < model.num_parameters() / 20


def test_value_heads_that_end_inside_a_block_are_put_in_order(bpe, tmp_path):
    model = model_of("qwen3_5", len(bpe), linear_num_value_heads=4, linear_value_head_dim=128)
    path = write_gguf(model, bpe, tmp_path / "m", lambda name: "Q4_K" if "ssm_out" in name else "F32")
    ours, exact = (one.state_dict()["model.layers.0.linear_attn.out_proj.weight"] for one in (read(path), model))
    assert (ours - exact).std() < 0.1 * exact.std()
    assert read(path).model.layers[0].linear_attn.out_proj.weight.kind == "Q8_0"


def test_merged_projections_and_layers_that_guess_tokens_change_nothing(bpe, tmp_path):
    model = model_of("qwen3_5", len(bpe))
    own, tensors = stored(write_gguf(model, bpe, tmp_path / "plain")), {"blk.3.nextn.enorm.weight": torch.ones(64)}
    for merged, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        names = [f"blk.0.{part}.weight" for part in parts]
        tensors |= dict.fromkeys(names) | {f"blk.0.{merged}.weight": torch.cat([own[name] for name in names])}
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    keys = {f"qwen35.{key}": value for key, value in (keys | {"full_attention_interval": 2}).items()}
    path = write_gguf(model, bpe, tmp_path / "m", keys=keys, tensors=tensors)
    torch.testing.assert_close(logits(read(path)), logits(model), atol=1e-4, rtol=0)


def test_gemma_4_has_its_tokenizer_and_end_ids_and_no_use_for_a_shared_layers_keys(tmp_path):
    own = sentencepiece_tokenizer()
    own.add_tokens([AddedToken(name, normalized=False) for name in ("<|tool_response>", '<|"|>')])
    merges = [" ".join(pair) for pair in json.loads(own.backend_tokenizer.to_str())["model"]["merges"]]
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges, "tokenizer.ggml.scores": None}
    unused = {"blk.4.attn_k.weight": torch.ones(32, 64)}
    path = write_gguf(model_of("gemma4", len(own)), own, tmp_path / "m", keys=keys, tensors=unused)
    model, ours = load_gguf(GgufFile(str(path), str), torch.device("cpu"), None, "native")
    assert ours("the old  man\n東京🦊")["input_ids"] == own("the old  man\n東京🦊")["input_ids"]
    assert ours.decode([len(own) - 1], skip_special_tokens=True) == ""
    assert model.generation_config.eos_token_id == [0, len(own) - 2]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("lfm2", {"general.architecture": "gpt-oss"}, "architecture 'gpt-oss'"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding window"),
        ("lfm2", {"lfm2.attention.head_count_kv": [0, 2]}, "head_count_kv.*impossible"),
        ("qwen3_5", {"qwen35.ssm.group_count": 4}, "value heads"),
        ("qwen3_5", {"qwen35.ssm.state_size": 16}, "has the shape"),
        ("qwen3_5", {"prism.hadamard.version": 1}, "rotated"),
    ],
)
def test_what_cannot_be_read_is_named(bpe, tmp_path, name, keys, message):
    with pytest.raises(ModelError, match=message):
        load(write_gguf(model_of(name, len(bpe)), bpe, tmp_path / "m", keys=keys))


@pytest.mark.parametrize("name", MODELS)
def test_a_file_in_blocks_writes_under_constraints(bpe, name, tmp_path):
    path = write_gguf(model_of(name, len(bpe)), bpe, tmp_path / "m", one_of("Q8_0", "Q4_0"))
    decoder = load(path)
    out = decoder.generate(**REQUEST)
    assert bool(native_pass(decoder)) == (name in ("qwen3_5", "gemma4", "lfm2"))
    assert out.satisfied and has("red wine", out.text)
    prompt = bpe(REQUEST["prompt"])["input_ids"]
    assert out.logprob == pytest.approx(rescore(read(path, torch.float32), prompt, out.token_ids), abs=1)


def with_towers(kind, tokenizer, folder):
    sizes = {"hidden_size_per_layer_input": 32} if kind == "gemma4" else {}
    model = tiny_model(kind, len(tokenizer)) if kind == "gemma3" else hybrid_model(kind, len(tokenizer), **sizes)
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["gemma3", *WRAPPERS])
def test_a_checkpoint_with_towers_loads_as_its_text_model(bpe, kind, tmp_path, caplog):
    model, decoder = with_towers(kind, bpe, tmp_path), load(tmp_path)
    assert decoder.model.config.model_type == f"{kind}_text" and "LOAD REPORT" not in caplog.text
    assert decoder.model.generation_config.eos_token_id == [0, 7]
    torch.testing.assert_close(logits(decoder.model), logits(model), atol=1e-4, rtol=0)
    for quantize in (None, "int8", "int4"):
        assert load(tmp_path, quantize=quantize).generate(**REQUEST).satisfied
    assert load(tmp_path, max_position_embeddings=77).model.config.max_position_embeddings == 77


def test_a_text_model_needs_all_of_its_own_weights_and_none_of_a_towers(bpe, tmp_path):
    with_towers("gemma3", bpe, tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if "vision" not in name}
    save_file(weights, path, {"format": "pt"})
    assert load(tmp_path).generate(**REQUEST).satisfied
    save_file({name: weight for name, weight in weights.items() if "1.mlp.up" not in name}, path, {"format": "pt"})
    with pytest.raises(ModelError, match=r"lacks the tensor .*1\.mlp\.up_proj"):
        load(tmp_path)


def test_gpt_oss_in_mxfp4_loads_with_plain_experts(bpe, tmp_path):
    model = hybrid_model("gpt_oss", len(bpe), intermediate_size=32).bfloat16()
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(tmp_path)
    bpe.save_pretrained(tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, _, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)  # two ones
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    decoder = load(tmp_path)
    assert (decoder.model.model.layers[0].mlp.experts.down_proj == 2**-4).all() and decoder.generate(
        **REQUEST
    ).satisfied
