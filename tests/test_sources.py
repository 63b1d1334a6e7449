"""span_of, quotes_from, numbers_from, allow and lengths in characters."""

import json
import random

import numpy as np
import pytest
import torch
from scripted import Scripted

from neurologic_fast import (
    BanList,
    BitmaskMatcher,
    ConstraintError,
    ConstraintProcessor,
    Constraints,
    Forest,
    LimitError,
    Pattern,
    Regex,
    custom_generate,
)
from neurologic_fast.common import limits
from neurologic_fast.constraints.assembly import assemble
from neurologic_fast.constraints.check import check
from neurologic_fast.constraints.interface import Leeway
from neurologic_fast.constraints.tracker import Tracker
from neurologic_fast.plugins.host_scores import HostScores
from support import format_judge

SOURCE = (
    "The mayor said: we can't reopen the\n   old bridge before June. Ann's team of 12 needs $1,250.50 more, "
    'and she calls it "a tight fit" in 東京都. Rows: 3,4,5 on 07.03.2024 at 0.5 m.'
)


@pytest.fixture(scope="module")
def model(bpe):
    return Scripted(bpe)


def verdicts(tokenizer, text, **request):
    """Of the automata, of the check, and of the tests' own judge."""
    program = Constraints(tokenizer, **request).__wrapped__
    constraint = assemble(program)
    state = constraint.advance(constraint.start("\n"), text.encode(), None, Leeway.FORCED)
    steered = state is not None and constraint.status(state).satisfied
    return steered, not check(program, text, "\n").unmet, not format_judge.broken(request, text)


KEPT = {
    "span_of": ["the old bridge", " the  old\nbridge before June.\n", "Ann", "$1,250.50", "京都", "June. Ann's team"],
    "quotes_from": [
        'He said "We can\'t reopen," and “old bridge.”',
        "„the old bridge“ or « the old bridge » or 「東京」",
        "'We can't reopen the old bridge', she said",
        '"she calls it "a tight fit" in 東京都"',
        "A 5\" nail, the dogs' bowls, the '90s, and Home » Shop",
    ],
    "numbers_from": [
        "1250.5, 1,250.500 and 12.",
        "Rows 3 and 5, on 7 March 2024, or 07.03.2024; .5 m",
        "1. One\n2) Two\n   1. Again\n**3.** Three",
        "١٢ of them",
    ],
}
BROKEN = {
    "span_of": ["", ".", "the old brid", "he old", "we can", "The old bridge", "old bridge.", "250.50", "the bridge"],
    "quotes_from": [
        '"we can reopen"',
        '"old bridge',
        '""',
        '"old Bridge"',
        '"old bridge!"',
        '"old bridge.."',
        "‘we will reopen’",
        "«new bridge»",
    ],
    "numbers_from": ["125", "1,250", "12.5", "120", "1", "2500. That is the price", "1. One\n9. Nine", "a 1. b", "4,5"],
}


@pytest.mark.parametrize("rule", KEPT)
def test_what_each_rule_means(bpe, rule):
    for texts, holds in ((KEPT[rule], True), (BROKEN[rule], False)):
        assert [text for text in texts if verdicts(bpe, text, **{rule: SOURCE}) != (holds,) * 3] == []


def test_three_readings_agree_on_random_texts(bpe):
    parts = [*"\"\"''’“”,.. \n\n()", " ", " ", "a", "s", "A", "1", "2", "0", "250", "東", "é", "e\u0301", "$", "-"]
    rng, kept = random.Random(0), 0
    for _ in range(1500):
        source = "a " + "".join(rng.choices(parts, k=10))
        start, rule = rng.randrange(len(source)), rng.choice(list(KEPT))
        text = source[start : start + rng.randint(1, 6)]
        text = "".join([*rng.choices(parts, k=rng.randint(0, 2)), text, *rng.choices(parts, k=rng.randint(0, 2))])
        steered, checked, judged = verdicts(bpe, text, **{rule: source})
        has_nested_quote = rule == "quotes_from" and sum(map(text.count, '"“”')) > 2  # the judge reads only one level
        assert steered == checked and (checked == judged or has_nested_quote), (rule, source, text)
        kept += checked
    assert 400 < kept < 1100


def test_matches_say_where_each_lies_in_the_source(model):
    out = model.generate('She said "The old bridge," and "a tight fit".', quotes_from=SOURCE, include="said")
    assert out.text[slice(*out.matches[0])] == "said"
    assert [SOURCE[start:end] for start, end in out.matches[1:]] == ["the\n   old bridge", "a tight fit"]
    assert model.generate("old man", span_of=["the dog", "  an old man"]).matches == [(5, 12, 1)]
    assert model.generate("man", "the man\n", span_of=True).matches == [(4, 7)]


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ("The old bridge.", "the old bridge"),
        ("It is about $1,250.50 more", "$1,250.50 more"),
        ("we can't reopen that old bridge", "we can't reopen the old bridge"),
    ],
)
def test_a_span_is_the_run_that_the_model_meant(model, wanted, text):
    assert model.generate(wanted, span_of=SOURCE, max_new_tokens=80).text == text


