"""Preset "auto": the model's own text where that will do, and text of its length where it will not."""

import re

import pytest
import torch
from samples import wordy_model
from test_real_models import exact

from neurologic_fast import Decoder, Glossary
from neurologic_fast.api.decoder import session_of
from neurologic_fast.search import objectives
from neurologic_fast.strategies import revision
from support.judge import has, repeats, rescore

WEATHER = (
    "translate English to German: The weather is nice. We will send the invoice tomorrow, after the meeting has ended. "
    "Thank you for your patience."
)


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"max_new_tokens": 9}),
        ("gpt2", {"max_length": 14, "repetition_penalty": 1.7, "min_new_tokens": 6}),
        ("llama", {"max_new_tokens": 9, "num_beams": 3, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}),
        ("bart", {"max_length": 9, "min_length": 5, "num_beams": 3, "length_penalty": 2.0, "forced_eos_token_id": 0}),
        ("bart", {"max_length": 8, "num_beams": 2, "early_stopping": True, "forced_bos_token_id": 5}),
    ],
    ids=str,
)
def test_the_models_generation_settings_count_as_in_transformers(bpe, kind, settings):
    model = wordy_model(kind, bpe, 1)
    model.generation_config.update(**{"forced_eos_token_id": None} | settings)
    ids = bpe("the man", return_tensors="pt")["input_ids"]
    stock = model.generate(ids)[0].tolist()
    start = 1 + ("forced_bos_token_id" in settings) if kind == "bart" else ids.shape[1]
    assert Decoder(model, bpe).generate("the man").token_ids == stock[start:]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 3}, {"num_beams": 3}], ids=str)
def test_constraints_that_the_baseline_obeys_cost_and_change_nothing(bpe, options):
    decoder, options = Decoder(wordy_model("gpt2", bpe, 0), bpe), options | {"min_new_tokens": 12}
    with decoder.profile() as alone:
        own = decoder.generate("the man", **options)
    word = max(re.findall(r"[a-z]+", own.text), key=len)[:4]
    with decoder.profile() as constrained:
        out = decoder.generate("the man", word, "zebra", whole_words=False, **options)
    assert (out.token_ids, out.satisfied, constrained.rows) == (own.token_ids, True, alone.rows)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 0}], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.thin(options={})
def test_the_search_after_a_baseline_is_the_same_alone_in_a_batch_and_in_a_stream(bpe, kind, options):
    model, options = wordy_model(kind, bpe, 0), options | {"max_new_tokens": 56}
    decoder = Decoder(model, bpe)
    requests = [{"prompt": "the man", "include": ["red wine", "🦊"]}, {"prompt": "a", "exclude": ["the", "a", "man"]}]
    for request, out in zip(requests, decoder.generate_batch(requests, **options), strict=True):
        assert out.satisfied and out.token_ids == decoder.generate(**request, **options).token_ids
        assert "".join(decoder.stream(**request, **options)) == out.text
        assert out.logprob == pytest.approx(
            rescore(model, bpe(request["prompt"])["input_ids"], out.token_ids), abs=0.01
        )


def test_the_search_after_a_baseline_runs_on_the_kernels(bpe, device):
    model = wordy_model("t5", bpe, 0).to(device)
    request = {"prompt": "the man", "include": "red wine", "max_new_tokens": 6, "num_beams": 2}
    ours, theirs = (Decoder(model, bpe, backend).generate(**request) for backend in ("triton", "torch"))
    assert ours.satisfied and ours.token_ids == theirs.token_ids


def test_results_say_why_they_end_where_they_match_and_what_each_token_cost(gpt2):
    out = gpt2.generate("The man", ["kite", ["beach", "sea"]], stop=".", num_beams=6)
    assert out.finish_reason == "stop"
    assert out.text[slice(*out.matches[0])] == "kite" and out.text[slice(*out.matches[1])] in ("beach", "sea")
    ids = torch.tensor(gpt2.tokenizer("The man")["input_ids"] + out.token_ids)
    expected = gpt2.model(ids[None]).logits[0].log_softmax(1)[1:-1].gather(1, ids[2:, None])[:, 0]
    assert out.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    cut = gpt2.generate("The man", ["dog", "an old stone wall"], max_new_tokens=1, num_beams=4)
    assert cut.finish_reason == "length" and cut.matches[1] is None


