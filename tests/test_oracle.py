"""The decoder, with all its pruning and reuse, finds what the plain rules find."""

import random
from types import SimpleNamespace

import pytest
import torch
from oracle import Oracle, near_baseline
from samples import random_request, wordy_model
from tape import Queue, queued

from neurologic_fast import Decoder
from neurologic_fast.search.objectives import NearBaseline

KINDS = ["gpt2", "llama", "t5", "gemma2", "bart"]


def random_options(rng, lookahead):
    return {
        "lookahead": lookahead,
        "max_new_tokens": rng.randint(6, 11),
        "num_beams": rng.randint(1, 4),
        "length_penalty": rng.choice([0.2, 1.0, -0.5]),
        "no_repeat_ngram_size": rng.choice([0, 2, 3]),
        "lookahead_steps": rng.randint(1, 3),
        "lookahead_width": 2,
        "lookahead_weight": rng.choice([0.05, 0.175, 0.6]),
        "lookahead_temperature": 0.5,
        "lookahead_score": rng.choice(["mean", "mean", "joint", "reward"]),
        "partial_weight": rng.choice([0.0, 0.25]),
        "clause_reward": rng.choice([0.0, 3.0]),
        "max_candidates": rng.choice([0, 0, 6]),
        "seed": rng.randrange(100),
    }


def agree(model, tokenizer, request, options, as_on_a_gpu):
    expected = Oracle(model, tokenizer, **request, **options).search()
    decoder = Decoder(model, tokenizer)
    decoder = queued(decoder, Queue()) if as_on_a_gpu else decoder
    out = decoder.generate(**request, **options, preset="paper")
    if expected is None or (out.satisfied and not all(expected.met)):
        return False  # the repair stepped in, which the oracle does not have
    assert out.token_ids == expected.tokens
    assert out.logprob == pytest.approx(expected.logprob, abs=2e-3)
    assert out.satisfied == all(expected.met)
    return True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lookahead", ["greedy", "soft", "beam", "sample", None])
@pytest.mark.thin
def test_constrained_search_equals_the_oracle(bpe, lookahead, kind):
    compared = 0
    for seed in range(4):
        rng = random.Random(f"{lookahead} {kind} {seed}")
        request, options = random_request(rng), random_options(rng, lookahead)
        compared += agree(wordy_model(kind, bpe, seed), bpe, request, options, as_on_a_gpu=seed == 3)
    assert compared >= 3


@pytest.mark.parametrize("seed", range(2))
def test_deep_greedy_rollouts_are_reused_without_changing_the_result(bpe, seed):
    request = random_request(random.Random(seed))
    options = {"max_new_tokens": 13, "num_beams": 4, "lookahead_steps": 5}
    assert agree(wordy_model("gpt2", bpe, seed), bpe, request, options, as_on_a_gpu=False)


@pytest.mark.parametrize("lookahead", ["greedy", "soft", "beam", "sample", None])
@pytest.mark.parametrize("seed", range(4))
def test_unconstrained_search_equals_the_oracle(bpe, lookahead, seed):
    rng = random.Random(f"{lookahead} {seed}")
    request = random_request(rng) | {"include": [], "exclude": []}
    assert agree(
        wordy_model(KINDS[seed], bpe, seed), bpe, request, random_options(rng, lookahead), as_on_a_gpu=seed == 1
    )


def test_the_objective_near_a_baseline_equals_the_oracles():
    rng, objective, tokens = random.Random(0), NearBaseline(9, 5, 1.0, 1.5, 2.0, 12), torch.arange(3)[None, None]
    for length in [*range(20)] * 3:
        baseline, written = (rng.choices([1, 2], k=n) for n in (12, length))
        logprobs = -20 * torch.tensor([[[rng.random() for _ in range(3)]]])
        values = {name: torch.tensor([[value]]) for name, value in vars(objective).items()}
        beams = SimpleNamespace(tokens=torch.tensor([[written + [-1] * (24 - length)]]))
        settings = SimpleNamespace(**values, baseline=torch.tensor([baseline]))
        state = SimpleNamespace(beams=beams, length=torch.tensor([[length]]))
        ours = NearBaseline.scores(settings, state, tokens, tokens == 0, logprobs, None)
        expected = near_baseline(objective, baseline, written, enumerate(logprobs.flatten().tolist()), end=0)
        assert ours.flatten().tolist() == pytest.approx(expected, abs=1e-4)
