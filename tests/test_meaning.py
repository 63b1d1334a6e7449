"""Constraints mean what their user means, in decoded text."""

import re

import pytest
from samples import wordy_model

from neurologic_fast import AtLeast, BanList, Decoder, Glossary, Not, Pattern
from support.judge import count, has, rescore
from support.synthetic import WORDS

GERMAN = "translate English to German: "
SHORT = {"max_new_tokens": 12, "num_beams": 2}


@pytest.mark.parametrize("preset", ["auto", "fast"])
@pytest.mark.parametrize(
    ("prompt", "ban", "leak"),
    [
        ("Wow! Great! Amazing! I love my family! I love my", "!", "!"),
        ("Well... I mean... you know... I'm sorry... I'm", "...", r"\.\.\.|…"),
        ("The men—all of them—had left. The women—all of", "—", "—"),
        ("One\nTwo\nThree", "\n", r"[\n\r]"),
        ('She said, "I really', "don’t", "don['’]t"),
        ("The old bridge was first opened in the year", Pattern("*1*"), "1"),
        ("red wine, red  wine, red  wine, red  wine, ", "red wine", r"(?i)\bred\s+wine\b"),
    ],
    ids=repr,
)
@pytest.mark.thin(preset="auto")
def test_a_ban_on_what_the_model_wants_to_write(gpt2, prompt, ban, leak, preset):
    assert re.search(leak, gpt2.generate(prompt, max_new_tokens=12).text)
    out = gpt2.generate(prompt, exclude=ban, preset=preset, **SHORT)
    assert out.satisfied and not re.search(leak, out.text)


def test_marks_and_line_breaks_can_be_required(gpt2):
    out = gpt2.generate("I love it", ["!", "\n", "🦊"], **SHORT)
    assert all(mark in out.text for mark in "!\n🦊")


def test_the_model_picks_a_patterns_endings(t5):
    out = t5.generate(GERMAN + "We spoke with the new employee.", Pattern("neue* Mitarbeiter*"))
    assert "dem neuen Mitarbeiter" in out.text
    out = t5.generate(GERMAN + "We spoke with the new employee.", Pattern("jung* Mitarbeiter*"))
    assert "dem jungen Mitarbeiter" in out.text


def test_a_star_in_a_plain_string_is_literal(tiny):
    assert "do*" in tiny.generate("the", "do*", **SHORT).text


@pytest.mark.parametrize("preset", ["auto", "fast", "paper"])
def test_at_least(tiny, preset):
    out = tiny.generate("the", [AtLeast(3, ["dog", "red wine"]), "ho"], preset=preset, **SHORT)
    assert count(["dog", "red wine"], out.text, "the") >= 3 and out.satisfied


def test_a_bias_is_for_whole_phrases_does_not_loop_and_stays_out_of_logprob(gpt2):
    prompt, options = "We run all our services on", {"max_new_tokens": 24, "num_beams": 4}
    assert not has("Kubernetes", gpt2.generate(prompt, **options).text)
    out = gpt2.generate(prompt, bias={"Kubernetes": 40.0}, **options)
    assert 1 <= count(["Kubernetes"], out.text) == out.text.count("Kuber") <= 2
    assert out.logprob == pytest.approx(
        rescore(gpt2.model, gpt2.tokenizer(prompt)["input_ids"], out.token_ids), abs=0.01
    )
    assert has("our", gpt2.generate(prompt, **options).text)
    assert not has("our", gpt2.generate(prompt, bias={"our": -30.0}, **options).text)


@pytest.mark.parametrize("preset", ["auto", "fast"])
def test_a_request_that_fits_by_a_longer_alternative(gpt2, preset):
    formula = {"include": [["cat", "hippopotamus"], "dog"], "clauses": [[Not("cat"), Not("dog")]], "preset": preset}
    needed = len(gpt2.tokenizer(" hippopotamus dog")["input_ids"])
    assert gpt2.generate("The", **formula, max_new_tokens=needed, num_beams=4).satisfied
    assert not gpt2.generate("The", **formula, max_new_tokens=2, num_beams=4).satisfied


@pytest.mark.parametrize("preset", ["auto", "fast"])
@pytest.mark.parametrize("tokens", [4, 5])
def test_no_text_ends_in_half_a_character(gpt2, preset, tokens):
    text = gpt2.generate("🦊🦊🦊🦊🦊🦊", stop=".", max_new_tokens=tokens, num_beams=4, preset=preset).text
    assert text and "\ufffd" not in text


def test_a_steps_rows_and_candidates_do_not_grow_with_many_clauses(bpe):
    decoder = Decoder(wordy_model("llama", bpe, 0), bpe)
    decoder.model.config.max_position_embeddings = 1024
    phrases = [a + b for a in WORDS[:12] for b in WORDS[:12]][:128]
    with decoder.profile() as profile:
        out = decoder.generate("the", phrases, max_new_tokens=600, num_beams=2, preset="fast")
    assert all(has(phrase, out.text) for phrase in phrases) and profile.rows <= 2 * 601


def translated(t5, source, terms, **options):
    return t5.generate(GERMAN + source, glossary=Glossary(terms), **options)


def test_an_inflected_source_word_triggers_its_term(t5):
    source, terms = "Please send the invoices today.", {"invoice": "Faktur"}
    assert translated(t5, source, terms).terms == []
    out = translated(t5, source, terms, inflect=True)
    assert re.search(r"\bFaktur\w*", out.text) and "Rechnung" not in out.text and out.terms[0].source == "invoice"


def test_a_term_that_occurs_twice_is_required_twice(t5):
    out = translated(t5, "The car is red, but the other car is blue.", {"car": "Kraftwagen"})
    assert out.text.count("Kraftwagen") == 2 == out.terms[0].occurrences and "Auto" not in out.text


def test_capitals_in_terms(t5):
    assert "EDV" not in translated(t5, "It is raining today.", {"IT": "EDV"}).text
    assert "EDV" in translated(t5, "Our IT is slow.", {"IT": "EDV"}).text
    assert "SmartPhone" in translated(t5, "My smartphone is broken.", {"smartphone": "SmartPhone"}).text


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        ("The power supply chain is fragile.", ["power supply"]),
        ("A supply chain, and a Power\xa0Supply.", ["supply chain", "power supply"]),
        ("The supply chain manager", ["chain manager"]),
        ("US prices help us.", ["US"]),
        ("Tell us.", []),
    ],
)
def test_of_two_overlapping_terms_the_longer_counts_or_else_the_first(text, sources):
    glossary = Glossary(dict.fromkeys(["supply chain", "power supply", "chain manager", "US"], "x"))
    assert [term.source for term in glossary.terms(text)] == sources


def test_a_glossary_file_in_python(t5, tmp_path):
    (tmp_path / "terms.csv").write_text("source,target\ninvoice,Faktura\nGerman,Unsinn\n", encoding="utf-8")
    out = t5.generate(GERMAN + "We sent the invoice.", glossary=Glossary.load(tmp_path / "terms.csv"))
    assert [term.source for term in out.terms] == ["invoice"] and has("Faktura", out.text)


@pytest.mark.parametrize(("banned", "longer"), [("cat", "catch"), (Pattern("*s"), "STRASSE")], ids=repr)
def test_an_alternative_may_pass_through_a_banned_one(tiny, banned, longer):
    assert has(longer, tiny.generate("the", [[banned, longer]], [banned], **SHORT).text)


def test_a_separator_is_a_line_break():
    assert BanList(["\n"]).find("a\x1db") == "\n"
