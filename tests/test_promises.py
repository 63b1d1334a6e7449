"""Random formulas over accents, CJK and emoji: no banned phrase, and no wrong ``satisfied``.

FORMULAS=5000 makes a long run: so many for each of the two tokenizers.
"""

import os
import random

from samples import PHRASES, wordy_model

from bench.judge import has
from neurologic_fast import ConstraintError, Decoder, Not
from neurologic_fast.decoder import session_of

FORMULAS, BATCH = int(os.environ.get("FORMULAS", 200)), 25
POOL = [*PHRASES, "CAFÉ", "Über", "STRAßE", "東", "京都 🦊", "a.", "the the", "s", "t", "n", ",", "ho-ho"]


def random_formula(rng):
    def phrases(low, high):
        return rng.sample(POOL, rng.randint(low, high))

    mixed = [[Not(p) if rng.random() < 0.6 else p for p in phrases(2, 3)] for _ in range(rng.choice([0, 0, 1, 2]))]
    return {
        "prompt": rng.choice(["the man", "a\n", "東京", "café ", "the ca", ""]),
        "include": [phrases(1, 2) for _ in range(rng.randint(0, 3))],
        "exclude": phrases(0, 6),
        "clauses": mixed,
        "stop": rng.choice([None, ".", "the"]),
    }


def test_random_formulas_keep_the_promises(tokenizer):
    verdicts, seed = [], 0
    while len(verdicts) < FORMULAS:
        rng, seed = random.Random(seed), seed + 1
        decoder = Decoder(wordy_model(rng.choice(["gpt2", "llama"]), tokenizer, seed), tokenizer)
        rules = {"ignore_case": rng.random() < 0.8, "whole_words": rng.random() < 0.8}
        options = rules | rng.choice(
            [{}, {}, {"do_sample": True, "seed": seed}, {"lookahead": "greedy", "lookahead_steps": 1}]
        )
        options |= {"num_beams": rng.randint(1, 4), "max_new_tokens": rng.choice([3, 6, 10, 16])}
        requests = []
        while len(requests) < BATCH:
            try:
                session_of(decoder).parse(request := random_formula(rng), options)
                requests.append(request)
            except ConstraintError as error:
                assert "contradict" in str(error)
        for request, out in zip(requests, decoder.generate_batch(requests, **options), strict=True):
            prompt, text, where = request["prompt"], out.text, (seed, request, out)

            def holds(literal, prompt=prompt, text=text, rules=rules):
                return not holds(literal.phrase) if isinstance(literal, Not) else has(literal, text, prompt, **rules)

            clauses = request["include"] + request["clauses"]
            assert not any(has(phrase, text, prompt, ban=True, **rules) for phrase in request["exclude"]), where
            assert out.unmet == [clause for clause in clauses if not any(map(holds, clause))], where
            assert out.satisfied == (not out.unmet) and len(out.token_ids) <= options["max_new_tokens"], where
            if clauses or request["exclude"]:
                assert "\ufffd" not in text, where
                assert text.lstrip(" ") == tokenizer.decode(out.token_ids, skip_special_tokens=True).lstrip(" "), where
            if not request["exclude"] and not request["clauses"]:
                size = sum(min(len(tokenizer("a " + p)["input_ids"]) - 1 for p in clause) for clause in clauses)
                assert out.satisfied or size > options["max_new_tokens"], where
            verdicts.append(out.satisfied)
    assert 0.5 < sum(verdicts) / len(verdicts) < 1
