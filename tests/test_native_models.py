"""The native back end on whole models: which pass runs, what it gives, and what memory it holds."""

import copy
import warnings

import pytest
import torch
import transformers
from released_configs import released_model
from test_models import VARIANTS, VOCAB, check_tree

from neurologic_fast import Decoder, InputError
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime import devices
from neurologic_fast.runtime.adapt import adapt
from neurologic_fast.runtime.families import descriptions
from neurologic_kernels import backend, native
from neurologic_kernels.linear import FloatWeights
from support.hybrid_models import HYBRIDS
from support.judge import rescore
from support.synthetic import WORDS, tiny_model

DESCRIBED = [*(kind for kind in descriptions.DESCRIPTIONS if kind not in HYBRIDS), "gemma3"]
REQUEST = {"prompt": "the old man", "include": ["red wine", "dog"], "exclude": "cat", "max_new_tokens": 9}


def varied(model):
    """Norms and biases start as ones and zeros, which would hide their mistakes."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator) * (weight.dim() == 1)
    return model


def native_pass(decoder):
    return session_of(decoder).model.native_pass()


@pytest.mark.parametrize("kind", DESCRIBED)
@pytest.mark.filterwarnings("error:this .* differs from its native pass")
def test_each_described_family_has_a_native_pass_with_transformers_logits(kind):
    model = varied(released_model(kind, 340))
    assert adapt(model, "native")[0].native_pass()
    if kind != "whisper":  # its check at loading has compared the decoder
        check_tree(model, 1e-3, "native")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *VARIANTS,
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_size": 36, "head_dim": 6, "intermediate_size": 7}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_their_options_keep_the_native_pass(kind, config):
    model = varied(tiny_model(kind, VOCAB, **config))
    assert bool(adapt(model, "native")[0].native_pass()) == (kind in DESCRIBED)
    check_tree(model, 1e-3, "native")


def test_a_wrong_description_is_noticed(bpe, monkeypatch):
    monkeypatch.setitem(descriptions.DESCRIPTIONS, "granite", descriptions.llama)
    model = tiny_model("granite", len(bpe), residual_multiplier=0.9)
    with pytest.warns(UserWarning, match="differs from its native pass"):
        decoder = Decoder(model, bpe)
    assert not native_pass(decoder)
    assert decoder.generate(**REQUEST).token_ids == Decoder(model, bpe, "torch").generate(**REQUEST).token_ids


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "seed": 1, "repetition_penalty": 1.3, "max_new_tokens": 60},
        {"preset": "paper", "num_beams": 3, "lookahead_steps": 3},
        {"preset": "paper", "num_beams": 3, "lookahead_steps": 3, "lookahead": "soft"},
    ],
    ids=["default", "sampled", "paper", "soft"],
)
def test_whole_decodes_equal_the_torch_back_ends(bpe, kind, options):
    model, prompt = tiny_model(kind, len(bpe)), " ".join(WORDS[:20])
    ours, theirs = (
        Decoder(model, bpe, name).generate(**REQUEST | options | {"prompt": prompt}) for name in ("auto", "torch")
    )
    assert ours.token_ids == theirs.token_ids and ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "t5", "marian", "gpt_neox", "mixtral"])
def test_half_weights_give_float32s_results_and_stay_as_they_are(bpe, kind, dtype):
    model = varied(tiny_model(kind, len(bpe))).to(dtype)
    before, options = copy.deepcopy(model.state_dict()), {"preset": "paper", "lookahead": "soft", "num_beams": 2}
    ours = Decoder(model, bpe).generate(**REQUEST, **options, lookahead_steps=2)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not any("forward" in vars(layer) or hasattr(layer, "computes_like") for layer in model.modules())
    theirs = Decoder(model.float(), bpe, "torch").generate(**REQUEST, **options, lookahead_steps=2)
    assert ours.token_ids == theirs.token_ids and ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "t5", "marian", "mixtral"])
def test_from_pretrained_holds_one_copy_as_stored_and_its_model_computes_in_float32(bpe, kind, tmp_path):
    varied(tiny_model(kind, len(bpe))).bfloat16().save_pretrained(tmp_path)
    bpe.save_pretrained(tmp_path)
    decoder, wide = (Decoder.from_pretrained(tmp_path, device="cpu", dtype=dtype) for dtype in (None, "float32"))
    own = {weight.data_ptr() for weight in decoder.model.parameters()}
    matmuls = [one for (one,) in session_of(decoder).model.matmuls.values()]
    assert all(isinstance(one, FloatWeights) and {w.data_ptr() for w in one.weights} <= own for one in matmuls)
    assert decoder.model.get_output_embeddings().weight.dtype == torch.bfloat16

    ids = torch.tensor([[5, 6, 7]])
    inputs = {"decoder_input_ids": ids} if decoder.model.config.is_encoder_decoder else {}
    torch.testing.assert_close(decoder.model(ids, **inputs).logits, wide.model(ids, **inputs).logits)
    expected = wide.generate(**REQUEST)
    for other in (decoder, Decoder(decoder.model, bpe, "torch"), Decoder(copy.deepcopy(decoder.model), bpe)):
        out = other.generate(**REQUEST)
        assert out.token_ids == expected.token_ids and out.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert decoder.model.bfloat16()(ids, **inputs).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_config_that_names_the_wrong_dtype_rounds_nothing(bpe, kind, tmp_path):
    model = tiny_model(kind, len(bpe))
    model.save_pretrained(tmp_path)
    bpe.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    loaded = Decoder.from_pretrained(tmp_path, device="cpu").model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_hook_fires_from_when_it_is_added_until_it_is_removed(bpe, quantize):
    model = tiny_model("llama", len(bpe))
    decoder = Decoder(model, bpe, quantize=quantize)
    plain = decoder.generate(**REQUEST)
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: -out):
        steered = decoder.generate(**REQUEST)
        assert steered.logprob != plain.logprob and not native_pass(decoder)
        exact = rescore(model, bpe(REQUEST["prompt"])["input_ids"], steered.token_ids)
        assert steered.logprob == pytest.approx(exact, abs=1 if quantize else 1e-3)
    assert decoder.generate(**REQUEST) == plain and native_pass(decoder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_lora_keeps_transformers_layers_with_native_products(bpe, dtype):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama", len(bpe)), config).eval().to(dtype)
    decoder = Decoder(model, bpe)
    out = decoder.generate(**REQUEST)
    assert decoder.backend == "native" and not native_pass(decoder) and len(session_of(decoder).model.matmuls) > 20
    exact = rescore(model.float(), bpe(REQUEST["prompt"])["input_ids"], out.token_ids)
    assert out.logprob == pytest.approx(exact, abs=1e-3)


def test_a_float64_model_keeps_its_precision(bpe):
    model = tiny_model("gpt2", len(bpe)).double()
    assert Decoder(model, bpe).backend == "torch"
    with pytest.raises(InputError, match="float64"):
        Decoder(model, bpe, "native")


def test_a_module_that_was_not_built_gives_way_to_the_next(monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", lambda: ["never_built", "portable"])
    monkeypatch.delenv("NEUROLOGIC_INSTRUCTION_SET", raising=False)
    assert native._loaded.__wrapped__()[0].__name__.endswith(".portable")


def test_without_the_kernels_it_says_so_once_and_runs_on_torch(bpe, monkeypatch):
    model = tiny_model("gpt2", len(bpe))
    expected = Decoder(model, bpe).generate(**REQUEST)
    monkeypatch.setattr(native, "_loaded", native._loaded.__wrapped__)
    monkeypatch.setattr(native, "instruction_sets", lambda: ["never_built"])
    monkeypatch.delenv("NEUROLOGIC_INSTRUCTION_SET", raising=False)
    backend._say_what_is_missing.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as said:
        decoders = Decoder(model, bpe), Decoder(model, bpe)
        assert decoders[0].backend == "torch" and decoders[1].generate(**REQUEST).token_ids == expected.token_ids
    assert sum("C++17 compiler" in str(one.message) for one in said) == 1
    with pytest.raises(InputError, match="were not built"):
        Decoder(model, bpe, "native")


def test_auto_takes_torch_when_a_kernel_is_wrong(bpe, monkeypatch):
    linear = native.kernels().linear
    monkeypatch.setattr(native.kernels(), "linear", lambda *arguments: linear(*arguments) * 1.01)
    monkeypatch.setattr(devices, "_kernels_work", devices._kernels_work.__wrapped__)
    with pytest.warns(UserWarning, match="native kernels do not work.*linear"):
        assert Decoder(tiny_model("gpt2", len(bpe)), bpe).backend == "torch"


@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_real_weights_give_transformers_float32_logprob(request, name):
    decoder, prompt = request.getfixturevalue(name), "The harbour was quiet at dawn, and the boats lay still. " * 9
    out = decoder.generate(prompt, "nets", preset="fast", num_beams=2, min_new_tokens=12, max_new_tokens=12)
    stock = transformers.AutoModelForCausalLM.from_pretrained(decoder.model.name_or_path, dtype="float32")
    assert out.logprob == pytest.approx(rescore(stock, decoder.tokenizer(prompt)["input_ids"], out.token_ids), abs=1e-3)