def test_a_hint_changes_the_text_but_not_the_meaning_of_logprob(gpt2):
    request = {"prompt": "She", "include": ["umbrella", "rain"], "stop": ".", "num_beams": 12}
    hinted, plain = gpt2.generate(**request), gpt2.generate(**request, hint=False)
    assert plain.token_ids == gpt2.generate(**request, preset="fast").token_ids != hinted.token_ids
    assert exact(gpt2, "She", hinted)


def test_a_translation_keeps_its_sentences(t5):
    own, term = t5.generate(WEATHER), t5.generate(WEATHER, "Faktura")
    assert t5.generate(WEATHER, exclude="Banane").text == own.text
    assert all(has(word, term.text) for word in ("Wetter", "Faktura", "Geduld")) and not has("Rechnung", term.text)


def test_a_ban_leaves_a_copy_alone(smol):
    prompt = chat("Repeat exactly: The Bank of New York Mellon sued the Bank of New York Trust.")
    assert (
        smol.generate(prompt, exclude="delve", max_new_tokens=60).text == smol.generate(prompt, max_new_tokens=60).text
    )


def test_a_reply_is_whole(smol):
    prompt, phrases = chat("Write a short reply to a customer whose order is late."), ["Tuesday", "refund"]
    own, out = smol.generate(prompt), smol.generate(prompt, phrases)
    assert all(has(phrase, out.text) for phrase in phrases) and out.token_ids[-1] == smol.tokenizer.eos_token_id
    assert len(out.token_ids) >= 30 and repeats(out.text) <= repeats(own.text) + 0.02


@pytest.mark.parametrize("obeyed", [False, True])
def test_a_search_that_runs_beside_its_baseline_saves_steps_and_changes_nothing(gpt2, obeyed, monkeypatch):
    decoder, options = gpt2, {"max_new_tokens": 6, "num_beams": 1}
    own = decoder.generate("The old", **options).text
    include = own.split()[:3] if obeyed else ["kite", "sea", "wind"]
    with decoder.profile() as together:
        out = decoder.generate("The old", include, **options)
    assert out.satisfied and (out.text == own) == obeyed
    assert "".join(decoder.stream("The old", include, **options)) == out.text
    monkeypatch.setattr("neurologic_fast.strategies.keywords._BY_CHANCE", 99)
    with decoder.profile() as in_turn:
        assert decoder.generate("The old", include, **options).token_ids == out.token_ids
    assert together.steps == in_turn.steps if obeyed else together.steps < in_turn.steps


def test_the_result_names_its_strategy(bpe):
    decoder = Decoder(wordy_model("gpt2", bpe, 0), bpe)
    asked = [{"max_new_tokens": 48}, {"max_new_tokens": 49}, {"max_new_tokens": 49, "num_beams": 2}, {"preset": "fast"}]
    names = [decoder.generate("the man", "dog", **options).strategy for options in asked]
    assert [*names, decoder.generate("the man").strategy] == ["keywords", "one_pass", "revision", "search", "plain"]


def test_a_bias_that_is_not_earned_changes_nothing(gpt2):
    plain, biased = (gpt2.generate("Two and two make", num_beams=4, bias=bias) for bias in (None, {"zebra": 0.5}))
    assert plain.text == biased.text


def test_a_stop_that_comes_too_early_gives_a_longer_sentence(gpt2):
    out = gpt2.generate("Thank you very much", stop=".", min_new_tokens=20, max_new_tokens=50)
    assert (
        out.finish_reason == "stop" and len(out.token_ids) >= 20 and out.text.count(",") < 4 and not repeats(out.text)
    )


@pytest.mark.parametrize(("count", "passes"), [("two", 1.5), ("{count}", 2.5)])
def test_a_term_takes_the_place_of_the_baselines_word(t5, count, passes):
    """A baseline with <unk> for a brace is searched again."""
    prompt, glossary = f"translate English to German: Move the {count} files to the trash?", {"trash": "Papierkorb"}
    with t5.profile() as alone:
        assert has("Müll", t5.generate(prompt).text)
    with t5.profile() as both:
        out = t5.generate(prompt, glossary=Glossary(glossary))
    assert has("Papierkorb", out.text) and not has("Müll", out.text) and both.steps < passes * alone.steps
    assert exact(t5, prompt, out)


