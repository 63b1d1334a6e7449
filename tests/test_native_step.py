"""The native step: each phase equals its torch reference, and so does the matcher on packed states."""

import random

import pytest
from samples import wordy_model

from neurologic_fast import Decoder
from neurologic_fast.constraints.packed import Phrases
from neurologic_fast.constraints.program import Program
from support import fused_cases
from support.launches import launches_by_step

RULES = ("include", "exclude", "clauses", "ordered", "bias")


@pytest.mark.parametrize("name", fused_cases.CASES)
def test_each_phase_equals_its_reference(bpe, name):
    fused_cases.compare_step(wordy_model("gpt2", bpe, 0), bpe, name, "native")


def test_the_phases_with_a_forced_end(bpe):
    model = wordy_model("bart", bpe, 0)
    model.generation_config.forced_eos_token_id = 0
    fused_cases.compare_step(model, bpe, "near a baseline", "native", prompt="a dog", do_sample=True, top_k=4)


def test_the_pool_equals_its_reference(bpe):
    fused_cases.compare_pool(wordy_model("gpt2", bpe, 0), bpe, backend="native")


@pytest.mark.parametrize("name", ["default", "logic", "patterns", "bans"])
def test_a_packed_state_advances_as_the_reference_does(bpe, name):
    rules = {rule: value for rule, value in fused_cases.CASES[name].items() if rule in RULES}
    program, rng = Program(bpe, **{"exclude": "cat", "stop": "."} | rules).anywhere(), random.Random(0)
    ours, theirs = (Phrases(program, backend=backend) for backend in ("native", "torch"))
    words = [
        bpe(text)["input_ids"] for text in (" red wine", " dog", " ha", " cat", " pets wall", "🦊", ".", " old stone")
    ]
    states = set()
    for _ in range(8):
        state = ours.start("").packed
        for token in (token for word in rng.choices(words, k=5) for token in word[: rng.choice([1, 9, 9])]):
            step = ours.step(state, token, False)
            assert step == theirs.step(state, token, False)
            states.add(state := step.packed)
    assert len(states) > 3
    with pytest.raises(ValueError, match="too short"):
        ours.step(state[:-9], 0, False)


def test_a_step_asks_torch_for_little_more_than_its_new_state(bpe):
    request = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "stop": ".", "preset": "fast"}
    model = wordy_model("gpt2", bpe, 0)
    counts = [launches_by_step(Decoder(model, bpe, backend), request, steps=3)[-1] for backend in ("native", "torch")]
    assert counts[0] <= 64 < 256 < counts[1]
