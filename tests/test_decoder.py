"""The decoder's options and promises, on small random models."""

import collections
import random

import pytest
import torch
from samples import random_request, traces, wordy_model

from neurologic_fast import BanList, Decoder, InputError, LimitError, ModelError, Not
from neurologic_fast.search import fork
from support.judge import find, has, rescore
from support.synthetic import tiny_model

SMALL = {"num_beams": 4, "max_new_tokens": 12}


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "marian"])
@pytest.mark.parametrize("seed", range(5))
def test_plain_search_equals_transformers(bpe, kind, seed):
    rng, model = random.Random(f"{kind} {seed}"), wordy_model(kind, bpe, seed)
    options = {
        "num_beams": (beams := rng.choice([1, 2, 3, 5])),
        "num_return_sequences": rng.randint(1, beams),
        "max_new_tokens": rng.randint(5, 16),
        "min_new_tokens": rng.choice([0, 3]),
        "length_penalty": rng.choice([1.0, 0.2, 2.0, -1.0]),
        "no_repeat_ngram_size": rng.choice([0, 1, 2, 3]),
        "early_stopping": rng.choice([False, True, "never"]),
        "eos_token_id": rng.choice([[0], [0, bpe.convert_tokens_to_ids(".")]]),
    }
    inputs = bpe("the old man the old", return_tensors="pt")
    stock = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
    stock = stock[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
    out = Decoder(model, bpe).generate("the old man the old", **options)
    assert [result.token_ids for result in out.nbest] == [until_end(row, options["eos_token_id"]) for row in stock]


def until_end(tokens, ends):
    return next((tokens[: at + 1] for at, token in enumerate(tokens) if token in ends), tokens)


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"lookahead": "greedy"}, {"lookahead": "sample", "seed": 3}, {"do_sample": True, "seed": 1}],
    ids=str,
)
@pytest.mark.thin(options={})
def test_each_row_of_a_batch_equals_its_solo_run(bpe, kind, options):
    decoder, rng = Decoder(wordy_model(kind, bpe, 0), bpe), random.Random(1)
    requests = [random_request(rng) for _ in range(3)] + [
        {"prompt": "the man"},
        {"prompt": "a", "exclude": [BanList(["the", "a"]), "."]},
        {"prompt": "a " * 30, "include": ["dog", "cat"], "ordered": True},
        {"prompt": "a", "clauses": [["ho", Not("the")]]},
    ]
    options = SMALL | {"lookahead_steps": 2} | options
    for request, result in zip(requests, decoder.generate_batch(requests, **options), strict=True):
        alone = decoder.generate(**request, **options)
        assert result.token_ids == alone.token_ids
        assert result.logprob == pytest.approx(alone.logprob, abs=1e-3)


def test_a_finished_request_leaves_the_batch(bpe):
    decoder = Decoder(wordy_model("gpt2", bpe, 0), bpe)
    requests = [
        {"prompt": "a", "include": "dog", "stop": "dog"},
        {"prompt": "the", "include": ["ha ha ho", "old stone"]},
    ]
    rows = []
    for batch in (requests[:1], requests[1:], requests):
        with decoder.profile() as profile:
            decoder.generate_batch(batch, **SMALL)
        rows.append((profile.rows, profile.steps))
    assert rows[0][1] < rows[1][1]
    assert rows[2][0] == rows[0][0] + rows[1][0]


def test_a_batch_over_the_memory_budget_is_split(tiny):
    requests = [{"prompt": "the " * n, "include": "dog"} for n in range(1, 9)]
    small = Decoder(tiny.model, tiny.tokenizer, max_memory=200_000)
    with small.profile() as profile:
        results = small.generate_batch(requests, **SMALL)
    assert profile.steps > 12
    assert [r.token_ids for r in results] == [r.token_ids for r in tiny.generate_batch(requests, **SMALL)]
    with pytest.raises(LimitError, match="max_memory"):
        small.generate("the", "dog", num_beams=100)


@pytest.mark.parametrize("saving", ["threshold", "rollout cache"])
def test_each_saving_saves_rows_and_changes_nothing(bpe, monkeypatch, saving):
    decoder = Decoder(wordy_model("gpt2", bpe, 1), bpe)

    def run():
        with decoder.profile() as profile:
            out = decoder.generate("the man", ["old stone", "dog", "bridge"], preset="paper", **SMALL)
        return out.token_ids, profile.rows

    tokens, rows = run()
    if saving == "rollout cache":
        monkeypatch.setattr("neurologic_fast.search.lookahead._inherited", lambda *_: None)
    else:
        monkeypatch.setattr(
            "neurologic_fast.search.ranking.Ranking.threshold",
            lambda _, at_least: torch.full_like(at_least, -torch.inf),
        )
    assert run()[0] == tokens
    assert run()[1] > rows


