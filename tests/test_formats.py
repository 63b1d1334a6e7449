"""Regexes, counts, formats, word lists and kept spans, through every front end."""

import json
import random
import re
import string

import jsonschema
import pydantic
import pytest
import torch
from samples import wordy_model

from neurologic_fast import (
    AtLeast,
    AtMost,
    BanList,
    BitmaskMatcher,
    ConstraintError,
    ConstraintProcessor,
    Constraints,
    Decoder,
    Forest,
    InputError,
    LimitError,
    Matcher,
    Not,
    Pattern,
    Regex,
    WordList,
    apply_token_bitmask,
    custom_generate,
)
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.hints import hint_for
from neurologic_fast.constraints.lazy.nfa import Nfa
from neurologic_fast.constraints.lazy.prose import Sentences
from neurologic_fast.constraints.lazy.regex import RegexAutomaton
from neurologic_fast.integrations.cli import main
from support import format_judge
from support.judge import has
from support.synthetic import tiny_model

PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "nickname": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
WAYS = [{}, {"do_sample": True, "seed": 1}, {"num_beams": 2}, {"preset": "paper", "num_beams": 2, "lookahead_steps": 1}]
GERMAN = "translate English to German: "


@pytest.fixture(scope="module")
def wordy(bpe):
    return Decoder(wordy_model("gpt2", bpe, 0), bpe)


def chat(text):
    return [{"role": "user", "content": text}]


def accepts(tokenizer, text, **constraints):
    matcher = BitmaskMatcher(Constraints(tokenizer, **constraints))
    return all(map(matcher.accept_token, tokenizer(text)["input_ids"])) and matcher.is_satisfied()


@pytest.mark.parametrize(
    "expression",
    [
        r"\d+",
        "a+?b?",
        r"\bab?\b",
        "(?i)A|b a",
        r"(?m)^a.*$",
        r"a$",
        r"(?<!a)b(?=1)",
        "a.*b|a",
        r"[^a]{2,3}",
        r"\Ba\Z",
        "a{2}+",
        "a*+[ab]",
        "a{1,2}+a",
    ],
)
def test_a_regex_counts_what_re_finds(expression):
    rng, counting, whole = random.Random(0), RegexAutomaton(Nfa(expression)), RegexAutomaton(Nfa(expression, True))
    for text in ("".join(rng.choices("aab 1\nA", k=rng.randrange(10))) for _ in range(400)):
        assert counting.count(text) == len(re.findall(expression, text)), text
        assert Nfa(expression).spans(text) == [one.span() for one in re.finditer(expression, text)], text
        assert (whole.count(text) == 1) == bool(re.fullmatch(expression, text)), text


@pytest.mark.parametrize(
    ("text", "n"),
    [
        ("", 0),
        ("Hi", 1),
        ("Dr. Lee paid 3.50. Fine", 2),
        ('"Go!" he said... Why?\n', 3),
        ("好。对", 2),
        ("e.g. this", 1),
        ("B. dog. .B. dog", 3),
        ("P.S. The U.S. and J. Lee. So do I. Go", 3),
    ],
)
def test_sentences(text, n):
    assert Sentences(()).count(text) == len(format_judge.sentences(text)) == n


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"include": [Regex(r"(a)\1")]}, "backreference"),
        ({"exclude": [Regex("a(?=bc)")]}, "lookahead"),
        ({"include": [Regex("a*")]}, "empty string"),
        ({"exclude": [Regex("(a")]}, "malformed"),
        ({"include": [Regex("(a{999}){999}")]}, "size of the regex"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "a", "grammar": 'start: "a"'}, "regex and grammar"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json_schema": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"title": "x" * 300_000}}, "length of json_schema"),
        ({"json_schema": 5}, "must be a dict"),
        ({"json_schema": {"type": "integer"}, "include": "cat"}, "no string"),
        ({"regex": r"\d+", "include": "cat"}, "cat.*regex"),
        ({"regex": r"\d+", "starts_with": "a"}, "starts_with.*regex"),
        ({"min_words": 9, "max_words": 3}, "min_words=9; max_words=3"),
        ({"min_sentences": 4, "max_words": 3}, "min_sentences=4"),
        ({"max_words": 0}, "max_words must be"),
        ({"max_words": 2, "include": ["cat", "dog", "red wine"]}, "4 words"),
        ({"include": [AtLeast(3, "cat"), AtMost(2, "cat")]}, "AtLeast.*AtMost"),
        ({"include": [Regex("a+")], "exclude": [Regex("a+")]}, "its ban"),
        ({"include": "dog", "exclude": [Regex("(?i)o")]}, "dog.*ban"),
        ({"ends_with": "the dog.", "exclude": "dog"}, "ends_with.*dog"),
        ({"include": "dog", "only_words": ["cat"]}, "dog.*only_words"),
        ({"only_words": ["..."]}, "no word"),
        ({"include": [AtMost(-1, "cat")]}, "0 or more"),
        ({"max_words": 3, "forest": Forest.parse('S -> "a"')}, "max_words=3 does not go with a forest"),
        ({"keep": [Pattern("a*")]}, "keep takes"),
    ],
)
def test_refusals_name_their_cause(wordy, request_, cause):
    with wordy.profile() as profile, pytest.raises(InputError, match=cause):
        wordy.generate("the", **request_)
    assert not profile.rows


