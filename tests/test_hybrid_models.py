"""Recurrent layers, shared keys and sinks on the forked cache, against transformers' own forward pass."""

import copy
import random

import pytest
import torch
from tape import Queue, queued
from test_models import VOCAB, check_tree

from neurologic_fast import Decoder, ForkedCache, InputError, LimitError, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.adapt import adapt
from neurologic_fast.runtime.recurrent_states import RecurrentStates
from support.hybrid_models import TINY, WRAPPERS, hybrid_model
from support.judge import rescore
from support.synthetic import WORDS

RECURRENT = ["qwen3_5_text", "lfm2"]
NATIVE = [*RECURRENT, "gemma4_text", "qwen3_5", "gemma4"]
PROMPT = " ".join(WORDS[:24])
REQUESTS = {
    "reply": {"include": ["red wine", "dog"], "exclude": ["the old", "a"], "max_new_tokens": 60, "hint": "a dog"},
    "sample": {"do_sample": True, "seed": 1, "max_new_tokens": 20},
    "format": {"regex": r"( [a-z]{1,5}){2,4} and the park\.", "max_new_tokens": 30},
    "beam": {"include": ["red wine", "dog"], "max_new_tokens": 9, "num_beams": 6},
    "paper": {"include": ["red wine"], "preset": "paper", "num_beams": 3, "lookahead_steps": 3, "max_new_tokens": 6},
}
pytestmark = pytest.mark.filterwarnings("error:this .* differs from its native pass")


def states_of(decoder):
    return session_of(decoder).engine.runner.pool.states


def assert_own_logprob(decoder, prompt, out):
    expected = rescore(decoder.model, decoder.tokenizer(prompt)["input_ids"], out.token_ids)
    assert out.logprob == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", [*TINY, *WRAPPERS])
def test_a_tree_has_transformers_logits(kind, backend):
    model = hybrid_model(kind, VOCAB)
    check_tree(model, 1e-3, backend)
    assert bool(adapt(model, backend)[0].native_pass()) == (backend == "native" and kind in NATIVE)