def test_soft_lookahead_approaches_greedy(bpe):
    decoder, estimates = Decoder(wordy_model("gemma", bpe, 2), bpe), []
    for options in [{"lookahead": "greedy"}] + [
        {"lookahead": "soft", "lookahead_temperature": t} for t in (2, 0.3, 1e-4)
    ]:
        _, steps = traces(
            decoder, {"prompt": "the man", "include": "dog"}, {"num_beams": 8, "max_new_tokens": 7, **options}
        )
        estimates.append(steps[0].lookahead.estimate)
    gaps = [float((soft - estimates[0]).abs().mean()) for soft in estimates[1:]]
    assert gaps[0] > gaps[1] > gaps[2] and gaps[2] < 1e-4


def test_a_seed_makes_sampling_repeatable(tiny):
    def texts(**options):
        out = tiny.generate("the", "dog", "cat", do_sample=True, num_return_sequences=3, max_new_tokens=8, **options)
        assert all(has("dog", one.text, "the") and not has("cat", one.text) for one in out.nbest)
        return [one.text for one in out.nbest]

    assert texts(seed=1) == texts(seed=1) != texts(seed=2)
    assert len(set(texts(seed=1))) == 3
    torch.manual_seed(0)
    first, second = texts(), texts()
    torch.manual_seed(0)
    assert texts() == first != second


@pytest.mark.parametrize("lookahead", [None, "greedy"])
def test_top_k_sampling_follows_the_adjusted_distribution(tiny, lookahead):
    ids = tiny.tokenizer("the man")["input_ids"]
    with torch.no_grad():
        top = tiny.model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(4)
        future = tiny.model(torch.tensor([[*ids, token] for token in top.indices])).logits[:, -1].log_softmax(1).amax(1)
    expected = ((top.values + (3 * future if lookahead else 0)) / 0.7).softmax(0)
    options = {"lookahead": lookahead, "lookahead_steps": 1, "lookahead_weight": 3, "top_k": 4, "temperature": 0.7}
    out = tiny.generate("the man", do_sample=True, seed=0, num_return_sequences=1000, max_new_tokens=2, **options)
    counts = collections.Counter(one.token_ids[0] for one in out.nbest)
    assert [counts[token] / 1000 for token in top.indices.tolist()] == pytest.approx(expected.tolist(), abs=0.05)


def test_top_p_leaves_the_likeliest_token(tiny):
    sampled = tiny.generate("the", do_sample=True, top_k=0, top_p=1e-6, max_new_tokens=6)
    assert sampled.token_ids == tiny.generate("the", num_beams=1, max_new_tokens=6).token_ids


@pytest.mark.parametrize("lookahead", ["greedy", "soft", "beam", "sample"])
def test_sampling_works_with_every_lookahead(tiny, lookahead):
    options = {
        "do_sample": True,
        "seed": 5,
        "top_k": 5,
        "lookahead": lookahead,
        "lookahead_steps": 2,
        "max_new_tokens": 7,
    }
    assert tiny.generate("the", **options) == tiny.generate("the", **options)
    assert has("old stone", tiny.generate("the", "old stone", **options).text, "the")


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_the_best_opener_wins(bpe, kind):
    decoder, openers = Decoder(tiny_model(kind, len(bpe)), bpe), ["the man", "a woman", "the old dog"]
    alone = [decoder.generate("ho", "ball", openers=[opener], **SMALL) for opener in openers]
    out = decoder.generate("ho", "ball", openers=openers, **SMALL)
    assert len({result.score for result in alone}) == 3
    best = max(alone, key=lambda result: result.score)
    assert (out.opener, out.token_ids) == (best.opener, best.token_ids)


def test_ordered_and_inflected_phrases(tiny):
    for words in (["dog", "red wine", "ball"], ["ball", "dog", "red wine"]):
        text = tiny.generate("the", words, ordered=True, **SMALL).text
        assert find(words[0], text) < find(words[1], text) < find(words[2], text)
    out = tiny.generate("the", "throw", inflect=True, num_beams=2, max_new_tokens=1)  # each form takes more
    assert out.unmet == [["throw", "threw", "throwing", "thrown", "throws"]]
    with pytest.raises(InputError, match="'cats' holds the banned 'cats'"):
        tiny.generate("the", [["cats"]], "cat", inflect=True, clauses=[[Not("cats")]])