def test_a_request_without_them_is_dense(wordy):
    request = {"prompt": "the {x}", "include": [AtLeast(2, "cat"), Pattern("d*g")], "exclude": "man", "min_words": 0}
    assert session_of(wordy).parse(request, {}).program.traits.dense


def test_patterns_do_not_multiply_each_others_states(wordy):
    bans = [Pattern(f"{a}*{b}") for a in "tmdcrpwobs" for b in string.ascii_lowercase][:256]
    for exclude in (bans, bans[::21]):
        out = wordy.generate("the", [Pattern("*a*e*")], exclude, max_new_tokens=12, num_beams=2)
        assert out.satisfied and has(Pattern("*a*e*"), out.text, "e")
        assert not any(has(ban, out.text, "e") for ban in exclude)
    wanted = [Pattern(f"*{a}*{b}*") for a, b in zip("acdemnoprstw", "tacdemnoprsa", strict=True)]
    out = wordy.generate("the", wanted, max_new_tokens=64)
    assert out.satisfied and all(
        has(one, out.text[slice(*span)]) for one, span in zip(wanted, out.matches, strict=True)
    )


def test_a_ban_list_holds_regexes():
    bans = BanList(["dog", Regex(r"\d{3}")])
    assert (bans.find("a 1234"), bans.find("a dog"), bans.find("a 12")) == (Regex(r"\d{3}"), "dog", None)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_regex_stands_wherever_a_phrase_may(wordy, way):
    include = ["wine", Regex(r"\d+ ?kg"), "dog", AtMost(0, Regex("[A-Z]"))]
    request = {"include": include, "clauses": [[Not(Regex("kg")), "river"]], "ordered": True, "stop": "."}
    out = wordy.generate("the", **request, bias={Regex("q"): -9.0}, max_new_tokens=24, **way)
    assert out.satisfied and not format_judge.broken(request, out.text, "the")
    wine, weight, dog, maximum, _ = out.matches
    assert wine[1] < weight[1] < dog[1] and maximum is None and re.fullmatch(r"\d+ ?kg", out.text[slice(*weight)])


def test_phrases_are_matched_in_the_values_of_json(bpe):
    def keeps(text, **constraints):
        return accepts(bpe, text, json_schema={"type": "object"}, **constraints)

    assert keeps('{"pet": "cat\\nhotdog"}', exclude="dog") and keeps('{"a": "red", "b": "wine"}', exclude="red wine")
    assert not keeps('{"a": "cat\\ndog"}', exclude="dog") and not keeps('{"a": ["x\\tdog"]}', exclude=[Regex(r"\sd")])
    assert keeps('{"a b c": "d"}', max_words=1) and not keeps('{"a": "b", "c": "d"}', max_words=1)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_format_is_closed_before_the_limit(wordy, way):
    class Pet(pydantic.BaseModel):
        name: str
        age: int

    shortest = len(wordy.tokenizer('{"name":"","age":0}')["input_ids"])
    for limit, schema, unmet in ((shortest, PET, [['a "cat"']]), (shortest + 12, Pet, [])):
        out = wordy.generate("the", ['a "cat"'], "dog", json_schema=schema, max_new_tokens=limit, **way)
        jsonschema.validate(json.loads(out.text), PET)
        assert out.unmet == unmet
    assert out.text[slice(*out.matches[0])].lower() == 'a \\"cat\\"'
    out = wordy.generate("the", json_schema=PET, max_new_tokens=shortest - 1, **way)
    assert not out.satisfied and "json_schema" in out.unmet[0] and "max_new_tokens" in out.unmet[0]


@pytest.mark.parametrize("limit", range(24, 44, 4))
def test_a_text_never_goes_back_to_one_exit_twice(bpe, limit):
    """A string that is cut before its phrase runs into the limit again."""
    decoder, schema = Decoder(tiny_model("gpt2", len(bpe)), bpe), PET | {"additionalProperties": False}
    session = session_of(decoder)
    handle = session.engine.add(
        session.parse({"prompt": "the", "include": "dog", "json_schema": schema}, {"max_new_tokens": limit})
    )
    for _ in range(10 * limit):
        session.engine.step()
    assert handle.outcome.satisfied


