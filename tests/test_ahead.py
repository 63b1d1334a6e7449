"""On a GPU the model runs a token ahead of the one-pass strategy. That saves the waits, and changes no text."""

import random
from unittest import mock

import pytest
from samples import random_request, wordy_model
from tape import Queue, Tape, TapeQueue, queued

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.strategies.one_pass import scans
from support.launches import launches_by_step

LONG = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "max_new_tokens": 60}
PENALIZED = {"repetition_penalty": 1.2, "do_sample": True, "top_k": 8, "top_p": 0.9, "seed": 3}


def requests(count):
    rng = random.Random(0)
    for at in range(count):
        request = random_request(rng) | {"stop": [], "seed": at, "max_new_tokens": rng.randint(49, 60)}
        if at % 3 == 0:  # a limit so near that the guesses meet it, and bans that make it back up
            request |= {"include": [], "exclude": ["sits sits", "the"], "max_new_tokens": rng.randint(1, 8)}
        yield request | rng.choice([{}, PENALIZED, {"no_repeat_ngram_size": 2}, {"do_sample": True, "top_k": 0}])


def test_streams_that_come_and_go_get_the_text_of_their_own_run(bpe):
    model = wordy_model("gpt2", bpe, 0)
    plain, session = Decoder(model, bpe), session_of(queued(Decoder(model, bpe), Queue()))
    engine, given = session.engine, [*requests(12), LONG | {"preset": "fast", "num_beams": 3, "max_new_tokens": 9}]
    handles = []
    for request in given:
        handles.append(engine.add(session.parse({}, request), stream=True))
        dropped = engine.add(session.parse({}, LONG))
        for _ in range(3):
            engine.step()
        engine.abort(dropped.id)
    while not engine.idle:
        engine.step()
    for request, handle in zip(given, handles, strict=True):
        ours, theirs = handle.result(), plain.generate(**request)
        assert ours.token_ids == theirs.token_ids and ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
    assert [handle.result().strategy for handle in handles[:-1]] == ["one_pass"] * 12
    assert int(engine.runner.pool.used) == 0


@pytest.mark.parametrize("options", [{}, PENALIZED], ids=["greedy", "sampled"])
def test_the_models_own_choice_is_guessed(bpe, options):
    decoder = queued(Decoder(wordy_model("gpt2", bpe, 0), bpe), Queue())
    with decoder.profile() as profile:
        out = decoder.generate("the man", exclude="bridge wall", max_new_tokens=12, **options | {"eos_token_id": []})
    assert len(out.token_ids) == 12 and profile.steps <= 12 + 2  # the prompt's last token, and a scoring pass


def test_the_kernels_write_the_same_text_without_waiting_for_a_token(bpe, device):
    model, queue = wordy_model("gpt2", bpe, 0).to(device), TapeQueue()
    request = {"prompt": "the man", "exclude": "the", "bias": {"red wine": 6.0}, "max_new_tokens": 4} | PENALIZED
    decoder, expected = queued(Decoder(model, bpe, "triton"), queue), Decoder(model, bpe, "torch").generate(**request)
    engine = session_of(decoder).engine

    def guarded(slots, advance=engine._advance):
        with Tape(uploads=True).recording(), mock.patch.object(queue, "record", lambda work: work):
            advance(slots)

    with mock.patch.object(engine, "_advance", guarded), mock.patch.object(scans, "vocab_scan", side_effect=OSError):
        assert decoder.generate(**request).token_ids == expected.token_ids
    assert queue.late_reads >= len(expected.token_ids) and queue.blocking_reads == 1  # of its scores


def test_a_step_makes_at_most_30_launches_and_one_copy_for_any_number_of_streams(bpe, device):
    counts = []
    for streams in (1, 16):
        queue = Queue()
        decoder = queued(Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton"), queue)
        launches = launches_by_step(decoder, LONG | PENALIZED, 3, streams)
        counts.append((launches[-1], queue.copies, queue.blocking_reads))
    assert 10 <= counts[0][0] <= counts[1][0] <= 30 and counts[0][1:] == counts[1][1:] == (2, 0)
