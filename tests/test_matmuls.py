"""The model's side: every faster product gives what the plain one does."""

from unittest import mock

import pytest
import torch
from test_models import VOCAB, check_tree

from neurologic_fast import Decoder, InputError, ModelError
from neurologic_fast.api import trial
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime import matmuls
from neurologic_fast.search.fused.step import FusedSearch
from support.judge import has, rescore
from support.synthetic import WORDS, tiny_model

onednn = pytest.mark.skipif(not matmuls.has_onednn(), reason="needs oneDNN")


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=onednn)])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_int8_stays_near_float32_and_leaves_the_model_alone(bpe, kind, backend):
    scale = {"initializer_factor": 0.5} if kind == "t5" else {"initializer_range": 0.05}
    model = tiny_model(kind, len(bpe), hidden_size=256, **scale)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    decoder, options = Decoder(model, bpe, backend, quantize="int8"), {"max_new_tokens": 8, "num_beams": 3}
    out = decoder.generate("the man", "red wine", **options)
    assert has("red wine", out.text)
    assert 1e-5 < abs(out.logprob - rescore(model, bpe("the man")["input_ids"], out.token_ids)) < 0.3
    batch = decoder.generate_batch([{"prompt": "the man", "include": "red wine"}, {"prompt": "a"}], **options)
    assert batch[0].token_ids == out.token_ids
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_what_cannot_be_quantized_is_named(bpe):
    with pytest.raises(ModelError, match="bfloat16"):
        Decoder(tiny_model("gpt2", len(bpe)).bfloat16(), bpe, "torch", quantize="int8")
    with pytest.raises(InputError, match="int2"):
        Decoder(tiny_model("gpt2", len(bpe)), bpe, quantize="int2")
    with pytest.raises(ModelError, match=r"int4.*native"):
        Decoder(tiny_model("gpt2", len(bpe)), bpe, "torch", quantize="int4")


@pytest.mark.slow
def test_compiled_layers_give_the_same_tokens(bpe, monkeypatch):
    """With a back end that only counts the graphs, since Inductor would take minutes. gpu_check.py runs Inductor."""
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile(f, backend=lambda g, _: graphs.append(g) or g, **options)
    )
    model, request = tiny_model("llama", len(bpe)), {"prompt": "the man", "include": "dog", "max_new_tokens": 5}
    assert Decoder(model, bpe, compile=True).generate(**request) == Decoder(model, bpe).generate(**request)
    assert graphs and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("outputs", [63, 64, 131])
@torch.no_grad()
def test_the_padded_head(outputs):
    weight, bias, x = torch.randn(outputs, 9), torch.randn(outputs), torch.randn(5, 1, 9)
    out = matmuls.padded_linear(weight, bias, x)
    torch.testing.assert_close(out, torch.nn.functional.linear(x, weight, bias))
    assert out.stride(0) % 64 == 0


@pytest.mark.parametrize("kind", ["qwen2", "t5", "bart"])
def test_projections_that_lie_together_are_merged_without_a_copy(bpe, kind):
    model = tiny_model(kind, VOCAB)
    for layers in matmuls.siblings(model, None):
        matmuls.store_together(layers)
    check_tree(model, 5e-4, "torch")
    family = session_of(Decoder(model, bpe, "torch")).model
    assert not family.copied and any(matmuls.is_linear(one) for one in family.body.modules())
    assert sum("forward" in vars(one) for one in family.body.modules() if type(one) is torch.nn.Linear) >= 6


@pytest.mark.parametrize(("kind", "config"), [("llama", {}), ("mistral", {"sliding_window": 40}), ("gpt2", {})])
@pytest.mark.parametrize("backend", ["torch", "triton", "native"])
def test_a_long_prompt_with_fused_prefill_and_shared_attention(bpe, device, kind, config, backend):
    device = "cpu" if backend == "native" else device
    if backend == "triton" and kind != "llama":
        pytest.skip("the interpreter is slow, and one family covers the path")
    model = tiny_model(kind, len(bpe), max_position_embeddings=2048, **config).to(device)
    prompt = " ".join(WORDS * (4 if backend == "triton" else 12))
    out = Decoder(model, bpe, backend).generate(prompt, "dog", max_new_tokens=3, num_beams=3, preset="fast")
    assert out.logprob == pytest.approx(rescore(model, bpe(prompt)["input_ids"], out.token_ids), abs=2e-3)


def test_auto_takes_torch_when_the_fused_step_is_wrong(bpe, device, monkeypatch):
    session, select = session_of(Decoder(tiny_model("gpt2", len(bpe)).to(device), bpe, "torch")), FusedSearch.select
    monkeypatch.setattr(trial, "_passed", set())
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="fused step does not work.*it wrote"):
        patch.setitem(trial._SIZES, "lookahead_steps", 0)
        patch.setattr(FusedSearch, "select", lambda self, candidates, rank: select(self, candidates, rank * 0))
        assert not trial.step_works(session.model, session.parser, 1 << 30)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="fused step does not work.*no guess"):
        patch.setattr(trial, "_tokens", lambda *_: [])
        patch.setattr("neurologic_fast.search.fused.guess.scan_and_guess", mock.Mock(side_effect=OSError("no guess")))
        assert not trial.step_works(session.model, session.parser, 1 << 30)
    assert trial.step_works(session.model, session.parser, 1 << 30) and trial._passed
