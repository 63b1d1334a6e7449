"""The matcher agrees with the judge, however the text is split into tokens."""

import os
import random
import re

import pytest
import torch

from neurologic_fast import (
    AtLeast,
    BanList,
    ConstraintError,
    Constraints,
    LimitError,
    Matcher,
    Not,
    Pattern,
    inflections,
)
from neurologic_fast.constraints.vocabulary import Vocabulary
from support.judge import count, find, has

PARTS = [
    "cat", "Cat", "CAT", "s", "ha", "ho", "é", "É", "e", "e\u0301",
    "ß", "ẞ", "ss", "ſ", "İ", "ı", "σ", "ς", "東", "京", "🦊",
    "_", "1", ".", "…", "!", "'", "’", "“", '"', "कम", "कमी", "ﬁ",
    "fi", "ｃat", "한", "하", "\u1112\u1161", "か", "が", "ệ",
    "e\u0302\u0323", "❤️", "™",
]  # fmt: skip
GLUE = ["", "", " ", " ", " ", "-", "\n", "—", "  ", "\xa0", " \t", "\u200b"]


def random_text(rng, maximum):
    return "".join(rng.choice(PARTS) + rng.choice(GLUE) for _ in range(rng.randint(1, maximum)))


def random_phrase(rng, text):
    """Mostly a piece of ``text``, at times with stars in place of some of it."""
    start = rng.randrange(len(text))
    piece = text[start : start + rng.randint(1, 6)] if rng.random() < 0.7 else random_text(rng, 2)
    piece = re.sub("^[\\s\u0300-\u036f\u1161\u200b\ufe0f]+", "", piece).strip("\u200b \t\n\xa0") or rng.choice(
        ["\n", "\n\n"]
    )
    starred = "".join(rng.choice([char] * 4 + ["*", char + "*"]) if char.isalpha() else char for char in piece)
    usable = "*" in starred and not re.search(r"(^|\s)\*+(\s|$)|\*[\u0300-\u036f\u1161]", starred.replace("\u200b", ""))
    return Pattern(starred) if usable and rng.random() < 0.6 else piece


def random_split(rng, vocabulary, data):
    ids = []
    while data:
        ids.append(rng.choice([i for n in range(1, 9) if (i := vocabulary._ids.get(data[:n])) is not None]))
        data = data[len(vocabulary.pieces[ids[-1]]) :]
    return ids


def walk(matcher, prompt, ids):
    state = matcher.start([prompt])
    for token in ids:
        match = matcher.advance(state, torch.tensor([[[token]]], device=state.carry.device))
        state = match.state
        yield match


def last(tokenizer, text, prompt="", **constraints):
    """Whether every step was allowed, and the last match."""
    vocabulary = Vocabulary.of(tokenizer)
    matcher = Matcher(Constraints(tokenizer, **constraints))
    matches = list(walk(matcher, vocabulary.spell(prompt), vocabulary.spell(text)))
    return all(match.allowed for match in matches), matches[-1]


@pytest.mark.parametrize(
    ("backend", "rounds"), [("native", int(os.environ.get("TEXTS", 150))), ("torch", 50), ("triton", 5)]
)
def test_clauses_and_bans_agree_with_the_judge(tokenizer, backend, rounds, request):
    device = request.getfixturevalue("device") if backend == "triton" else "cpu"
    vocabulary, found = Vocabulary.of(tokenizer), set()
    for seed in range(rounds):
        rng = random.Random(seed)
        rules = {"ignore_case": rng.random() < 0.7, "whole_words": rng.random() < 0.7}
        prompt, text = rng.choice(["a", "a ", "東", "é"]), random_text(rng, 7)
        phrases = [random_phrase(rng, text) for _ in range(5)]
        data = text.encode()
        if seed % 4 == 0:  # bytes that are not UTF-8 read as U+FFFD
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice([b"\x80", b"\xe6", b"\xf0\x9f", b"\xed\xa0\x80", b"\xc0\xaf"]) + data[at:]
        ids, before = random_split(rng, vocabulary, data), vocabulary.spell(prompt)

        required = Matcher(
            Constraints(tokenizer, [*phrases, AtLeast(2, phrases[:2])], **rules), device, backend=backend
        )
        for n, match in enumerate(walk(required, before, ids), 1):
            expected = [has(phrase, vocabulary.decode(ids[:n]), prompt, **rules) for phrase in phrases]
            expected.append(count(phrases[:2], vocabulary.decode(ids[:n]), prompt, **rules) >= 2)
            if not match.state.carry:
                assert match.state.met[0, 0, :6].tolist() == expected, (seed, phrases, vocabulary.decode(ids[:n]))
            found.update(expected)
        banning = Matcher(Constraints(tokenizer, exclude=phrases[:2], **rules), device, backend=backend)
        for n, match in enumerate(walk(banning, before, ids), 1):
            so_far = vocabulary.decode(ids[:n])
            clean = (
                not any(has(one, so_far, prompt, ban=True, **rules) for one in phrases[:2]) and "\ufffd" not in so_far
            )
            assert bool(match.can_end) == clean, (seed, phrases[:2], so_far)
            if not clean and not match.allowed:
                break
    assert found == {True, False}