GERMAN = "translate English to German: "
BRIDGE = (
    "summarize: The council met on Monday. It voted to repair the old bridge, which has been closed since the flood. "
    "The work will cost two million pounds. Engineer Maria Lopez said that it would take a year. "
    "Shops near the bridge have lost customers."
)
# rule: the model, the request, and what the text has only with the rule
REVISED = {
    "stray": (
        "t5",
        GERMAN + "My car broke down this morning. I had to take the bus. I will be an hour late.",
        {"include": "Wagen"},
        "heute morgen",
    ),
    "brevity": (
        "t5",
        GERMAN + "The room was clean. The staff were friendly. Only the breakfast was a disappointment.",
        {"include": "Mitarbeiter"},
        "Mitarbeiter, ",
    ),
    "shortest": (
        "t5",
        GERMAN + "It is cold. The children play outside, and their parents drink tea in the kitchen.",
        {"exclude": "Kinder", "max_new_tokens": 14},
        "draußen",
    ),
    "repeat": ("gpt2", "Thank you", {"exclude": "for", "max_new_tokens": 30, "num_beams": 2}, "a long time"),
    "margin of a place": (
        "t5",
        GERMAN + "The meeting was short. We talked about the budget. A decision will follow next week.",
        {"include": ["Besprechung", "Etat"]},
        "Etat-Besprechung",
    ),
    "end bonus": ("t5", GERMAN + "Thank you very much.", {"exclude": ["Dank", "danke"]}, "Wir danken"),
    "quoted source": ("t5", BRIDGE, {"include": "Lopez"}, "Lopez said that it would take a year"),
}


REVISION_RULES = {
    "stray": (revision, "_STRAY_PENALTY", 0.0),
    "brevity": (revision, "_BREVITY_PENALTY", 0.0),
    "shortest": (revision, "_SHORTEST", 0.0),
    "repeat": (revision, "_STRICT", 0.0),
    "margin of a place": (revision, "_NEARLY_AS_LIKELY", 0.0),
    "end bonus": (objectives, "_END_BONUS", 0.0),
    "quoted source": (revision, "_quoted", lambda *_: []),
}


@pytest.mark.parametrize("rule", REVISION_RULES)
def test_each_rule_of_a_revision_changes_the_text_for_which_it_is_there(rule, request, monkeypatch):
    model, prompt, options, wanted = REVISED[rule]
    decoder, options = request.getfixturevalue(model), {"max_new_tokens": 100} | options
    assert wanted in decoder.generate(prompt, **options).text
    monkeypatch.setattr(*REVISION_RULES[rule])
    assert wanted not in decoder.generate(prompt, **options).text


def test_an_inflected_term_takes_only_a_short_ending(t5):
    prompt = "translate English to German: Your subscription ends on %1$s and costs %2$d euros."
    out = t5.generate(prompt, glossary=Glossary({"subscription": "Abo"}), inflect=True)
    assert out.satisfied and out.text[slice(*out.matches[0])] in ("Abo", "Abos")


@pytest.mark.parametrize("change", [{"exclude": "Rechnung"}, {"include": "senden"}], ids=str)
def test_only_the_sentences_that_have_to_change_are_searched_again(t5, change):
    prompt = "translate English to German: Prices rose by five percent in March. Analysts had expected less. "
    prompt += "The company will send the invoice tomorrow."
    with t5.profile() as alone:
        own = t5.generate(prompt)
    with t5.profile() as revised:
        out = t5.generate(prompt, **change)
    assert out.satisfied and out.text != own.text and out.text.split(",")[0] == own.text.split(",")[0]
    assert revised.steps < 1.8 * alone.steps


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_no_prompt_is_prefilled_twice(bpe, kind, monkeypatch):
    decoder, prefilled = Decoder(wordy_model(kind, bpe, 0), bpe), []
    runner, family = session_of(decoder).engine.runner, session_of(decoder).model
    for owner, name in ((runner, "_prefill"), (family, "encode")):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda ids, *more, work=work: prefilled.extend(ids) or work(ids, *more))
    prompt = "the old man " * 9
    assert decoder.generate(prompt, "🦊", max_new_tokens=9, hint=False).satisfied
    assert 0 <= len(bpe(prompt)["input_ids"]) - len(prefilled) <= 1