def test_a_quote_starts_where_its_later_words_point(model):
    source = "We love this town. In truth we will not raise the parking fees this year."
    out = model.generate(
        'She said, "We shall not raise the parking fees." Then she left.', quotes_from=source, max_new_tokens=99
    )
    assert out.text == 'She said, "We will not raise the parking fees this year." Then she left.' and out.satisfied


@pytest.mark.parametrize(
    ("wanted", "text"),
    [
        ("A team of 12 came. It cost $1,300 in all. Nobody minded.", "A team of 12 came. Nobody minded."),
        ("A team of 12 came.\n\nIt took 120 days.", "A team of 12 came."),
        ("1. Get 12 eggs\n2. Bake for 45 minutes\n3. Serve it", "1. Get 12 eggs\n2. Serve it"),
        ('Work is late. He said:\n\n"Pigs fly. So do I." Nobody minded.', "Work is late. Nobody minded."),
    ],
)
def test_a_sentence_that_needs_what_the_source_lacks_is_left_out(model, wanted, text):
    out = model.generate(wanted, quotes_from=SOURCE, numbers_from=SOURCE, max_new_tokens=120)
    assert (out.text, out.satisfied) == (text, True)


def test_another_word_that_the_model_had_in_mind_takes_the_numbers_place(bpe):
    class Hedging(Scripted):
        def _logits(self, vocabulary, script, tokens):
            if vocabulary.decode(tokens).startswith("It costs the"):
                return super()._logits(vocabulary, vocabulary.spell("It costs the earth."), tokens)
            row = super()._logits(vocabulary, script, tokens)
            row[vocabulary.spell(" the")[0]] = -2 if vocabulary.decode(tokens) == "It costs" else -30
            return row

    assert Hedging(bpe).generate("It costs $1,300.", numbers_from=SOURCE).text == "It costs the earth."


def test_a_lone_invented_number_does_not_become_one_of_the_sources(model):
    out = model.generate("It is 1,300.", numbers_from=SOURCE, max_new_tokens=20)
    assert out.satisfied and out.text.startswith("It is") and not any(map(str.isdigit, out.text[:7]))


def test_a_beam_that_would_swap_a_number_falls_behind(bpe):
    program = Constraints(bpe, numbers_from="5").__wrapped__
    wanted, other, word = (program.vocabulary.spell(text)[0] for text in ("7", "5", "a"))
    scores = np.full(len(bpe), -30, np.float32)
    scores[[wanted, other, word]] = -0.1, -3, -6
    assert HostScores(Tracker(program, [], 20, [bpe.eos_token_id]), 4).scores((), scores).argmax() == word


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("The Perfect Pour kettle, by Yahoo!", True),
        ("PERFECT\nPOUR", True),
        ("A perfect pour", False),
        ("Perfect Pouring", False),
        ("Perfect", False),
        ("Perfect Pour is perfect", False),
        ("Perfect Pour over", False),
        ("Yahoo!!", False),
    ],
)
def test_bans_do_not_apply_inside_an_allowed_phrase(bpe, text, holds):
    bans = ["perfect", Pattern("perf*"), "pour over", Regex("!")]
    assert verdicts(bpe, text, exclude=bans, allow=["Perfect Pour", "Yahoo!"]) == (holds,) * 3


def test_an_allowed_phrase_may_be_required_and_leaves_a_shared_list_as_it_was(model):
    bans, request = BanList(["perfect", "pour"]), {"include": "Perfect Pour", "max_new_tokens": 60}
    out = model.generate("the Perfect Pour is perfect", exclude=bans, allow="Perfect Pour", **request)
    assert out.satisfied and out.text.startswith("the Perfect Pour is") and "perfect" not in out.text
    with pytest.raises(ConstraintError, match="contradict"):
        model.generate("", exclude=bans, **request)


def test_a_length_in_characters_ends_on_a_sentence(model):
    text = "The café is red. The dog runs in the park. The man drinks wine."
    assert model.generate(text, min_chars=20, max_chars=55).text == "The café is red. The dog runs in the park."
    assert model.generate(text, max_chars=16).text == "The café is red."
    assert 70 <= len(model.generate(text, min_chars=70, max_chars=90).text) <= 90


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"span_of": " . "}, "has no word"),
        ({"span_of": 3}, "span_of must be a string, a list of strings or True"),
        ({"quotes_from": True}, "here there is none"),
        ({"span_of": "the dog", "include": "cat"}, "contradict.*span_of"),
        ({"numbers_from": "12", "include": "order 4471"}, "contradict.*numbers_from"),
        ({"min_chars": 9, "max_chars": 8}, "contradict"),
        ({"max_chars": 4, "include": "catapult"}, "contradict.*max_chars"),
        ({"allow": [Pattern("a*")]}, "plain phrases"),
    ],
)
def test_bad_input_is_refused_by_name(bpe, request_, cause):
    with pytest.raises(ConstraintError, match=cause):
        Constraints(bpe, **request_)


