"""quantize= on checkpoints, and checkpoints that others have quantized."""

import json

import pytest
import safetensors.torch
import torch
from test_gguf import error, load, logits
from test_native_models import REQUEST, native_pass, varied

from neurologic_fast import Decoder, ModelError
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.quantized_layers import QuantizedLinear
from support.synthetic import tiny_model

SIZES = {
    "llama": {"intermediate_size": 96, "head_dim": 64, "initializer_range": 0.03},
    "gemma2": {"intermediate_size": 50, "initializer_range": 0.03},
    "qwen3_moe": {"moe_intermediate_size": 32, "initializer_range": 0.03},
    "gpt2": {"n_inner": 256, "initializer_range": 0.03},
    "t5": {"initializer_factor": 0.5},
    "bart": {"init_std": 0.03},
}


def saved(kind, bpe, folder):
    model = varied(tiny_model(kind, len(bpe), hidden_size=256, **SIZES[kind])).bfloat16()
    model.save_pretrained(folder)
    bpe.save_pretrained(folder)
    return model.float()


@pytest.mark.thin(mode="int4")
@pytest.mark.parametrize("mode", ["int4", "int8"])
@pytest.mark.parametrize("kind", SIZES)
def test_a_model_that_we_load_keeps_no_original_and_can_be_called(bpe, kind, mode, tmp_path):
    model = saved(kind, bpe, tmp_path)
    exact, decoder = logits(model), load(tmp_path, quantize=mode)
    assert 1e-4 < error(logits(decoder.model), exact) < (0.2 if mode == "int4" else 0.05)
    left = [name for name, weight in decoder.model.named_parameters() if weight.dim() > 1]
    assert [
        name for name in left if not any(part in name for part in ("encoder.", "wpe", "position", "bias", ".gate."))
    ] == []
    assert session_of(decoder).model.kv_dtype == torch.float16 and bool(native_pass(decoder)) == (kind != "qwen3_moe")

    lent = Decoder(model, bpe, quantize=mode)
    ours, theirs = (one.generate(**REQUEST) for one in (decoder, lent))
    assert ours.satisfied and theirs.satisfied and torch.equal(logits(model), exact)
    assert error(logits(load(tmp_path).model), exact) < 1e-2  # the checkpoint is as it was

    model.load_state_dict(decoder.model.state_dict())
    assert error(logits(decoder.model), logits(model)) < 0.03


def test_int4_mixes_the_types_of_q4_k_m(bpe, tmp_path):
    saved("llama", bpe, tmp_path)
    model = load(tmp_path, quantize="int4").model
    kinds = {name: layer.weight.kind for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    assert kinds.pop("lm_head") == kinds.pop("model.layers.1.self_attn.v_proj") == "Q6_K"
    assert [kinds.pop(f"model.layers.{at}.mlp.down_proj") for at in (0, 1)] == ["Q5_0", "Q8_0"]
    assert set(kinds.values()) == {"Q4_K"}


def test_a_weight_that_is_not_finite_is_named(bpe):
    model = tiny_model("llama", len(bpe))
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj.*not finite"):
        Decoder(model, bpe, quantize="int4")


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "unheard-of"}, "unheard-of"),
        (None, "GPTQ"),
    ],
)
def test_a_checkpoint_that_is_quantized_in_another_way_is_refused_by_name(bpe, tmp_path, stated, name):
    tiny_model("llama", len(bpe)).save_pretrained(tmp_path)
    bpe.save_pretrained(tmp_path)
    config, weights = tmp_path / "config.json", str(tmp_path / "model.safetensors")
    config.write_text(json.dumps(json.loads(config.read_text()) | ({"quantization_config": stated} if stated else {})))
    tensors = {
        key.replace("proj.weight", "proj.qweight"): one.clone()
        for key, one in safetensors.torch.load_file(weights).items()
    }
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    with pytest.raises(ModelError, match=f"quantized with .*{name}"):
        load(tmp_path)
