"""The matcher agrees with regular expressions, however the text is split into tokens."""

import random
import re

import pytest
import torch

from bench.judge import find, has
from neurologic_fast import BanList, ConstraintError, Constraints, Matcher, Not, inflections
from neurologic_fast.constraints.symbols import Normalization, symbols
from neurologic_fast.constraints.vocabulary import Vocabulary

PARTS = [
    "cat",
    "Cat",
    "CAT",
    "s",
    "ha",
    "ho",
    "é",
    "É",
    "ß",
    "ẞ",
    "ſ",
    "İ",
    "ı",
    "σ",
    "ς",
    "東",
    "京",
    "🦊",
    "_",
    "1",
    ".",
]
GLUE = ["", "", " ", " ", " ", "-", "\n", "—"]


def random_text(rng, most):
    return "".join(rng.choice(PARTS) + rng.choice(GLUE) for _ in range(rng.randint(1, most)))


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


@pytest.mark.parametrize(("backend", "rounds"), [("torch", 150), ("triton", 5)])
def test_clauses_and_bans_agree_with_the_judge(tokenizer, backend, rounds, request):
    device = request.getfixturevalue("device") if backend == "triton" else "cpu"
    vocabulary, found = Vocabulary.of(tokenizer), set()
    for seed in range(rounds):
        rng = random.Random(seed)
        rules = {"ignore_case": rng.random() < 0.7, "whole_words": rng.random() < 0.7}
        prompt, text = rng.choice(["a", "a ", "東", "é"]), random_text(rng, 7)
        cuts = [sorted(rng.sample(range(len(text) + 1), 2)) for _ in range(2)]
        phrases = [text[a:b].strip() or "x" for a, b in cuts] + [random_text(rng, 2).strip() for _ in range(3)]
        data = text.encode()
        if seed % 4 == 0:  # bytes that are not UTF-8 read as U+FFFD
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice([b"\x80", b"\xe6", b"\xf0\x9f", b"\xed\xa0\x80", b"\xc0\xaf"]) + data[at:]
        ids, before = random_split(rng, vocabulary, data), vocabulary.spell(prompt)

        required = Matcher(Constraints(tokenizer, phrases, **rules), device, backend=backend)
        for n, match in enumerate(walk(required, before, ids), 1):
            expected = [has(phrase, vocabulary.decode(ids[:n]), prompt, **rules) for phrase in phrases]
            assert match.state.met[0, 0].tolist() == expected, (seed, n)
            found.update(expected)
        banning = Matcher(Constraints(tokenizer, exclude=phrases[0], **rules), device, backend=backend)
        for n, match in enumerate(walk(banning, before, ids), 1):
            so_far = vocabulary.decode(ids[:n])
            clean = not has(phrases[0], so_far, prompt, ban=True, **rules) and "\ufffd" not in so_far
            assert bool(match.can_end) == clean, (seed, n)
            if not clean and not match.allowed:
                break
    assert found == {True, False}


def test_case_folding_is_that_of_re():
    cased = "".join(c for c in map(chr, range(0x1F000)) if c.lower() != c or c.upper() != c)
    classes = {}
    for char in cased:
        classes.setdefault(symbols(char, Normalization(ignore_case=True)), set()).add(char)
    for members in classes.values():
        assert set(re.findall(re.escape(min(members)), cased, re.IGNORECASE)) == members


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
    assert "grind" not in inflections("ground")
