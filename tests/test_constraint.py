"""The contract of ``Constraint``, for each kind and each combinator."""

import random

import numpy as np
import pytest
import torch

from neurologic_fast import AtLeast, AtMost, Forest, Not, Pattern, Regex
from neurologic_fast.constraints.assembly import assemble
from neurologic_fast.constraints.check import check
from neurologic_fast.constraints.combinators import Recased
from neurologic_fast.constraints.completion import FIRST_EFFORT, Completer
from neurologic_fast.constraints.interface import Constraint, Leeway
from neurologic_fast.constraints.program import Program
from neurologic_fast.constraints.shape import SOURCES, Shape
from neurologic_fast.constraints.spans import Span, restored
from neurologic_fast.plugins.forest import ForestTokens
from support import format_judge

TEXT = {"type": "string"}
SPANS = [Span("[1]", "<b>"), Span("[2]", "</b>"), Span("[3]", "red wine")]
RECORD = {
    "type": "object",
    "properties": {"dog": TEXT, "n": {"type": "number", "minimum": 2, "maximum": 7.25}},
    "required": ["dog", "n"],
}
SOURCE = "The café's dog can't  pay 1,250.5 or 7%, \"red wine\" said.\n東京 😀 a 3"
FIELDS = {
    "type": "object",
    "properties": {
        "a": TEXT | {"x-constraints": {"include": ["red wine"], "exclude": ["the"], "max_words": 3}},
        "b": {"type": "array", "minItems": 1, "items": TEXT, "x-constraints": {"span_of": SOURCE}},
        "n": {"type": "number", "minimum": 5, "x-constraints": {"numbers_from": SOURCE}},
    },
    "required": ["a", "b", "n"],
}
UNION = {"anyOf": [TEXT | {"x-constraints": rules} for rules in ({"include": "dog"}, {"max_chars": 4, "min_words": 2})]}
KINDS = {
    "phrases": {"include": ["red wine", "catapult"], "exclude": ["cat", "the"], "stop": "."},
    "logic": {"include": ["dog", Pattern("c*t")], "ordered": True, "clauses": [[Not("man"), "park"]]},
    "counts": {"include": [AtLeast(2, Regex(r"\d+")), AtMost(1, "the")], "exclude": Regex(r"a\b"), "stop": "a."},
    "any of": {"clauses": [[Not(Regex("e")), Not(Regex("a\\b")), Regex("dog")], [Not(Regex("s")), Not(Regex("t"))]]},
    "in order": {"include": ["dog", Regex(r"\d"), "cat"], "ordered": True},
    "lengths": {"min_words": 3, "max_words": 4, "max_sentences": 2, "starts_with": "é ", "ends_with": "end."},
    "word list": {"only_words": ["the", "café", "dog", "東京"], "min_words": 2},
    "kept spans": {"spans": [span._replace(text=span.source) for span in SPANS]},
    "masked spans": {"spans": SPANS, "exclude": ["the red", Regex(r"\d")], "max_words": 6},
    "regex": {"regex": r"(?:\w+\b ?){1,3}é\Z", "exclude": "the"},
    "grammar": {"grammar": 'start: "(" start ")" | /[^()]+/', "include": "dog"},
    "schema": {"json_schema": RECORD},
    "checked schema": {"json_schema": {"type": "array", "uniqueItems": True, "items": {"enum": [1, 12, "a"]}}},
    "in JSON strings": {"json_schema": RECORD, "include": 'a "cat"', "exclude": "dog", "max_words": 4},
    "open keys": {"json_schema": {"type": "object", "minProperties": 2}, "exclude": ["a", Regex("e")]},
    "recased": {"exclude": Regex("[A-Z]"), "include": "Paris"},
    "characters": {"min_chars": 12, "max_chars": 20},
    "allow": {"exclude": ["red", "a", Regex("e!")], "allow": ["Red wine", "a cafe!"], "include": "Red wine"},
    "span": {"span_of": [SOURCE, "the man"], "min_words": 2},
    "quotes": {"quotes_from": SOURCE, "starts_with": 'a "'},
    "single quotes": {"quotes_from": SOURCE, "starts_with": "'C"},
    "numbers": {"numbers_from": SOURCE, "include": AtLeast(2, Regex(r"\d+"))},
    "sources in JSON": {"json_schema": RECORD, "span_of": SOURCE, "numbers_from": SOURCE},
    "fields": {"json_schema": FIELDS},
    "fields in a union": {"json_schema": UNION},
    "forest": {},
}