def test_the_limits_and_a_forest(tiny, bpe):
    with pytest.raises(LimitError, match="length of the sources"):
        Constraints(bpe, span_of="a" * limits.SOURCE_CHARACTERS, numbers_from="12")
    with pytest.raises(LimitError, match="phrases in allow"):
        Constraints(bpe, allow=list(map(str, range(limits.ALLOWED + 1))))
    with pytest.raises(ConstraintError, match="numbers_from does not go with a forest"):
        tiny.generate("a", forest=Forest.parse('S -> "a"'), numbers_from="12")


REQUESTS = [
    {"span_of": SOURCE, "min_words": 2},
    {"quotes_from": SOURCE, "starts_with": '"'},
    {"numbers_from": SOURCE, "include": [Regex(r"\d\d")], "max_chars": 30},
    {"exclude": ["dog"], "allow": ["the dog"], "include": ["dog"]},
    {"json_schema": {"type": "string", "x-constraints": {"span_of": SOURCE}}},
]


@pytest.mark.parametrize("request_", REQUESTS, ids=lambda request: next(iter(request)))
def test_streams_and_adapters_keep_them(tiny, bpe, request_):
    inputs, end, limit = bpe("the man\n", return_tensors="pt"), bpe.eos_token_id, 20
    options, start = {"max_new_tokens": limit, "eos_token_id": end, "pad_token_id": end}, inputs["input_ids"].shape[1]
    constraints = Constraints(bpe, **request_)
    processor = ConstraintProcessor(constraints, prompt_length=start, max_new_tokens=limit)
    rows = [
        tiny.model.generate(**inputs, **options, logits_processor=[processor])[0, start:],
        tiny.model.generate(**inputs, **options, custom_generate=custom_generate(bpe, **request_), num_beams=2)[
            0, start:
        ],
    ]
    matcher, rng = BitmaskMatcher(constraints, inputs["input_ids"][0].tolist(), max_new_tokens=limit), random.Random(0)
    bitmask, tokens = torch.empty(1, (len(bpe) + 31) // 32, dtype=torch.int32), []
    while not matcher.is_terminated():
        matcher.fill_next_token_bitmask(bitmask)
        tokens.append(rng.choice(np.flatnonzero(np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little"))))
        assert matcher.accept_token(tokens[-1])
    texts = [bpe.decode(row, skip_special_tokens=True) for row in (*rows, tokens)]
    texts.append("".join(tiny.stream("the man\n", **request_, max_new_tokens=60)))
    assert texts[-1] == tiny.generate("the man\n", **request_, max_new_tokens=60).text
    assert [text for text in texts if format_judge.broken(request_, text)] == []


def test_custom_generate_takes_each_rows_own_prompt(tiny, bpe):
    prompts = ["the man ", "the dog "]
    ids = torch.tensor([bpe(prompt)["input_ids"] for prompt in prompts])
    rows = tiny.model.generate(ids, custom_generate=custom_generate(bpe, span_of=True), max_new_tokens=8)
    texts = bpe.batch_decode(rows[:, ids.shape[1] :], skip_special_tokens=True)
    assert not any(format_judge.broken({"span_of": prompt}, text) for prompt, text in zip(prompts, texts, strict=True))


def test_in_json_they_hold_for_each_string_and_number(model):
    fields = {"who": {"type": "string"}, "cost": {"type": ["number", "null"]}, "staff": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    wanted = json.dumps({"who": "The team of Ann", "cost": 1300, "staff": 12})
    out = model.generate(wanted, json_schema=schema, span_of=SOURCE, numbers_from=SOURCE, max_new_tokens=99)
    assert json.loads(out.text) == {"who": "team of", "cost": None, "staff": 12} and out.satisfied


def test_a_long_quote_that_leaves_the_source_is_closed_after_its_clause(model):
    source = "the old man runs in the park, " * 12 + "and the dog drinks red wine. Nobody minds."
    wanted = '"' + source.replace("red wine. Nobody minds.", 'milk." The end.')
    out = model.generate(wanted, quotes_from=source, max_new_tokens=260)
    assert out.satisfied and out.text.split('"')[1].endswith("the dog drinks red wine.")


def test_a_second_invented_quote_does_not_become_the_first_again(model):
    wanted = '"We can\'t reopen the old bridge." So "we will never reopen the old bridge," he said. Nobody minded.'
    assert model.generate(wanted, quotes_from=SOURCE, max_new_tokens=99).text.endswith('old bridge." Nobody minded.')
