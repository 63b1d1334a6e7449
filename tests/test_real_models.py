"""Faults reported against other constrained decoders, on pretrained models."""

import itertools

import pytest
import torch
from samples import traces

from neurologic_fast import BanList, ConstraintError, Constraints, Matcher
from support.judge import find, has, rescore

USUAL = {"num_beams": 4, "max_new_tokens": 24}
LANTERN = [{"role": "user", "content": "Write one sentence about a lantern."}]
HOUSE = "translate English to German: The house is small."


def prompt_ids(decoder, prompt):
    if not isinstance(prompt, str):
        prompt = decoder.tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    return decoder.tokenizer(prompt)["input_ids"]


def exact(decoder, prompt, out):
    return out.logprob == pytest.approx(rescore(decoder.model, prompt_ids(decoder, prompt), out.token_ids), abs=0.01)


@pytest.mark.parametrize("lookahead", ["greedy", "soft", "beam", "sample"])
@pytest.mark.parametrize(
    ("name", "prompt", "word"), [("gpt2", "The man", "kite"), ("smol", LANTERN, "storm"), ("t5", HOUSE, "Gebäude")]
)
@pytest.mark.thin
def test_every_lookahead_on_every_model(request, name, prompt, word, lookahead):
    decoder = request.getfixturevalue(name)
    options = {"num_beams": 2, "max_new_tokens": 7, "lookahead_steps": 2, "lookahead_width": 2, "seed": 0}
    out = decoder.generate(prompt, word, ["the", "Haus"], preset="paper", lookahead=lookahead, **options)
    assert out.satisfied and has(word, out.text) and not has("the", out.text) and not has("Haus", out.text)
    assert exact(decoder, prompt, out)


@pytest.mark.parametrize(("name", "prompt"), [("gpt2", "The man"), ("t5", HOUSE)])
def test_plain_search_equals_transformers(request, name, prompt):
    decoder = request.getfixturevalue(name)
    options = {"num_beams": 3, "max_new_tokens": 12, "length_penalty": 1.0, "no_repeat_ngram_size": 2}
    stock = decoder.model.generate(**decoder.tokenizer(prompt, return_tensors="pt"), **options)[0].tolist()
    assert decoder.generate(prompt, **options).token_ids == stock[1 if name == "t5" else 2 :]


def test_keywords_do_not_drift_with_the_length_limit(gpt2):
    phrases, places = ["an old fishing boat", "storm"], []
    for limit in (20, 40, 60):
        out = gpt2.generate("The harbour was quiet until", phrases, stop=".", num_beams=4, max_new_tokens=limit)
        places.append([find(phrase, out.text) for phrase in phrases])
        assert None not in places[-1] and out.text.endswith(".")
    assert places[0] == places[1] == places[2]


def test_a_rare_word_of_several_tokens_is_not_left_to_the_limit(gpt2):
    out = gpt2.generate("The man", ["frisbee", ["catch", "caught"]], stop=".", num_beams=12)
    assert has("frisbee", out.text) and out.text.endswith(".") and len(out.token_ids) < 24


@pytest.mark.parametrize(
    ("source", "term"),
    [
        ("As a generator, we sell power to the town.", "Stromerzeuger"),  # left to the limit without a clause reward
        ("Nobody knows how long the ceasefire will hold.", "Feuerpause"),  # followed by a loop at length penalty 0.6
    ],
)
def test_an_unlikely_term_does_not_make_a_translation_ramble(t5, source, term):
    out = t5.generate("translate English to German: " + source, [term])
    assert has(term, out.text) and len(out.token_ids) < 24


def test_a_longer_word_meets_nothing_and_a_form_may_be_a_prefix_of_another(gpt2):
    include = [["cat", "cats"], ["pet", "pets", "petting"], ["couch"]]
    out = gpt2.generate("The man", include, **USUAL)
    assert all(any(has(form, out.text) for form in clause) for clause in include)
    matcher = Matcher(Constraints(gpt2.tokenizer, include))
    for text, met in [(" caters petite", [False, False, False]), (" petting cats", [True, True, False])]:
        state = matcher.start([[]])
        for token in prompt_ids(gpt2, text):
            state = matcher.advance(state, torch.tensor([[[token]]])).state
        assert state.met[0, 0].tolist() == met


def test_the_prompt_meets_and_breaks_nothing(smol):
    out = smol.generate(LANTERN, "lantern", "sentence", **USUAL)
    assert out.satisfied and has("lantern", out.text) and not has("sentence", out.text)