@pytest.mark.parametrize(
    ("request_", "tokens"),
    [
        ({"include": ["red", "man"], "exclude": ["red man", "man red"]}, 1),  # something must stand between them
        ({"include": ["the man the man the man"], "no_repeat_ngram_size": 1}, 0),
        ({"include": ["cats"], "exclude": ["cat"]}, 0),
        ({"include": ["a. man", "dog"], "stop": "."}, 0),
        ({"include": ["old stone", "stone wall"]}, -1),  # they fit only by overlapping
        ({"include": ["dog"], "clauses": [["the", Not("dog")], ["man", Not("the")]]}, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("beams", [1, 4])
def test_phrases_that_just_fit_are_all_met(tiny, request_, tokens, beams):
    budget = tokens + sum(len(tiny.tokenizer(" " + phrase)["input_ids"]) for phrase in request_["include"])
    out = tiny.generate("a", **request_, num_beams=beams, max_new_tokens=budget)
    assert out.satisfied and len(out.token_ids) <= budget
    assert all(has(phrase, out.text) for phrase in request_["include"])
    assert not any(has(phrase, out.text) for phrase in request_.get("exclude", []))
    assert out.logprob == pytest.approx(rescore(tiny.model, tiny.tokenizer("a")["input_ids"], out.token_ids), abs=1e-3)


def test_more_clauses_than_a_word_has_bits(bpe):
    words = [f"{a}{b}" for a in "bcdfghj" for b in "0123456789"]
    decoder = Decoder(tiny_model("gpt2", len(bpe), max_position_embeddings=256), bpe)
    out = decoder.generate("a", words, num_beams=3, max_new_tokens=230)
    assert out.satisfied and all(has(word, out.text) for word in words)


def test_the_search_stops_once_no_beam_can_win(bpe, monkeypatch):
    decoder = Decoder(wordy_model("gpt2", bpe, 0), bpe, "torch")  # whose rule can be patched

    def run():
        with decoder.profile() as profile:
            out = decoder.generate("a", "dog", stop="dog", preset="paper", lookahead=None, early_stopping="never")
        return out, profile.steps

    out, steps = run()
    monkeypatch.setattr(fork, "settled", lambda *arguments: arguments[-1] < 0)
    assert run() == (out, 32) and steps < 16


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_beam": 3}, InputError, "unknown option 'num_beam'. Did you mean 'num_beams'"),
        ({"num_beams": 0}, InputError, "num_beams must be a whole number of 1 or more"),
        ({"max_new_tokens": "9"}, InputError, "max_new_tokens"),
        ({"lookahead": "gready"}, InputError, "lookahead must be one of"),
        ({"preset": "slow"}, InputError, "preset must be"),
        ({"temperature": -1}, InputError, "temperature must be 0 or more"),
        ({"length_penalty": float("nan")}, InputError, "finite"),
        ({"eos_token_id": 9999}, InputError, "token 9999"),
        ({"ordered": "yes"}, InputError, "True or False"),
        ({"min_new_tokens": 9, "max_new_tokens": 3}, InputError, "above max_new_tokens"),
        ({"prompt": 7}, InputError, "prompt must be a string"),
        ({"prompt": "\ud800"}, InputError, "broken character"),
        ({"prompt": [{"role": "user", "content": "hi"}]}, InputError, "no chat template"),
        ({"prompt": "a " * 120}, LimitError, "context of 128"),
        ({"include": [f"w{n}" for n in range(257)]}, LimitError, "clauses is 257; the limit is 256"),
        ({"include": [[f"w{n}" for n in range(2049)]]}, LimitError, "phrases in clauses"),
        ({"include": "x" * 257}, LimitError, "length of a phrase"),
        ({"num_beams": 10**9}, LimitError, "num_beams is"),
        (
            {"num_beams": 1000, "lookahead": "beam", "lookahead_steps": 9},
            LimitError,
            "lookahead_steps x lookahead_width",
        ),
        ({"num_beams": 1000}, LimitError, "candidates in a step"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tiny, arguments, error, message):
    with pytest.raises(error, match=message):
        tiny.generate(**{"prompt": "the"} | arguments)


def test_a_bad_request_of_a_batch_is_numbered(tiny):
    assert tiny.generate_batch([]) == []
    with pytest.raises(InputError, match="request 1: unknown request field 'includes'"):
        tiny.generate_batch([{"prompt": "a"}, {"prompt": "a", "includes": "dog"}])


def test_nan_logits_and_a_missing_model_are_named(tiny, tmp_path):
    tiny.model.transformer.ln_f.bias.data[0] = torch.nan
    for preset in ("fast", "paper"):
        with pytest.raises(ModelError, match="NaN"):
            tiny.generate("the", "dog", preset=preset, **SMALL)
    with pytest.raises(ModelError, match="cannot load the model"):
        Decoder.from_pretrained(tmp_path / "nothing")