def test_a_word_list_of_any_size_with_inflections(wordy, bpe):
    rng = random.Random(0)
    words = WordList(["".join(rng.choices("acdeghmnorst", k=rng.randint(2, 8))) for _ in range(50_000)])
    out = wordy.generate("the", only_words=words, min_words=5, max_new_tokens=20, do_sample=True, seed=0)
    assert out.satisfied and not format_judge.broken({"only_words": words, "min_words": 5}, out.text)
    for text, kept in (("Cats ran!", True), ("cat-run", False), ("cat 2", False), ("ca", False)):
        assert accepts(bpe, text, only_words=WordList(["cat", "run"]), inflect=True) == kept
    assert accepts(bpe, "東京京都。", only_words=["東京", "京都"]) and accepts(bpe, "Don’t", only_words=["don't"])
    for text, kept in (("CAFE\u0301 12", True), ("\uff112", False), ("ca\xadfé", False)):
        assert accepts(bpe, text, only_words=["café", "12"]) == kept


def test_the_hint_says_what_can_be_said_simply(bpe):
    def hint(**constraints):
        return hint_for(chat("Describe the dog."), Constraints(bpe, **constraints).__wrapped__)

    assert hint(max_words=40, min_sentences=2, max_sentences=2) == "Answer in exactly 2 sentences and at most 40 words."
    assert hint(json_schema=PET) == f"Answer as JSON with this schema: {json.dumps(PET)}"
    assert hint(include=[Regex(r"\d+ ?kg")]) == "In your answer, use the word kg."
    assert hint(regex=r"\d{4}-\d\d").endswith(r": \d{4}-\d\d") and hint(regex=r"(?:\w[^\n]*\n\n)" * 6) == ""
    assert "in lower case" in hint(exclude=[Regex("[A-Z]")]) and hint(exclude=[Regex("[A-M]")]) == ""


@pytest.mark.parametrize(
    "constraints", [{"json_schema": PET, "exclude": ["a"]}, {"include": [Regex(r"\d"), "dog"], "max_words": 4}]
)
def test_the_adapters_keep_host_rules(wordy, constraints):
    torch.manual_seed(0)
    model, tokenizer, ids = wordy.model, wordy.tokenizer, torch.tensor([wordy.tokenizer("the\n")["input_ids"]])
    compiled, texts = Constraints(tokenizer, **constraints), []
    for options in ({"num_beams": 2}, {"do_sample": True}):
        processor = ConstraintProcessor(compiled, prompt_length=ids.shape[1], max_new_tokens=30)
        method = custom_generate(tokenizer, **constraints)
        for way in ({"logits_processor": [processor]}, {"custom_generate": method, "bad_words_ids": [[5, 6]]}):
            texts.append(model.generate(ids, max_new_tokens=30, **options, **way)[0, ids.shape[1] :])
    matcher, bitmask, tokens = BitmaskMatcher(compiled, max_new_tokens=30), torch.zeros(1, 11, dtype=torch.int32), []
    while not matcher.is_terminated():
        logits = torch.rand(1, len(tokenizer))
        matcher.fill_next_token_bitmask(bitmask)
        apply_token_bitmask(logits, bitmask)
        tokens.append(int(logits.argmax()))
        assert matcher.accept_token(tokens[-1])
    for text in tokenizer.batch_decode([*texts, tokens], skip_special_tokens=True):
        assert not format_judge.broken(constraints, text), text
    with pytest.raises(ConstraintError, match="only tensors"):
        Matcher(compiled)


def test_flags_and_request_files(tiny_folder, tmp_path, capsys):
    (schema := tmp_path / "pet.json").write_text(json.dumps(PET, indent=2), encoding="utf-8-sig")
    (words := tmp_path / "words.txt").write_text("cat\ndog, the\n")
    flags = ["--json-schema", str(schema), "--only-words", str(words), "--at-most", "1", "regex:cat|the"]
    flags += ["--include-regex", "d.g", "--json", "--max-new-tokens", "40"]
    assert not main(["generate", "--model", tiny_folder, "--prompt", "a", *flags])
    wanted = {"json_schema": PET, "only_words": WordList(["cat", "dog", "the"]), "include": [Regex("d.g")]}
    assert not format_judge.broken(wanted, json.loads(capsys.readouterr().out)["text"])

    (requests := tmp_path / "in.csv").write_text(
        'prompt,include,max words,ends_with,keep\n"a {x}","regex:\\d{2,3}",5,End.,yes\n'
    )
    assert not main(
        ["generate", "--model", tiny_folder, "--input", str(requests), "--output", str(out := tmp_path / "out")]
    )
    wanted = {"prompt": "{x}", "include": [Regex(r"\d{2,3}")], "max_words": 5, "ends_with": "End.", "keep": True}
    assert not format_judge.broken(wanted, json.loads(out.read_text())["text"])