def test_state_survives_beams_that_swap(gpt2):
    bans = ["New York", "Los Angeles"]
    options = {"num_beams": 8, "max_new_tokens": 12, "num_return_sequences": 8}
    out, steps = traces(gpt2, {"prompt": "He moved to", "exclude": bans}, options)
    matcher, swaps, outs = Matcher(Constraints(gpt2.tokenizer, exclude=bans)), [], out.nbest
    for state, candidates, *_, columns in steps:
        again = matcher.start([prompt_ids(gpt2, "He moved to")]).select(torch.zeros(1, 8, dtype=torch.int64))
        for tokens in state.beams.tokens[..., : int(state.length)].unbind(2):
            again = matcher.advance(again, tokens[..., None]).state
        alive = state.beams.alive
        assert all(torch.equal(a[alive], b[alive]) for a, b in zip(again, state.beams.match[: len(again)], strict=True))
        swaps.append((columns[0] // (candidates.token.shape[1] // 8)).tolist() != list(range(8)))
    assert len(outs) == 8 and sum(swaps) > 3
    assert not any(has(ban, out.text) for ban in bans for out in outs)
    free = gpt2.generate("He moved to", num_beams=8, max_new_tokens=4, num_return_sequences=8).nbest
    assert any(has(ban, out.text) for ban in bans for out in free)


def test_no_split_or_case_evades_a_ban(gpt2):
    prompt, matcher = "The United States of", Matcher(Constraints(gpt2.tokenizer, exclude="America"))

    def blocked(ids):
        state = matcher.start([prompt_ids(gpt2, prompt)])
        for token in ids[:-1]:
            state = matcher.advance(state, torch.tensor([[[token]]])).state
        return bool(matcher.banned(state)[0, 0, ids[-1]])

    assert blocked([2253]) and blocked([33391, 3970]) and blocked(prompt_ids(gpt2, " AMERICA"))
    assert not blocked(prompt_ids(gpt2, " American"))
    assert not has("America", gpt2.generate(prompt, exclude="America", **USUAL).text)


def test_special_tokens_stay_out_of_phrases(t5):
    assert has("Haus", t5.generate(HOUSE, **USUAL).text)
    assert not has("Haus", t5.generate(HOUSE, exclude="Haus", **USUAL).text)
    out = t5.generate(HOUSE, "Gebäude", **USUAL)
    assert out.text == t5.tokenizer.decode(out.token_ids, skip_special_tokens=True) == "Das Gebäude ist klein."


def test_no_way_out(gpt2):
    with pytest.raises(ConstraintError, match=r"'red wine'.*'wine'"):
        gpt2.generate("The man", "red wine", "wine")
    out = gpt2.generate("The man", "ate five big red apples", num_beams=4, max_new_tokens=2)
    assert not out.satisfied and out.unmet == [["ate five big red apples"]] and exact(gpt2, "The man", out)


def test_an_unspellable_phrase_is_an_early_error(t5):
    with t5.profile() as profile, pytest.raises(ConstraintError, match="cannot spell 'Łódź'"):
        t5.generate(HOUSE, "Łódź")
    assert profile.rows == 0
    matcher = Matcher(Constraints(t5.tokenizer, "unk", whole_words=False))
    assert not matcher.advance(matcher.start([[0]]), torch.tensor([[[t5.tokenizer.unk_token_id]]])).satisfied


def test_characters_that_span_tokens(gpt2):
    out = gpt2.generate("The sign read", ["東京", "🦊"], **USUAL)
    assert out.satisfied and "東京" in out.text and "🦊" in out.text and "\ufffd" not in out.text
    assert gpt2.generate("私は", "東京", num_beams=4, max_new_tokens=len(prompt_ids(gpt2, "東京"))).text == "東京"


def test_n_best_is_distinct_and_exactly_scored(gpt2):
    outs = gpt2.generate("She poured a cup", "of", num_beams=4, max_new_tokens=4, num_return_sequences=6).nbest
    assert len({out.text for out in outs}) == 6
    assert all(has("of", out.text) and exact(gpt2, "She poured a cup", out) for out in outs)


@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_a_batch_changes_no_row(request, name):
    decoder = request.getfixturevalue(name)
    requests = [
        {"prompt": "It" + " rained and rained," * 10, "include": "umbrella"},
        {"prompt": "The", "include": "glacier", "exclude": "a"},
    ]
    options = {"num_beams": 4, "max_new_tokens": 12, "length_penalty": 2}
    solo = [decoder.generate(**one, **options).token_ids for one in requests]
    assert [out.token_ids for out in decoder.generate_batch(requests, **options)] == solo


def test_several_end_ids(smol):
    out = smol.generate(LANTERN, "glacier", eos_token_id=[0, 2], stop=".", num_beams=2, max_new_tokens=24)
    assert has("glacier", out.text) and not {0, 2} & set(out.token_ids[:-1]) and "." not in out.text.rstrip('."')


@pytest.mark.parametrize("options", [{}, {"include": "Gebäude", "lookahead": "soft", "lookahead_steps": 2}], ids=str)
def test_logits_wider_than_the_tokenizer(t5, options):
    def lift(module, inputs, logits):
        return logits.index_fill(-1, torch.tensor([32_110]), 50.0)

    with t5.model.lm_head.register_forward_hook(lift):
        out = t5.generate(HOUSE, num_beams=4, max_new_tokens=8, **options)
    assert max(out.token_ids) < 32_100 and out.logprob < -40


@pytest.mark.parametrize("size", [10, 2000, 10_000])
def test_a_long_ban_list_is_compiled_once_and_reused(gpt2, t5, size):
    words = (word[1:] for word in gpt2.tokenizer.convert_ids_to_tokens(range(256, 50_000)) if word[0] == "Ġ")
    phrases = list(itertools.islice(filter(str.isalpha, words), size))
    bans = BanList(phrases)
    for decoder, prompt in ((gpt2, "The man"), (gpt2, "We"), (t5, HOUSE)):
        out = decoder.generate(prompt, exclude=bans, num_beams=4, max_new_tokens=8)
        assert out.token_ids and not any(has(p, out.text, ban=True) for p in phrases if p.lower() in out.text.lower())
    table = Constraints(gpt2.tokenizer, exclude=bans).__wrapped__.long_bans[0].automaton.trie(torch.device("cpu")).edges
    assert table.data_ptr() == bans.__wrapped__.automaton.edges.ctypes.data