def built(kind, tokenizer):
    request = dict(KINDS[kind])
    shape = Shape.of({name: request.pop(name) for name in Shape._fields if name in request})
    program = Program(tokenizer, **request, shape=shape)
    if kind == "forest":
        forest = Forest.parse('S -> A "runs"\nA -> "the dog" | "a cat" | "the old man"')
        return program, ForestTokens(forest, program, [], [tokenizer.eos_token_id], ())
    return program, Recased(assemble(program), str.lower) if kind == "recased" else assemble(program)


def walk(constraint, rng, steps):
    """States with their texts, along random tokens of the masks. It favours the completion's, so as to get far."""
    pieces, state, text = constraint.vocabulary.pieces, constraint.start("\n"), b""
    for _ in range(steps):
        yield state, text
        legal = np.flatnonzero(constraint.mask(state)).tolist()
        completion = Completer(constraint).complete(state, 99)
        planned = [token for token in (completion.tokens[:1] if completion else ()) if token in legal]
        if not legal:
            return
        token = rng.choice(planned if planned and rng.random() < 0.6 else legal)
        state, text = constraint.advance(state, pieces[token], token), text + pieces[token]


def judged(kind, text):
    request = {name: value for name, value in KINDS[kind].items() if name in (*SOURCES, "json_schema")}
    return [] if kind == "fields in a union" else format_judge.broken(request, text)


@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(bpe, kind):
    (program, constraint), pieces, completed = built(kind, bpe), Program(bpe).vocabulary.pieces, 0
    assert isinstance(constraint, Constraint)
    for seed in range(3):
        for state, text in walk(constraint, random.Random(seed), 14):
            status, mask = constraint.status(state), constraint.mask(state)
            legal = [
                bool(piece) and constraint.advance(state, piece, token) is not None
                for token, piece in enumerate(pieces)
            ]
            assert not (mask & ~np.array(legal)).any(), text
            left_out = [pieces[token] for token in np.flatnonzero(legal & ~mask)]
            # Of the ways to write bytes that a grammar forces, its mask has only the tokenizer's own.
            forced = mask.sum() == 1 and len({piece[:1] for piece in [*left_out, pieces[mask.argmax()]]}) == 1
            assert forced or not [piece for piece in left_out if kind != "recased" or piece == piece.lower()], text
            assert constraint.status(state) == status  # no call has changed it

            # The tokens of a text play no part in what holds of it.
            at_once = constraint.advance(constraint.start("\n"), text, None, Leeway.FORCED)
            assert "order" in kind or "stop" in KINDS[kind] or constraint.status(at_once)[:4] == status[:4], text

            if found := Completer(constraint).complete(state, 99, effort=FIRST_EFFORT // 20):
                whole, completed = (text + found.data).decode(), completed + 1
                whole = restored(whole, SPANS, True) if kind == "masked spans" else whole
                assert not check(program, whole.lower() if kind == "recased" else whole, "\n").unmet, whole
                assert not judged(kind, whole), whole
    assert completed > 5


@pytest.mark.parametrize("kind", ["phrases", "logic", "grammar"])
def test_the_dense_part_is_the_batched_matcher(bpe, kind):
    _, constraint = built(kind, bpe)
    phrases = constraint.dense()
    tokens = np.flatnonzero(phrases.vocabulary.written).tolist()
    for state, _ in walk(phrases, random.Random(0), 12):
        batch = phrases._matcher.advance(phrases.unpack(state.packed), torch.tensor([[tokens]]))
        steps = [phrases.step(state.packed, token, False) for token in tokens]
        assert batch.allowed[0].tolist() == [step.allowed for step in steps]
        assert batch.satisfied[0].tolist() == [step.satisfied for step in steps]
    assert built("in JSON strings", bpe)[1].dense() is None
