"""OpenAI's penalties and min_p, against a plain loop over transformers' logits."""

import collections

import pytest
import torch

from neurologic_fast import Decoder
from support.synthetic import byte_level_tokenizer, tiny_model

PROMPT, TOKENS = "the man and the dog", 12


@pytest.fixture(scope="module", params=["native", "torch", "triton"])
def decoder(request):
    tokenizer = byte_level_tokenizer()
    return Decoder(tiny_model("llama", len(tokenizer)), tokenizer, backend=request.param)


def greedy(decoder, frequency, presence):
    prompt, written = decoder.tokenizer(PROMPT)["input_ids"], []
    while len(written) < TOKENS and decoder.tokenizer.eos_token_id not in written:
        with torch.no_grad():
            logits = decoder.model(torch.tensor([prompt + written])).logits[0, -1]
        for token, count in collections.Counter(written).items():
            logits[token] -= frequency * count + presence
        written.append(int(logits.argmax()))
    return written


@pytest.mark.parametrize(("frequency", "presence"), [(-2, 0), (0, -2), (-1.5, 0.5)])
def test_penalties_count_the_output_alone(decoder, frequency, presence):
    expected = greedy(decoder, frequency, presence)
    assert expected != greedy(decoder, 0, 0)
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "max_new_tokens": TOKENS}
    assert decoder.generate(PROMPT, **options).token_ids == expected
    assert decoder.generate(PROMPT, exclude=["京都"], **options).token_ids[:3] == expected[:3]


def test_min_p_of_one_leaves_the_likeliest_token(decoder):
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 4}
    expected = greedy(decoder, 0, 0)[:4]
    assert decoder.generate(PROMPT, min_p=1.0, **options).token_ids == expected
    assert decoder.generate(PROMPT, **options).token_ids != expected