@pytest.mark.parametrize(
    ("phrase", "text", "found"),
    [
        ("!", "family!", True), ("...", "sorry…", True), ("—", "them—had", True), ("—", "them-had", False),
        ("\n", "a\r b", True), ("\n", "a b", False), ("\n\n", "a\nb\n", False), ("🦊", "a🦊b", True),
        ("don’t", "I don't know", True), ('"no"', "a “no”", True), ("C++", "in C++11", True), ("C++", "ABC++", False),
        ("red wine", "red\xa0wine", True), ("red wine", "red \n wine", True), ("red  wine", "red wine", True),
        ("café", "cafe\u0301", True), ("cafe\u0301", "CAFÉ", True), ("straße", "STRASSE", True),
        ("istanbul", "İSTANBUL", True), ("police", "pol\u200bice", True),
        ("dog", "dog™", True), ("dog", "ｄｏｇ", True),
        ("कम", "कमी", False), ("cafe", "cafe\u0301", False), ("か", "が", False), ("a*", "ab", False),
        (Pattern("*2*"), "in 1920s", True), (Pattern("neue* Mitarbeiter*"), "neuen  Mitarbeitern", True),
        (Pattern("un*able"), "un able", False), (Pattern("scho*"), "schön", False),
        (Pattern("take * off"), "take it off", True),
    ],
    ids=repr,
)  # fmt: skip
def test_matching_as_a_reader_sees_it(tokenizer, phrase, text, found):
    assert bool(last(tokenizer, text, include=phrase)[1].satisfied) == found
    assert BanList([phrase]).find(text) == (phrase if found else None)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"include": AtLeast(33, "a")}, "count of AtLeast is 33; the limit is 32"),
        ({"include": Pattern("a*" * 17)}, "number of stars"),
        ({"exclude": [Pattern(f"a*{n}") for n in range(257)]}, "number of patterns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_patterns_and_counts_have_limits(bpe, constraints, message):
    with pytest.raises(LimitError, match=message):
        Constraints(bpe, **constraints)


def test_a_long_contradiction_gets_a_short_message(bpe):
    chain = [["w0"], *([Not(f"w{n}"), f"w{n + 1}"] for n in range(254)), [Not("w254"), Not("w0")]]
    with pytest.raises(ConstraintError, match=r"contradict.*and \d+ more$") as caught:
        Constraints(bpe, clauses=chain)
    assert len(str(caught.value)) < 500


def test_a_bar_is_literal_and_warned_of(bpe):
    with pytest.warns(UserWarning, match=r"give a list: \['catch', 'caught'\]"):
        assert not last(bpe, " catch", include=["catch|caught"])[1].satisfied


@pytest.mark.parametrize(
    ("text", "phrases", "met"),
    [("old stone wall", ["old stone bridge", "stone wall"], [False, True]), ("ha ha ha ho", ["ha ha ho"], [True])],
)
def test_overlapping_matches_are_found(tokenizer, text, phrases, met):
    assert last(tokenizer, text, include=phrases)[1].state.met[0, 0].tolist() == met
    assert not last(tokenizer, text, exclude=phrases)[0]


def test_a_match_is_provisional_until_a_boundary(bpe):
    assert last(bpe, " cat", include="cat")[1].satisfied
    assert not last(bpe, " caters", include="cat")[1].satisfied
    assert not last(bpe, "cat", prompt="tom", include="cat")[1].satisfied
    assert last(bpe, " caters", include="cat", whole_words=False)[1].satisfied


def test_a_ban_holds_inside_text_without_spaces(bpe):
    assert not last(bpe, "東cat京", exclude="cat")[0]


def test_the_vocabulary_mask_equals_a_walk_of_each_token(bpe):
    matcher = Matcher(Constraints(bpe, exclude=["red wine", BanList(["cat", "東京"])]))
    for text in (" red", " c", " 東"):
        state = list(walk(matcher, [], bpe(text)["input_ids"]))[-1].state
        mask = matcher.banned(state)[0, 0]
        assert torch.equal(mask, matcher.banned(state, torch.arange(len(bpe))[None, None])[0, 0])
        for token in range(len(bpe)):
            after = text + bpe.decode([token], skip_special_tokens=True)
            if "\ufffd" not in after:
                assert mask[token] == any(has(p, after, ban=True) for p in ("red wine", "cat", "東京"))


def test_clauses_with_negations(bpe):
    clauses = [["cat", Not("dog")], [Not("red"), {"not": "wine"}]]
    outcomes = {text: last(bpe, text, clauses=clauses) for text in ("a man", "a dog", "dog cat", "red a", "red wine")}
    assert [bool(match.satisfied) for _, match in outcomes.values()] == [True, False, True, True, False]
    assert [allowed for allowed, _ in outcomes.values()] == [True, True, True, True, False]


def test_order_is_that_of_first_mention(bpe):
    for seed in range(60):
        rng = random.Random(seed)
        words = rng.sample(["cat", "dog", "old stone", "東", "京"], 3)
        text = " ".join(rng.choices([*words, "東京", "a"], k=5))
        allowed, match = last(bpe, text, include=words, ordered=True)
        ends = [find(word, text) for word in words]
        assert bool(allowed and match.satisfied) == (None not in ends and ends == sorted(ends)), (words, text)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"include": [""]}, "empty: ''"),
        ({"include": [" "]}, "blank: ' '"),
        ({"include": ["a", []]}, "clause 2 of include is empty"),
        ({"exclude": [""]}, "exclude is empty"),
        ({"include": [3]}, "not 3"),
        ({"exclude": ["\u200b"]}, "blank"),
        ({"include": Pattern("* *")}, "nothing but stars"),
        ({"include": Pattern("cat*"), "exclude": Pattern("ca*")}, "holds the banned"),
        ({"include": AtLeast(0, "a")}, "1 or more"),
        ({"include": [["b", AtLeast(2, "a")]]}, "clause of its own"),
        ({"clauses": AtLeast(2, [Not("a")])}, "cannot hold Not"),
        ({"bias": {"a": float("nan")}}, "bias of 'a'"),
        ({"bias": ["a"]}, "must be a dict"),
        ({"include": ["caf\ufffd"]}, "broken character"),
        ({"stop": [""]}, "stop string is empty"),
        ({"include": "red wine", "exclude": "wine"}, "'red wine' holds the banned 'wine'"),
        ({"include": "Wine", "exclude": BanList(["ale", "wine"])}, "'Wine' holds the banned 'wine'"),
        ({"include": ["cat", "dog", "ho"], "clauses": [[Not("cat"), Not("dog")]]}, r"\['cat'\]; \['dog'\]; \[Not"),
        ({"include": "red wine", "exclude": "cat", "clauses": [["cat", Not("red")]]}, "'red wine' holds 'red'"),
        ({"include": ["red wine", "red"], "ordered": True}, "cannot first appear after"),
        ({"include": [[Not("a"), "b"]]}, "belongs in clauses"),
    ],
)
def test_bad_constraints_are_named(bpe, constraints, message):
    with pytest.raises(ConstraintError, match=message):
        Constraints(bpe, **constraints)


def test_a_banned_alternative_is_no_contradiction(bpe):
    assert last(bpe, " cat", include=[["red wine", "cat"]], exclude="wine")[1].satisfied


def test_inflections():
    assert inflections("catch") == ["catch", "catches", "catching", "caught"]
    assert "old mice" in inflections("old mouse")
    assert "frisbees" in inflections("frisbee")
    assert "threw up" in inflections("throw up") and "throw upped" not in inflections("throw up")
    assert {"gave it away", "gives it away"} <= set(inflections("give it away"))
    assert "grind" not in inflections("ground")
