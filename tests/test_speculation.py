"""Guesses save passes, and change no result."""

import os
import random

import pytest
from tape import Queue, queued
from test_server_limits import posting

from neurologic_fast import Decoder, InputError
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.warm_up import warm_up
from support.http_client import TEXT
from support.synthetic import WORDS, byte_level_tokenizer, tiny_model

CASES = int(os.environ.get("SPECULATIONS", "40"))
KINDS = [
    {},
    {"stop": ["e"]},
    {"preset": "fast", "num_beams": 1, "include": ["old stone"], "exclude": ["dog"]},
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
    if name := os.environ.get("SPECULATION_MODEL"):
        return Decoder.from_pretrained(name, quantize=os.environ.get("SPECULATION_QUANTIZE"))
    tokenizer = byte_level_tokenizer()
    return Decoder(tiny_model("llama", len(tokenizer), max_position_embeddings=4096), tokenizer)


@pytest.mark.parametrize("device_queue", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_guesses_change_no_result(decoder, device_queue):
    """Each request is told its own text, with a word put in, so that there are right guesses and wrong ones."""
    plain, decoder = decoder, queued(Decoder(decoder.model, decoder.tokenizer), Queue()) if device_queue else decoder
    with decoder.profile() as profile:
        for seed in range(CASES):
            rng = random.Random(seed)
            prompt = " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
            options = {"max_new_tokens": rng.randint(24, 40), "seed": seed} | rng.choice(KINDS) | rng.choice(SAMPLING)
            expected = plain.generate(prompt, speculative=False, **options)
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


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 1}], ids=["greedy", "sampled"])
def test_a_text_without_constraints_takes_guesses(decoder, options):
    options |= {"min_new_tokens": 30, "max_new_tokens": 30}
    expected = decoder.generate("the man", speculative=False, **options)
    session = session_of(decoder)
    request = session.parse({"prompt": "the man"}, options)
    request = request._replace(tasks=[request.tasks[0]._replace(prediction=expected.token_ids)])
    with decoder.profile() as profile:
        assert session.run([request])[0].token_ids == expected.token_ids
    assert profile.steps < 15


def test_a_hinted_text_is_scored_in_one_pass(decoder):
    session, steps = session_of(decoder), []
    for scored in (False, True):
        request = session.parse({"prompt": "the man"}, {"exclude": "cat", "hint": "a dog", "max_new_tokens": 50})
        with decoder.profile() as profile:
            session.run([request._replace(tasks=[request.tasks[0]._replace(scored=scored)])])
        steps.append(profile.steps)
    assert steps[1] == steps[0] + 1


def test_on_a_gpu_a_format_leaves_the_other_requests_their_late_reads(decoder):
    queue = Queue()
    session = session_of(queued(Decoder(decoder.model, decoder.tokenizer), queue))
    search = {"prompt": "a", "preset": "fast", "num_beams": 2, "min_new_tokens": 40, "max_new_tokens": 40}
    for request in (search, {"prompt": "the man", "regex": "[a-z ]{90}", "hint": False, "speculative": False}):
        session.engine.add(session.parse({}, request))
    for _ in range(12):
        session.engine.step()
    assert queue.blocking_reads <= 2 < 10 <= queue.late_reads


def test_on_a_gpu_many_requests_keep_the_warmed_graphs(decoder):
    queue = Queue()
    session = session_of(queued(Decoder(decoder.model, decoder.tokenizer, "torch", max_memory=1 << 28), queue))
    warm_up(session)
    captures = queue.captures
    for _ in range(12):
        session.engine.add(session.parse({"prompt": "the man"}, {"exclude": "cat", "max_new_tokens": 1024}))
    session.engine.step()
    assert session.engine.running == 12 and queue.captures == captures


def test_on_a_gpu_no_text_begins_with_a_suppressed_token(decoder, monkeypatch):
    request = {"prompt": "the man", "exclude": "cat", "max_new_tokens": 4}
    first = decoder.generate(**request).token_ids[0]
    monkeypatch.setattr(decoder.model.generation_config, "begin_suppress_tokens", [first])
    assert queued(Decoder(decoder.model, decoder.tokenizer), Queue()).generate(**request).token_ids[0] != first
