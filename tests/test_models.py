"""The forked cache gives the logits of each family's stock forward pass, and leaves the model alone."""

import copy

import pytest
import torch
import transformers
from released_configs import LONGROPE, MIXED, released_model

from neurologic_fast import Decoder, ForkedCache, LimitError, ModelError, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.families import CAUSAL, ENCODER_DECODER
from support.hybrid_models import HYBRIDS
from support.judge import rescore
from support.synthetic import tiny_model

VOCAB = 97
KINDS = [kind for kind in CAUSAL + ENCODER_DECODER if kind not in ("whisper", *HYBRIDS)]
VARIANTS = [
    ("qwen2_moe", {"use_sliding_window": True, **MIXED}),
    ("mixtral", {"sliding_window": 4}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"hidden_size": 256, "initializer_range": 0.05}),  # wide enough for oneDNN
    ("llama", {"hidden_size": 256, "initializer_range": 0.05}),
    ("phi3", {"sliding_window": 4}),
    ("qwen2", {"use_sliding_window": True, **MIXED}),
    ("qwen3", {"use_sliding_window": True, **MIXED}),
    ("smollm3", {"use_sliding_window": True, **MIXED}),
    ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **MIXED}),
    ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.2}),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
]


@torch.no_grad()
def check_tree(model, tolerance, backend="auto"):
    """Grow a random tree from three prompts, dropping and forking rows, in a pool that forces slots to be reused."""
    generator, seq2seq = torch.Generator().manual_seed(0), model.config.is_encoder_decoder

    def ids(*shape, below=VOCAB):
        return torch.randint(below, shape, generator=generator).to(model.device)

    texts = [ids(n).tolist() for n in (9, 1, 5)]
    sources = [ids(n).tolist() for n in (3, 11, 6)] if seq2seq else None
    cache = ForkedCache(model, texts, sources=sources, slots=22, max_tokens=6, backend=backend)
    branches, tokens = cache.roots(), torch.tensor([text[-1] for text in texts], device=model.device)
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")  # the only stock attention with soft-capping
    for _ in range(6):
        branches, logits = cache.extend(branches, tokens)
        for text, prompt, row in zip(texts, branches.prompt.tolist(), logits, strict=True):
            text = torch.tensor([text], device=model.device)
            stock = model(text.new_tensor([sources[prompt]]), decoder_input_ids=text) if seq2seq else model(text)
            torch.testing.assert_close(row, stock.logits[0, -1], atol=tolerance, rtol=tolerance)
        parents, tokens = ids(5, below=len(texts)).sort().values, ids(5)
        texts = [texts[parent] + [token] for parent, token in zip(parents.tolist(), tokens.tolist(), strict=True)]
        branches = branches.select(parents)
        cache.keep(branches)


@pytest.mark.parametrize(
    ("kind", "config"), VARIANTS, ids=lambda value: "-".join(value) if isinstance(value, dict) else value
)
def test_logits_equal_the_stock_forward_pass(kind, config):
    check_tree(tiny_model(kind, VOCAB, **config), 5e-4, "torch")  # test_native_models.py has these natively


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_config_gives_transformers_logits_and_greedy_tokens(bpe, kind):
    model = released_model(kind, len(bpe))
    check_tree(model, 1e-3)
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = bpe(["the old man runs in the park", "red wine"], return_tensors="pt", padding=True, padding_side=side)
    options = {**inputs, "max_new_tokens": 10, "do_sample": False, "num_beams": 1}
    assert (
        model.generate(**options, custom_generate=custom_generate(bpe)).tolist() == model.generate(**options).tolist()
    )
    ids = model.generate(**options, custom_generate=custom_generate(bpe, "dog"))
    new = ids[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    assert all("dog" in bpe.decode(row).lower() for row in new.tolist())


def test_longrope_is_refused_where_its_frequencies_would_change(bpe):
    model = tiny_model("phi3", len(bpe), rope_parameters=LONGROPE, original_max_position_embeddings=48)
    with pytest.raises(LimitError, match="48"):
        Decoder(model, bpe).generate("the", "dog", max_new_tokens=60)


def test_an_unlisted_type_runs_on_request_if_its_logits_are_right(bpe):
    model = tiny_model("persimmon", len(bpe))
    with pytest.raises(ModelError, match="allow_unlisted"):
        Decoder(model, bpe)
    out = Decoder(model, bpe, allow_unlisted=True).generate("the", "dog", max_new_tokens=6)
    assert out.logprob == pytest.approx(rescore(model, bpe("the")["input_ids"], out.token_ids), abs=1e-3)


@pytest.mark.parametrize("kind", ["mamba", "bloom", "falcon_h1", "deepseek_v3"])
def test_an_unlisted_type_that_would_run_wrongly_is_refused(bpe, kind):
    more = {"falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}}.get(
        kind, {}
    )
    with pytest.raises(ModelError, match=kind):
        Decoder(tiny_model(kind, len(bpe), **more), bpe, allow_unlisted=True)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)], ids=str)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_half_precision(device, kind, dtype, tolerance, backend):
    check_tree(tiny_model(kind, VOCAB, initializer_range=0.15).to(device, dtype), tolerance, backend)