def test_translations_keep_their_spans(t5):
    sources = [
        'Hello {name}, read our <a href="/terms">terms</a>.',
        "%s shared %s files with you.",
        "Open Smart Home now.",
    ]
    outs = t5.generate_batch([{"prompt": GERMAN + one} for one in sources], keep=["Smart Home"])
    assert all(
        out.satisfied and format_judge.keeps_spans(one, out.text) for one, out in zip(sources, outs, strict=True)
    )
    assert re.search(r'<a href="/terms">\w.*\w</a>', outs[0].text) and outs[2].text.count("Smart Home") == 1
    assert "".join(t5.stream(GERMAN + sources[0], keep=True)) == outs[0].text
    with pytest.raises(LimitError, match="spans to keep"):
        t5.generate("%s " * 200, keep=True)


def test_json_on_one_line_has_plain_keys_and_does_not_copy_its_schema(smol):
    asked, options = chat("Name three rivers of Europe."), {"max_new_tokens": 24}
    keys = json.loads(smol.generate(asked, json_schema={"type": "object"}, **options).text)
    assert keys and all(re.fullmatch(r"[\w ]+", key) for key in keys)
    assert (
        "type" not in smol.generate(asked, json_schema={"type": "array", "items": {"type": "string"}}, **options).text
    )


def test_what_is_left_at_the_last_word_stands_apart_and_is_reported(gpt2):
    out = gpt2.generate("The parcel weighs", [Regex(r"\d+ ?kg"), "zebra"], max_words=34, ends_with="Thank you.")
    assert out.satisfied and ["zebra"] in out.forced and re.search(r"[\w.]\s+Thank you\.\Z", out.text)


def test_a_count_of_letters_leaves_a_reply_alone_that_reaches_it(smol):
    asked, options = chat("Describe a lake. Use the letter l often."), {"max_new_tokens": 200, "stop": "."}
    out = smol.generate(asked, [AtLeast(3, [Regex("[lL]")])], **options)
    assert out.satisfied and out.text == smol.generate(asked, **options).text


def test_a_reply_plans_for_its_limit(smol):
    out = smol.generate(chat("Explain why bees matter."), max_words=14, hint=False)
    assert 5 < len(out.text.split()) <= 14 and out.text.endswith(".") and out.finish_reason == "stop"
    assert not re.search(r"\b(the|and|of|to|by|a),?\.$", out.text)


@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_a_reply_in_one_case_is_still_the_reply(smol, case):
    letters = string.ascii_uppercase if case is str.lower else string.ascii_lowercase
    options = {"exclude": [Pattern(f"*{letter}*") for letter in letters], "ignore_case": False, "max_sentences": 1}
    stream = smol.stream(chat("Write one sentence about Paris."), **options)
    text = "".join(stream)
    assert text == stream.result.text == case(text) == smol.tokenizer.decode(stream.result.token_ids[:-1])
    assert case("paris") in text and case(" city") in text and text.endswith(".")


@pytest.mark.parametrize(
    "request_",
    [
        {"grammar": 'start: "(" start ")" | /[^()]+/', "ends_with": "dog)", "include": "cat"},
        {"json_schema": {"type": "object"}, "ends_with": 'runs"}'},
        {"regex": r"\([^()]*\) \d{2}", "ends_with": "12", "max_words": 3},
        {"prompt": "<b>dog</b> {name}", "keep": True, "ends_with": "{name}."},
        {"include": [Regex(r"\bc\w+"), "red"], "ends_with": "cat. red!", "max_words": 2},
        {"prompt": "{x} %s", "keep": True, "json_schema": {"type": "string"}, "only_words": ["x", "s"]},
        {"prompt": "<i><b>cat</b></i>", "keep": True, "max_words": 1},
        {"regex": r"\([^()]*\) \d{2}", "only_words": ["7kg", "man", "12"]},
        {"include": [Pattern("*n")], "only_words": ["cat", "cartman"]},
        {"starts_with": "wi", "include": "wine", "max_words": 1},
    ],
    ids=str,
)
def test_rules_that_can_share_a_word_or_an_ending_are_met_together(tiny, request_):
    out = tiny.generate(**{"prompt": "the man "} | request_, max_new_tokens=40)
    assert out.satisfied, (out.text, out.unmet)
