"""No prompt or earlier turn is prefilled twice, and that changes no result."""

import random

import pytest
import torch
from samples import wordy_model
from tape import Queue, queued
from test_engine import assert_empty, same

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime import prefix_cache
from neurologic_fast.runtime.prefix_cache import SHORTEST, PrefixCache
from support.judge import rescore
from support.synthetic import WORDS, tiny_model

SHORT = {"max_new_tokens": 6, "min_new_tokens": 6}


def words(seed, n):
    return " ".join(random.Random(seed).choices(WORDS[:10], k=n))


def run(decoder, prompt, **request):
    """The result, and how many tokens were cached. A list of token ids stands in for the tokenized prompt."""
    session = session_of(decoder)
    parsed = session.parse({"prompt": prompt if isinstance(prompt, str) else "a"}, SHORT | request)
    if not isinstance(prompt, str):
        parsed = parsed._replace(tasks=[task._replace(prompt=prompt) for task in parsed.tasks])
    ((_, handle),) = session.outcomes([parsed])
    return handle.result(), handle.cached_tokens


def test_the_tree_gives_back_what_it_was_given(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_NODE_TOKENS", 7)
    rng, cache, seen = random.Random(0), PrefixCache(), [()]

    def layers(tokens):  # each value depends on all tokens up to its own
        values = torch.tensor([hash(tokens[: at + 1]) % 9973 for at in range(len(tokens))]).float()[:, None]
        return [values.repeat(1, 2), -values.repeat(1, 3)]

    for _ in range(300):
        cache.resize(room := rng.choice([40, 200, 200, 200]))
        old = rng.choice(seen[-8:])
        tokens = (*old[: rng.randint(len(old) // 2, len(old))], *rng.choices(range(2), k=rng.randint(1, 20)))
        right, start = layers(tokens), rng.randint(0, len(tokens) // 2)
        ours = [torch.zeros_like(one) for one in right]
        known = cache.restore(tokens, start, lambda a, b, ours=ours: [one[a:b] for one in ours])
        assert all(
            a[start:known].equal(b[start:known]) and not a[known:].any() for a, b in zip(ours, right, strict=True)
        )
        cache.store(tokens, lambda a, b, right=right: [one[a:b] for one in right])
        known = cache.restore(tokens, 0, lambda a, b, ours=ours: [one[a:b] for one in ours])
        assert known == min(len(tokens), room) * (len(tokens) >= SHORTEST)
        assert cache.tokens == sum(len(node.kv) for node in cache._nodes.values()) <= room
        seen.append(tokens)


@pytest.mark.parametrize(("kind", "backend", "late"), [("llama", "auto", False), ("gemma2", "torch", True)])
def test_a_shared_start_is_prefilled_once(bpe, kind, backend, late):
    model, system = tiny_model(kind, len(bpe), sliding_window=20), words(0, 60)
    decoder = queued(Decoder(model, bpe, backend), Queue()) if late else Decoder(model, bpe, backend)
    assert run(decoder, system + " red")[1] == 0
    fresh = Decoder(model, bpe, backend)
    for request in ({}, {"exclude": "the"}, {"include": "dog", "num_beams": 3}, {"do_sample": True, "seed": 1}):
        prompt = f"{system} river {words(len(str(request)), 3)}"
        session_of(fresh).engine.runner.pool.cache.clear()
        (out, cached), (alone, none) = run(decoder, prompt, **request), run(fresh, prompt, **request)
        same(out, alone)
        assert cached >= len(bpe(system)["input_ids"]) and none == 0
    assert_empty(session_of(decoder).engine)


def test_the_requests_of_a_batch_share_a_start(tiny):
    prompts = [f"{words(0, 70)} {word} a" for word in WORDS[:6]]
    with tiny.profile() as profile:
        outs = tiny.generate_batch([{"prompt": prompt} for prompt in prompts], **SHORT)
    assert profile.rows < len(tiny.tokenizer(prompts[0])["input_ids"]) + 6 * 12
    same(outs[-1], Decoder(tiny.model, tiny.tokenizer).generate(prompts[-1], **SHORT))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("options", [{}, {"exclude": "the"}, {"exclude": "the", "hint": "Say it."}], ids=str)
def test_a_reply_is_not_prefilled_in_the_next_turn(bpe, options, late):
    model, prompt = wordy_model("llama", bpe, 0), words(1, 20)
    decoder = queued(Decoder(model, bpe), Queue()) if late else Decoder(model, bpe)
    longer = {"prompt": "a dog", "min_new_tokens": 20, "max_new_tokens": 20}  # it takes the slots that come free
    session = session_of(decoder)
    first, _ = session.run([session.parse({"prompt": prompt}, SHORT | options), session.parse({}, longer)])
    history = bpe(prompt)["input_ids"] + first.token_ids
    out, cached = run(decoder, [*history, 5, 6], preset="fast")
    assert cached == len(history) - 1
    same(out, run(Decoder(model, bpe), [*history, 5, 6], preset="fast")[0])


def test_it_evicts_the_oldest_within_max_memory(bpe):
    decoder = Decoder(tiny_model("llama", len(bpe)), bpe, max_memory=120_000)
    runner = session_of(decoder).engine.runner
    for seed in range(12):
        assert run(decoder, words(seed, 50))[1] == 0 and run(decoder, words(0, 50))[1] >= 49
        assert (runner.pool.cache.tokens + runner.pool.size) * runner.model.slot_bytes <= 120_000
    assert run(decoder, words(1, 50))[1] == 0


@pytest.mark.parametrize("change", ["step", "data", "hook", "row"])
def test_it_is_dropped_when_the_model_changes(tiny, change):
    prompt, layer = words(0, 40), tiny.model.transformer.h[0].mlp.c_fc
    before, _ = run(tiny, prompt)
    if change == "hook":
        scale = [1.0]
        layer.register_forward_hook(lambda _, __, out: out * scale[0])
        run(tiny, prompt)
        scale[0] = -1.0
    elif change == "row":
        tiny.model.transformer.wte.weight.data[tiny.tokenizer(prompt)["input_ids"][20], 5] += 9
    else:
        with torch.no_grad():
            (layer.weight.data if change == "data" else layer.weight).neg_()
    out, cached = run(tiny, prompt)
    assert cached == 0 and out.logprob != pytest.approx(before.logprob, abs=1e-2)
    same(out, run(Decoder(tiny.model, tiny.tokenizer), prompt)[0])


def test_a_decoder_follows_the_active_adapter(bpe):
    import peft

    config = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny_model("llama", len(bpe)), peft.LoraConfig(**config))
    model.add_adapter("other", peft.LoraConfig(**config))
    decoder, prompt = Decoder(model.eval(), bpe), words(0, 30)

    def logprob():
        out, cached = run(decoder, prompt)
        assert out.logprob == pytest.approx(rescore(model, bpe(prompt)["input_ids"], out.token_ids), abs=1e-3)
        assert cached == 0 and run(decoder, prompt)[1] > 0
        return round(out.logprob, 2)

    first = logprob()
    model.set_adapter("other")
    second = logprob()
    with model.disable_adapter():
        none = logprob()
    assert logprob() == second and len({first, second, none}) == 3