@pytest.mark.parametrize(
    "config",
    [{"hidden_size_per_layer_input": 0}, {"num_kv_shared_layers": 0, "attention_k_eq_v": True}],
    ids="-".join,
)
def test_the_larger_gemma_4_keeps_the_native_pass(config):
    model = hybrid_model("gemma4_text", VOCAB, num_global_key_value_heads=1, **config)
    assert adapt(model, "native")[0].native_pass()
    check_tree(model, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", TINY)
@torch.no_grad()
def test_600_tokens_of_forks_and_steps_back_have_transformers_logits(kind, dtype):
    """Half weights compute in float32 on a CPU, so that is the reference. The steps back outrun the kept states."""
    rng, model = random.Random(0), hybrid_model(kind, VOCAB).to(dtype)
    stock, prompt = copy.deepcopy(model).float(), rng.choices(range(VOCAB), k=560)
    cache = ForkedCache(model, [prompt], slots=200, max_tokens=60)
    history = [(prompt, cache.roots())]
    for step in range(70):
        del history[len(history) - {20: 3, 45: 25}.get(step, 0) :]
        text, branches = history[-1]
        branches, logits = cache.extend(branches.select(torch.tensor([0, 0])), torch.tensor([text[-1], 5]))
        if step in (20, 45, 69):
            expected = stock(torch.tensor([text, [*text[:-1], 5]]), use_cache=False).logits[:, -1]
            torch.testing.assert_close(logits, expected, atol=3e-3, rtol=0)
        history.append(([*text, rng.randrange(VOCAB)], branches))
        cache.keep(branches)
    assert len(text) == 601


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize("kind", [*RECURRENT, "gemma4_text", "gpt_oss"])
def test_every_strategy_gives_the_models_own_logprob(bpe, kind, request_name):
    decoder = Decoder(hybrid_model(kind, len(bpe)), bpe)
    out = decoder.generate(PROMPT, **REQUESTS[request_name])
    assert out.satisfied
    assert_own_logprob(decoder, PROMPT, out)


@pytest.mark.parametrize("room", [1, 3, 12])
@pytest.mark.parametrize("kind", RECURRENT)
def test_too_few_states_only_take_more_passes(bpe, kind, room, monkeypatch):
    model, soft = hybrid_model(kind, len(bpe)), REQUESTS["paper"] | {"lookahead": "soft", "max_new_tokens": 3}
    requests = [
        {"prompt": "the old man"} | one for one in (REQUESTS["reply"] | {"max_new_tokens": 12}, REQUESTS["beam"], soft)
    ]

    def together():
        session = session_of(Decoder(model, bpe))
        return session.run([session.parse({}, request) for request in requests])

    expected, resize = together(), RecurrentStates.resize
    monkeypatch.setattr(RecurrentStates, "resize", lambda states, _: resize(states, room))
    for ours, theirs in zip(together(), expected, strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


@pytest.mark.parametrize("backend", ["native", "torch", "as on a GPU"])
@pytest.mark.parametrize("kind", RECURRENT)
def test_a_wrong_guess_changes_nothing_and_replays_nothing(bpe, kind, backend):
    decoder = Decoder(hybrid_model(kind, len(bpe)), bpe, "native" if backend == "native" else "torch")
    decoder = queued(decoder, Queue(), capture_hooks=False) if backend == "as on a GPU" else decoder
    session, options = session_of(decoder), {"exclude": "cat", "min_new_tokens": 40, "max_new_tokens": 40}
    with decoder.profile() as plain:
        expected = decoder.generate("the man", speculative=False, **options)
    request, tokens = session.parse({"prompt": "the man"}, options), expected.token_ids
    task = request.tasks[0]._replace(prediction=[*tokens[:17], 7, *tokens[17:]])
    with decoder.profile() as profile:
        (out,) = session.run([request._replace(tasks=[task])])
    assert out.token_ids == tokens and 10 < profile.accepted < profile.guessed
    assert backend == "as on a GPU" or profile.rows == plain.rows + profile.guessed - profile.accepted
    assert_own_logprob(decoder, "the man", out)


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_replys_states_do_not_grow_with_it_and_go_with_it(bpe, kind):
    decoder, sizes = Decoder(hybrid_model(kind, len(bpe)), bpe), []
    session, states = session_of(decoder), states_of(decoder)
    handle = session.engine.add(
        session.parse({"prompt": "a"}, {"exclude": "cat", "min_new_tokens": 200, "max_new_tokens": 200})
    )
    while handle.outcome is None:
        session.engine.step()
        sizes.append(states.nbytes // session.model.state_bytes)
    assert max(sizes) == max(sizes[:40]) <= 17 and sizes[-1] == 1  # the last is the prefix cache's


@pytest.mark.parametrize("kind", RECURRENT)
def test_the_prefix_cache_goes_on_from_the_end_of_a_message(bpe, kind):
    decoder = Decoder(hybrid_model(kind, len(bpe)), bpe)
    session, system, end = session_of(decoder), [*range(10, 50)], bpe.eos_token_id

    def cached(ids):
        request = session.parse(
            {"prompt": "a"}, {"min_new_tokens": 9, "max_new_tokens": 9, "preset": "fast", "num_beams": 1}
        )
        request = request._replace(tasks=[request.tasks[0]._replace(prompt=ids)])
        ((_, handle),) = session.outcomes([request])
        out = handle.result()
        assert out.logprob == pytest.approx(rescore(decoder.model, ids, out.token_ids), abs=3e-3)
        return handle.cached_tokens, out.token_ids

    first = [*system, end, 60, 61, 62, 63]
    known, reply = cached(first)
    assert known == 0 and cached([*system, end, 60, 61, 70, 71])[0] == len(system) + 1
    assert cached([*first, *reply, 80, 81])[0] == len(first) + len(reply) - 1


def test_a_default_beam_narrows_to_fit_and_a_given_one_is_refused(bpe):
    model = hybrid_model("qwen3_5_text", len(bpe), linear_key_head_dim=128, linear_value_head_dim=128)
    decoder, request = Decoder(model, bpe, max_memory=40 << 20), {"include": ["dog", "park"], "max_new_tokens": 8}
    session, peak = session_of(decoder), 0
    handle = session.engine.add(session.parse({"prompt": "the man"}, request))
    while handle.outcome is None:
        session.engine.step()
        peak = max(peak, states_of(decoder).nbytes)
    assert handle.result().satisfied and 10 << 20 < peak <= 40 << 20
    with pytest.raises(LimitError, match="max_memory"):
        decoder.generate("the man", num_beams=48, **request)


@pytest.mark.parametrize("kind", TINY)
def test_as_transformers_back_end_they_write_its_tokens_also_in_half_precision_on_torch(bpe, kind):
    model, inputs = hybrid_model(kind, len(bpe)), bpe(["the old man runs in the park"], return_tensors="pt")
    options = {**inputs, "max_new_tokens": 6, "do_sample": False}
    assert model.generate(**options, custom_generate=custom_generate(bpe)).equal(model.generate(**options))
    half = Decoder(model.bfloat16(), bpe, "torch")
    out = half.generate(PROMPT, exclude="cat", max_new_tokens=3)
    assert out.logprob == pytest.approx(rescore(model, bpe(PROMPT)["input_ids"], out.token_ids), abs=1.0)


def test_a_changed_embedding_drops_the_cached_states(bpe):
    decoder = Decoder(hybrid_model("qwen3_5_text", len(bpe)), bpe)
    decoder.generate(PROMPT, max_new_tokens=2)
    decoder.model.get_input_embeddings().weight.data[bpe(PROMPT)["input_ids"][-3]] *= -2
    assert_own_logprob(decoder, PROMPT, decoder.generate(PROMPT, max_new_tokens=2))


def test_a_failed_pass_leaves_no_half_written_state(bpe):
    model, calls = hybrid_model("qwen3_5_text", len(bpe)), iter(range(999))
    decoder = Decoder(model, bpe)
    model.model.layers[1].register_forward_hook(lambda *_: None if next(calls) != 4 else 1 / 0)
    for out in decoder.generate_batch([{"prompt": PROMPT}] * 2, exclude="cat", max_new_tokens=8):
        assert_own_logprob(decoder, PROMPT, out)


def test_soft_tokens_are_refused_where_each_layer_has_an_embedding(bpe):
    with pytest.raises(InputError, match="soft tokens"):
        Decoder(hybrid_model("gemma4_text", len(bpe)), bpe).generate("a", **REQUESTS["paper"], lookahead="soft")


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("kind", TINY)
def test_rounded_weights_stay_near(bpe, kind, mode, tmp_path):
    model = hybrid_model(kind, len(bpe), hidden_size=64, intermediate_size=64, initializer_range=0.05)
    model.save_pretrained(tmp_path)
    bpe.save_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, quantize=mode)
    out = decoder.generate(PROMPT, exclude="cat", max_new_tokens=8)
    assert out.logprob == pytest.approx(
        rescore(model, bpe(PROMPT)["input_ids"], out.token_ids), rel=0.01 if mode == "int8" else 0.05
    )
    assert bool(session_of(decoder).model.native_pass()) == (kind in NATIVE)
    assert {name: x.shape for name, x in decoder.model.state_dict().items()} == {
        name: x.shape for name, x in model.state_dict().items()
    }
    assert kind != "gpt_oss" or not any("experts" in name for name, _ in decoder.model.named_parameters())