@pytest.mark.parametrize(("kind", "config"), [("t5", {}), ("marian", {}), ("gemma2", MIXED)])
def test_the_kernel_under_other_families(device, kind, config):
    check_tree(tiny_model(kind, VOCAB, **config).to(device), 5e-4, "triton")


def test_a_fork_copies_no_keys_and_a_prompt_is_stored_once():
    cache = ForkedCache(tiny_model("t5", VOCAB), [[0]] * 3, sources=[[5, 6, 7]] * 3, slots=4, max_tokens=2)
    branches, _ = cache.extend(cache.roots(), torch.zeros(3, dtype=torch.int64))
    pools = {layer: pool.clone() for layer, pool in cache._runner.pool.storage.layers.items()}
    assert sorted(len(pool) for pool in pools.values()) == [3, 3, 4, 4]
    forks = branches.select(torch.tensor([1] * 500))
    cache.keep(forks)
    assert forks.path[:, 0].unique().numel() == 1
    for layer, pool in pools.items():
        torch.testing.assert_close(cache._runner.pool.storage.layers[layer], pool, equal_nan=True, atol=0, rtol=0)
    with pytest.raises(LimitError, match="all 4 slots"):
        cache.extend(forks, torch.zeros(500, dtype=torch.int64))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "t5", "bart"])
def test_the_size_of_a_slot_is_known_beforehand(kind):
    seq2seq = kind in ENCODER_DECODER
    cache = ForkedCache(tiny_model(kind, VOCAB), [[1, 2]], sources=[[3]] if seq2seq else None, slots=1, max_tokens=1)
    pools = [pool for layer, pool in cache._runner.pool.storage.layers.items() if not layer.reads_source]
    assert cache._runner.model.slot_bytes == sum(pool[0].nbytes for pool in pools)


def test_logits_exist_for_one_chunk_of_rows_at_a_time(tiny):
    request = {
        "prompt": "the man",
        "include": ["old stone", "dog"],
        "preset": "paper",
        "num_beams": 4,
        "max_new_tokens": 8,
    }
    expected, sizes = tiny.generate(**request), []
    session_of(tiny).engine.runner.chunk_rows = 7
    tiny.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    assert tiny.generate(**request).token_ids == expected.token_ids
    assert max(sizes) == 7


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_the_callers_model_is_as_before_even_after_an_error(bpe, kind):
    model, ids = tiny_model(kind, len(bpe), hidden_size=256), torch.tensor([[5, 6, 7]])

    def snapshot():
        tokens = model.generate(ids, max_new_tokens=4, num_beams=2).tolist()
        return (
            tokens,
            model.config.to_dict(),
            model.config._attn_implementation,
            [set(vars(m)) for m in model.modules()],
        )

    before, decoder = snapshot(), Decoder(model, bpe)
    model.train()
    assert decoder.generate("the", "dog", max_new_tokens=5) == decoder.generate("the", "dog", max_new_tokens=5)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        decoder.generate("the", "dog", max_new_tokens=5)
    assert model.training
    model.eval()
    assert snapshot() == before


def test_changed_weights_are_noticed(bpe):
    model = tiny_model("gpt2", len(bpe), hidden_size=256)
    decoder = Decoder(model, bpe)
    before = decoder.generate("the", "dog", max_new_tokens=5)
    model.transformer.h[0].mlp.c_fc.weight.data.neg_()
    assert (
        decoder.generate("the", "dog", max_new_tokens=5)
        == Decoder(model, bpe).generate("the", "dog", max_new_tokens=5)
        != before
    )


def test_models_that_would_run_wrongly_are_refused_by_name(bpe):
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=9))
    dynamic = tiny_model("llama", VOCAB, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    offloaded = tiny_model("gpt2", VOCAB)
    offloaded.transformer.h[1].forward = offloaded.transformer.h[1].forward
    for model, message in [
        (mamba, "'mamba'"),
        (dynamic, "'dynamic' rotary"),
        (offloaded, r"transformer\.h\.1 has been replaced"),
        (offloaded.transformer, "GPT2Model has no language-model head"),
        ("gpt2", "from_pretrained"),
    ]:
        with pytest.raises(ModelError, match=message):
            Decoder(model, bpe)


def test_a_tokenizer_whose_tokens_do_not_join_up_is_refused():
    vocab = {word: index for index, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "fox"])}
    with pytest.raises(ModelError, match="BertTokenizer"):
        Decoder(tiny_model("gpt2", VOCAB), transformers.BertTokenizer(vocab))
    with pytest.raises(ModelError, match="expected a transformers tokenizer"):
        Decoder(tiny_model("gpt2", VOCAB), "gpt2")


def test_a_loaded_model_can_be_saved_again(bpe, tmp_path):
    """from_pretrained lays GPT-2's weights out anew."""
    model = tiny_model("gpt2", len(bpe), hidden_size=256)
    model.save_pretrained(tmp_path / "first")
    bpe.save_pretrained(tmp_path / "first")
    Decoder.from_pretrained(tmp_path / "first").model.save_pretrained(tmp_path / "second")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
