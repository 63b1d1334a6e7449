"""The fused step: each phase equals its torch reference, and a step takes few launches."""

import pytest
import torch
from samples import wordy_model
from tape import Queue, queued

from bench import fused_cases
from bench.launches import launches_by_step
from neurologic_fast import Decoder

REQUEST = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "stop": "."}


@pytest.mark.parametrize("name", fused_cases.CASES)
@pytest.mark.thin(2)
def test_each_phase_equals_its_reference(bpe, device, name):
    fused_cases.compare_step(wordy_model("gpt2", bpe, 0).to(device), bpe, name)


def test_the_phases_with_a_forced_end(bpe, device):
    model = wordy_model("bart", bpe, 0).to(device)
    model.generation_config.forced_eos_token_id = 0
    fused_cases.compare_step(model, bpe, "near a draft", prompt="a dog", do_sample=True, top_k=4)


def test_the_pool_kernels_equal_their_references(bpe, device):
    fused_cases.compare_pool(wordy_model("gpt2", bpe, 0).to(device), bpe)


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError, match="fork, tensor 1"):
        fused_cases.Compared.same("fork", (torch.ones(1), torch.ones(1)), (torch.ones(1), torch.zeros(1)))


@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_makes_at_most_24_launches(bpe, device, graphs):
    decoder = Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton")
    decoder = queued(decoder, Queue()) if graphs else decoder
    counts = launches_by_step(decoder, REQUEST | {"preset": "fast", "max_new_tokens": 8}, steps=3)
    assert 10 <= counts[-1] <= 24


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
