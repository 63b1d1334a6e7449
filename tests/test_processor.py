"""Constraints in loops that cannot back up: the logits processor and the bitmask."""

import random

import pytest
import torch
from released_configs import released_model
from samples import wordy_model
from test_adapters import EXCLUDE, INCLUDE, check, generate

from neurologic_fast import (
    AtLeast,
    BitmaskMatcher,
    ConstraintProcessor,
    Constraints,
    InputError,
    Not,
    Pattern,
    apply_token_bitmask,
)
from support.judge import find, has

LOOPS = [{"num_beams": 1}, {"num_beams": 4}, {"do_sample": True, "num_beams": 1, "num_return_sequences": 4}]


def written(bpe, constraints, tokens, **options):
    width = len(bpe("the old man runs")["input_ids"])
    processor = ConstraintProcessor(constraints, prompt_length=width, max_new_tokens=tokens)
    torch.manual_seed(0)
    rows = generate(wordy_model("gpt2", bpe, 0), bpe, logits_processor=[processor], max_new_tokens=tokens, **options)
    return bpe.batch_decode(rows, skip_special_tokens=True)


@pytest.mark.parametrize("options", LOOPS, ids=str)
def test_forced_start_and_end_ids(bpe, options):
    constraints = Constraints(bpe, INCLUDE, EXCLUDE)
    processor = ConstraintProcessor(constraints, prompt_length=1, max_new_tokens=20, eos_token_id=2)
    rows = generate(released_model("bart", len(bpe)), bpe, logits_processor=[processor], max_new_tokens=20, **options)
    check(bpe, [row[: row.index(2)] for row in rows])


@pytest.mark.parametrize("options", LOOPS, ids=str)
def test_negated_and_ordered_clauses(bpe, options):
    chain = [[Not("dog"), "park"], [Not("park"), "old bridge"]]
    for text in written(bpe, Constraints(bpe, "dog", clauses=chain), 12, **options):
        assert has("dog", text) and has("park", text) and has("old bridge", text), text
    for text in written(bpe, Constraints(bpe, [["wine", "hippopotamus"], "wine"], ordered=True), 16, **options):
        assert find("hippopotamus", text) < find("wine", text), text


@pytest.mark.parametrize("options", LOOPS, ids=str)
def test_patterns_counts_and_marks(bpe, options):
    constraints = Constraints(bpe, [AtLeast(2, ["dog"]), Pattern("bri*")], [".", Pattern("*a*")])
    for text in written(bpe, constraints, 12, **options):
        assert text.lower().count("dog") >= 2 and "bri" in text.lower() and not {*".aA"} & {*text}, text


def test_a_bias_is_added(bpe):
    assert all(has("river", text) for text in written(bpe, Constraints(bpe, bias={"river": 30.0}), 8))


@pytest.mark.parametrize("options", LOOPS, ids=str)
def test_nothing_left_is_an_error_with_its_cause(bpe, options):
    allowed = bpe(" the")["input_ids"]
    with pytest.raises(InputError, match=r"other logits processors allow 1 token.*' the'"):
        written(bpe, Constraints(bpe, exclude="the"), 4, prefix_allowed_tokens_fn=lambda *_: allowed, **options)


def allowed_by(matcher, vocab):
    bitmask, logits = torch.full((2, (vocab + 31) // 32), 7, dtype=torch.int32), torch.zeros(vocab)
    matcher.fill_next_token_bitmask(bitmask, 1)
    assert (bitmask[0] == 7).all()
    apply_token_bitmask(logits, bitmask[1])
    return (logits == 0).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_any_walk_through_the_bitmasks_meets_the_constraints(tokenizer, seed):
    prompt, rng, tokens = tokenizer("x")["input_ids"], random.Random(seed), []
    matcher = BitmaskMatcher(Constraints(tokenizer, INCLUDE, EXCLUDE), prompt, max_new_tokens=24)
    while not matcher.is_terminated():
        if tokens and rng.random() < 0.1:
            matcher.rollback()
            tokens.pop()
        tokens.append(rng.choice(allowed_by(matcher, len(tokenizer) + 40)))
        assert matcher.fork().accept_token(tokens[-1]) and matcher.accept_token(tokens[-1])
    assert matcher.is_satisfied()
    check(tokenizer, [prompt + tokens])


def test_a_matcher_refuses_what_breaks_a_constraint(bpe):
    matcher, (dog, the) = BitmaskMatcher(Constraints(bpe, "dog", "the")), bpe(" dog the")["input_ids"]
    first = allowed_by(matcher, len(bpe))
    assert not matcher.accept_token(the) and not matcher.accept_token(0) and matcher.accept_token(dog)
    fork = matcher.fork()
    assert fork.accept_token(0) and fork.is_terminated() and not matcher.is_terminated()
    with pytest.raises(InputError, match="only 1"):
        matcher.rollback(2)
    matcher.reset()
    assert allowed_by(matcher, len(bpe)) == first
    with pytest.raises(InputError, match="int32"):
        matcher.fill_next_token_bitmask(torch.zeros(1, 11))


def test_the_layout_is_xgrammars(bpe):
    xgrammar = pytest.importorskip("xgrammar")
    vocab, bitmask = len(bpe), xgrammar.allocate_token_bitmask(2, len(bpe))
    matcher = BitmaskMatcher(Constraints(bpe, "dog", ["the", "man", "."]))
    matcher.fill_next_token_bitmask(bitmask, 0)
    grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(bpe)).compile_regex("[a-m ]+")
    xgrammar.GrammarMatcher(grammar).fill_next_token_bitmask(bitmask, 1)
    ours, theirs = torch.zeros(2, vocab), torch.zeros(2, vocab)
    apply_token_bitmask(ours, bitmask)
    xgrammar.apply_token_bitmask_inplace(theirs, bitmask)
    assert torch.equal(ours, theirs) and ours[0, bpe(" the man.")["input_ids"]].isinf().all()
    assert 0 < (ours[1] == 0).sum() < (ours[0] == 0).sum() < vocab
