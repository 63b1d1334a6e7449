"""Random formulas over marks, white space, scripts, patterns and counts: no leak, no false ``satisfied``, none unmet.

FORMULAS=50000 makes a long run: so many for each of the two tokenizers. FIRST_SEED lets several runs share one.
"""

import itertools
import os
import random

import pytest
from samples import PHRASES, wordy_model

from neurologic_fast import AtLeast, ConstraintError, Decoder, Not, Pattern
from neurologic_fast.api.decoder import session_of
from support.judge import count, has, rescore

FORMULAS, BATCH = int(os.environ.get("FORMULAS", 200)), 50
POOL = [
    *PHRASES, "CAFÉ", "cafe\u0301", "Über", "STRASSE", "東", "京都 🦊",
    "a.", "the  the", "s", "t", "n", ",", "ho-ho", "!", "…",
    "\n", "don’t", "red\xa0wine", "कम", *map(Pattern, ["ca*", "*o*", "r*d w*", "*s", "th* m*n"]),
]  # fmt: skip


def random_formula(rng):
    def phrases(low, high):
        return rng.sample(POOL, rng.randint(low, high))

    mixed = [[Not(p) if rng.random() < 0.6 else p for p in phrases(2, 3)] for _ in range(rng.choice([0, 0, 1, 2]))]
    include = [phrases(1, 2) for _ in range(rng.randint(0, 3))]
    return {
        "prompt": rng.choice(["the man", "a\n", "東京", "café ", "the ca", ""]),
        "include": [AtLeast(rng.randint(2, 3), clause) if rng.random() < 0.15 else clause for clause in include],
        "exclude": phrases(0, rng.choice([0, 2, 6])),
        "clauses": mixed,
        "stop": rng.choice([None, ".", "the"]),
        "bias": {phrase: rng.uniform(-8, 8) for phrase in phrases(0, rng.choice([0, 0, 2]))},
    }


def verdict(request, text, rules):
    """Whether a ban leaked, and the clauses that are unmet."""

    def holds(literal):
        return not holds(literal.phrase) if isinstance(literal, Not) else has(literal, text, request["prompt"], **rules)

    def met(clause):
        if isinstance(clause, AtLeast):
            return count(clause.phrases, text, request["prompt"], **rules) >= clause.n
        return any(map(holds, clause))

    leaked = any(has(phrase, text, request["prompt"], ban=True, **rules) for phrase in request["exclude"])
    return leaked, [clause for clause in request["include"] + request["clauses"] if not met(clause)]


def fits(request, tokenizer, limit, rules):
    """Whether some choice of alternatives, each after a space, keeps the formula within the limit."""

    def written(phrase):
        return (
            phrase
            if phrase == "\n"
            else " " + (phrase.text.replace("*", "") if isinstance(phrase, Pattern) else phrase)
        )

    ways = [
        ["" if isinstance(one, Not) else written(one) * getattr(clause, "n", 1) for one in clause]
        for clause in request["include"] + request["clauses"]
    ]
    for text in map("".join, itertools.product(*ways)):
        size = len(tokenizer("a" + text)["input_ids"]) - 1
        stopped = request["stop"] and request["stop"] in text
        if 0 < size <= limit and not stopped and verdict(request, text, rules) == (False, []):
            return True
    return False


@pytest.mark.parametrize("one_pass", [False, True], ids=["searches", "one pass"])
def test_random_formulas_keep_the_promises(tokenizer, one_pass, monkeypatch):
    check_formulas(tokenizer, ["gpt2", "llama"], FORMULAS, one_pass, monkeypatch)


@pytest.mark.parametrize("one_pass", [False, True], ids=["searches", "one pass"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "lfm2", "gemma4", "gpt_oss"])
def test_recurrent_layers_shared_keys_and_sinks_keep_them_too(bpe, kind, one_pass, monkeypatch):
    check_formulas(bpe, [kind], FORMULAS // 10, one_pass, monkeypatch)


def check_formulas(tokenizer, kinds, formulas, one_pass, monkeypatch):
    if one_pass:  # under tight limits too
        monkeypatch.setattr("neurologic_fast.api.planner._SHORT", 0)
        monkeypatch.setattr("neurologic_fast.api.defaults.one_sentence", lambda _: False)
    verdicts, seed, faults = [], int(os.environ.get("FIRST_SEED", 0)), []
    while len(verdicts) < formulas:
        rng, seed = random.Random(seed), seed + 1
        decoder = Decoder(wordy_model(rng.choice(kinds), tokenizer, seed), tokenizer)
        rules = {"ignore_case": rng.random() < 0.8, "whole_words": rng.random() < 0.8}
        searches = [
            {},
            {"preset": "fast"},
            {"do_sample": True, "seed": 1},
            {"lookahead": "greedy", "lookahead_steps": 1},
        ]
        options = (
            rules | searches[seed % 4] | {"num_beams": rng.randint(1, 4), "max_new_tokens": rng.choice([3, 6, 10, 16])}
        )
        if one_pass:
            options = rules | {"max_new_tokens": rng.choice([3, 6, 10, 16, 40]), "do_sample": seed % 2 == 0, "seed": 1}
        requests, parsed, session = [], [], session_of(decoder)
        while len(requests) < min(BATCH, formulas // 2):
            request = random_formula(rng)
            try:
                parsed.append(session.parse(request, options))
                requests.append(request)
            except ConstraintError as error:
                assert "contradict" in str(error) and not fits(request, tokenizer, 99, rules), (request, error)
        for request, one, out in zip(requests, parsed, session.run(parsed), strict=True):
            text, limit = out.text, options["max_new_tokens"]
            kept = verdict(request, text, rules) == (False, out.unmet) and out.satisfied == (not out.unmet)
            kept &= len(out.token_ids) <= limit and (out.satisfied or not fits(request, tokenizer, limit, rules))
            if not one.program.unconstrained:
                decoded = tokenizer.decode(out.token_ids, skip_special_tokens=True)
                kept &= "\ufffd" not in text and text.lstrip(" ") == decoded.lstrip(" ")
            if out.token_ids and len(verdicts) % 10 == 0:
                kept &= out.logprob == pytest.approx(
                    rescore(decoder.model, one.tasks[0].prompt, out.token_ids), abs=0.01
                )
            if one_pass and len(verdicts) % 4 == 0:
                kept &= "".join(session.stream(one)) == text
            if not kept:
                faults.append(f"{seed - 1} {options} {request} {text!r} {out.unmet}")
            verdicts.append(out.satisfied)
    assert not faults, "\n".join(faults)
    assert sum(verdicts) > 0.3 * len(verdicts) and (formulas < 100 or not all(verdicts))
