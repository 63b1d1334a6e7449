"""Guesses save passes, and change no result."""

import os
import random

import pytest
from test_server_limits import posting

from neurologic_fast import Decoder, InputError
from support.http_client import TEXT
from support.synthetic import WORDS, byte_level_tokenizer, tiny_model

CASES = int(os.environ.get("SPECULATIONS", "40"))
KINDS = [
    {},
    {"stop": ["e"]},
    {"exclude": ["the", "red wine"]},
    {"include": ["river", "old stone"], "max_new_tokens": 50},
    {"json_schema": {"type": "object", "properties": {"the man": {"type": "integer"}}, "required": ["the man"]}},
    {"regex": r"( [a-z]{1,5}){2,6} and the park\."},
    {"max_words": 9, "ends_with": " the end."},
    {"exclude": ["a"], "stop": ["e"], "min_new_tokens": 8},
]
SAMPLING = [
    {},
    {"do_sample": True},
    {"do_sample": True, "temperature": 0.3, "frequency_penalty": -1},
    {"repetition_penalty": 1.2},
]


@pytest.fixture(scope="module")
def decoder():
    tokenizer = byte_level_tokenizer()
    return Decoder(tiny_model("llama", len(tokenizer), max_position_embeddings=4096), tokenizer)


def test_guesses_change_no_result(decoder):
    """Each request is told its own text, with a word put in, so that there are right guesses and wrong ones."""
    with decoder.profile() as profile:
        for seed in range(CASES):
            rng = random.Random(seed)
            prompt = " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
            options = {"max_new_tokens": rng.randint(24, 40), "seed": seed} | rng.choice(KINDS) | rng.choice(SAMPLING)
            expected = decoder.generate(prompt, speculative=False, **options)
            at = rng.randrange(len(expected.text) + 1)
            request = {"prompt": prompt, "prediction": f"{expected.text[:at]} dog{expected.text[at:]}"}
            for out in decoder.generate_batch([request] * rng.randint(1, 2), **options):
                assert (out.text, out.token_ids, out.finish_reason) == (
                    expected.text,
                    expected.token_ids,
                    expected.finish_reason,
                ), seed
                assert out.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert CASES < profile.accepted < profile.guessed


def test_a_copied_text_takes_few_passes_and_a_full_batch_has_no_guesses(smol):
    text = "The old stone bridge crosses the river just below the mill, where the water runs fast and cold all year."
    chat, steps = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}], {}
    for speculative in (False, True):
        with smol.profile() as profile:
            streamed = "".join(smol.stream(chat, exclude=["zebra"], max_new_tokens=24, speculative=speculative))
        steps[speculative] = profile.steps
        assert text[:80] in streamed and bool(profile.guessed) == speculative
    assert 2 * steps[True] < steps[False]
    with smol.profile() as profile:
        smol.generate_batch([{"prompt": chat}] * 8, exclude=["zebra"], max_new_tokens=6)
    assert not profile.guessed


def test_a_prediction_is_counted_over_http(decoder):
    asked = {"prompt": "the man", "max_tokens": 20}
    with pytest.raises(InputError, match="prediction must be a string"):
        decoder.generate("the man", prediction=["a"])
    with posting(decoder) as post:
        text = post(asked, TEXT).json()["choices"][0]["text"]
        reply = post(asked | {"prediction": {"type": "content", "content": text}}, TEXT).json()
    assert reply["choices"][0]["text"] == text
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


def test_the_server_scores_a_hinted_text_only_for_logprobs(decoder):
    asked, rows, choices = {"prompt": "the man", "hint": "a dog", "include": ["dog"], "max_tokens": 60}, [], []
    with posting(decoder) as post:
        for fields in ({"user": "a"}, {"user": "b", "logprobs": 0}):
            with decoder.profile() as profile:
                choices.append(post(asked | fields, TEXT).json()["choices"][0] | {"logprobs": None})
            rows.append(profile.rows)
    assert choices[0] == choices[1] and rows[0] < rows[1]


def test_a_keyword_sentence_runs_its_width_once(decoder):
    rows = []
    for preset in ("fast", "auto"):
        with decoder.profile() as profile:
            decoder.generate(
                "the man", ["dog", "park", "river"], num_beams=20, max_new_tokens=20, preset=preset, hint=False
            )
        rows.append(profile.rows)
    assert rows[1] <= rows[0] + 25


def test_a_schemas_keys_are_guessed(decoder):
    keys = {f"the old stone bridge {number}": {"type": "boolean"} for number in range(3)}
    schema = {"type": "object", "properties": keys, "required": list(keys), "additionalProperties": False}
    with decoder.profile() as profile:
        out = decoder.generate("the man", json_schema=schema, exclude=["cat"], hint=False, max_new_tokens=100)
    assert out.satisfied and profile.accepted >= 6
