"""The fused step: each phase equals its torch reference, and a step takes few launches."""

import pytest
import torch
from samples import wordy_model
from tape import Queue, queued

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.search.objectives import NearBaseline
from support import fused_cases
from support.launches import launches_by_step

REQUEST = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "stop": "."}
SLOW = {"patterns", "sampled", "near a baseline", "greedy", "free lookahead"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in fused_cases.CASES]
)
def test_each_phase_equals_its_reference(bpe, device, name):
    fused_cases.compare_step(wordy_model("gpt2", bpe, 0).to(device), bpe, name)


def test_the_phases_with_a_forced_end(bpe, device):
    model = wordy_model("bart", bpe, 0).to(device)
    model.generation_config.forced_eos_token_id = 0
    fused_cases.compare_step(model, bpe, "near a baseline", prompt="a dog", do_sample=True, top_k=4)


def test_the_pool_kernels_equal_their_references(bpe, device):
    fused_cases.compare_pool(wordy_model("gpt2", bpe, 0).to(device), bpe)


def test_the_scan_for_one_pass_equals_its_reference(device):
    fused_cases.compare_guess(device, torch.float16)


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError, match="fork, tensor 1"):
        fused_cases.Compared.same("fork", (torch.ones(1), torch.ones(1)), (torch.ones(1), torch.zeros(1)))


@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_makes_at_most_24_launches(bpe, device, graphs):
    decoder = Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton")
    decoder = queued(decoder, Queue()) if graphs else decoder
    counts = launches_by_step(decoder, REQUEST | {"preset": "fast", "max_new_tokens": 8}, steps=3)
    assert 10 <= counts[-1] <= 24


def near_a_baseline(decoder, **options):
    """One search, with a baseline that is longer than a block of the kernel and likes to repeat itself."""
    request = session_of(decoder).parse(
        {}, REQUEST | {"preset": "fast", "num_beams": 3, "tokens_per_beam": 6, "seed": 1} | options
    )
    baseline = decoder.tokenizer(" the dog" * 70 + " red wine runs")["input_ids"]
    task = request.tasks[0]._replace(objective=NearBaseline(2, 3, 0.5, 4.0, 0.1, len(baseline)), baseline=baseline)
    return request._replace(tasks=[task])


def test_repeats_and_overruns_near_a_baseline_equal_the_reference(bpe, device):
    decoder = Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "torch")
    session, bias = session_of(decoder), {"the dog": 1.0}
    session.engine.stepper.search_class = fused_cases.Compared
    (out,) = session.run(
        [
            near_a_baseline(
                decoder, max_new_tokens=9, min_new_tokens=8, no_repeat_ngram_size=0, bias=bias, num_beams=2, include=[]
            )
        ]
    )
    fours = list(zip(*(out.token_ids[at:] for at in range(4)), strict=False))
    assert len(set(fours)) < len(fours)  # so a repeat has grown long enough to cost


def test_a_step_near_a_baseline_makes_at_most_30_launches(bpe, device):
    options = {"repetition_penalty": 1.2, "do_sample": True, "top_k": 5}  # each adds launches
    decoder = queued(Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton"), Queue())
    assert 10 <= launches_by_step(decoder, near_a_baseline(decoder, max_new_tokens=8, **options), steps=3)[-1] <= 30


@pytest.mark.parametrize("lookahead", ["greedy", "soft"])
def test_a_rollout_step_makes_at_most_12_launches(bpe, device, lookahead):
    decoder = Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton")
    options = {
        "prompt": "the man",
        "include": ["dog", "cat"],
        "preset": "paper",
        "lookahead": lookahead,
        "num_beams": 2,
    }
    _, short, long = (launches_by_step(decoder, options | {"lookahead_steps": n}, steps=1)[0] for n in (2, 2, 5))
    assert 3 * 5 <= long - short <= 3 * 12
