"""Requests join and leave one engine, fail alone, and stream."""

import contextlib
import gc
import itertools
import linecache
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import random_request, wordy_model
from tape import Queue, queued

from neurologic_fast import BanList, Decoder, Forest, InputError, LimitError, ModelError, Not
from neurologic_fast.api.decoder import session_of
from neurologic_fast.common.tensors import leaves
from neurologic_fast.engine import repairs
from support.synthetic import tiny_model

SMALL = {"num_beams": 3, "max_new_tokens": 10}


def decoder_for(kind, tokenizer, late=False, **options):
    decoder = Decoder(wordy_model(kind, tokenizer, 0), tokenizer, **options)
    return queued(decoder, Queue()) if late else decoder


def random_call(rng):
    request = random_request(rng) | rng.choice(
        [
            {},
            {},
            {"include": []},
            {"include": [], "exclude": []},
            {"clauses": [["ho", Not("the")]]},
            {"openers": ["a", "in"]},
        ]
    )
    options = {
        "num_beams": rng.choice([1, 4, 4]),
        "max_new_tokens": rng.randint(4, 14),
        "length_penalty": rng.choice([0.2, 1.0]),
        "clause_reward": rng.choice([0.0, 4.0]),
        "seed": rng.randrange(99),
    }
    extras = [{}, {}, {}, {"do_sample": True, "temperature": rng.uniform(0.5, 2)}, {"num_return_sequences": 2}]
    return request, options | rng.choice([*extras, {"lookahead": "greedy", "lookahead_steps": 2}])


def assert_empty(engine):
    pool = engine.runner.pool
    assert engine.idle and not len(engine.arena) and not any(pool.placement) and int(pool.used) == 0


def same(result, alone):
    assert [one.token_ids for one in result.nbest] == [one.token_ids for one in alone.nbest]
    assert result.logprob == pytest.approx(alone.logprob, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "late", "memory"), [("gpt2", False, None), ("t5", True, None), ("llama", True, 1_500_000)]
)
def test_requests_that_join_and_are_aborted_at_random(bpe, kind, late, memory):
    rng, decoder = random.Random(kind), decoder_for(kind, bpe, late, max_memory=memory)
    session, calls, aborted, maximum = session_of(decoder), {}, set(), 0
    engine = session.engine
    while len(calls) < 30 or not engine.idle:
        for _ in range(rng.choice([0, 0, 1, 3]) * (len(calls) < 30)):
            call = random_call(rng)
            calls[engine.add(session.parse(*call))] = call
        if calls and rng.random() < 0.3 and (handle := rng.choice(list(calls)[-5:])).outcome is None:
            engine.abort(handle.id)
            aborted.add(handle)
        assert all(handle.outcome and handle not in aborted for handle in engine.step())
        maximum = max(maximum, sum(len(table.slots) for table in engine.tables))
    assert_empty(engine)
    assert maximum > 3 and 2 < len(aborted) < 20
    alone = decoder_for(kind, bpe)
    for handle, (request, options) in calls.items():
        if handle not in aborted:
            same(handle.result(), alone.generate(**request, **options))


def test_tasks_that_sit_a_step_out_lose_nothing(bpe, monkeypatch):
    requests = [random_request(random.Random(seed)) for seed in range(6)]
    decoder = decoder_for("gpt2", bpe, late=True)
    monkeypatch.setattr(session_of(decoder).engine.runner, "round_up", lambda rows: max(3, rows // 2))
    with decoder.profile() as profile:
        results = decoder.generate_batch(requests, **SMALL)
    assert profile.steps > 12
    for result, alone in zip(results, decoder_for("gpt2", bpe).generate_batch(requests, **SMALL), strict=True):
        same(result, alone)


def test_a_waiting_request_takes_the_place_of_one_that_ends(bpe):
    session = session_of(decoder_for("gpt2", bpe))
    requests = [
        session.parse({"prompt": "a", "speculative": False}, {"min_new_tokens": n, "max_new_tokens": n})
        for n in (9, 3, 3, 3)
    ]
    with session.meter.profile() as profile:
        assert [index for index, _ in session.outcomes(requests, 2)] == [1, 2, 0, 3]
    assert (profile.steps, profile.rows) == (9, 18)


@pytest.mark.parametrize("late", [False, True])
def test_a_request_fails_alone(bpe, late):
    decoder = decoder_for("gpt2", bpe, late)
    (nan,), (breaks,) = bpe("#")["input_ids"], bpe("$")["input_ids"]

    def embedding(_, ids, vectors):
        if (ids[0] == breaks).any():
            raise KeyError("no such token")
        return vectors.masked_fill((ids[0] == nan)[..., None], torch.nan)

    decoder.model.get_input_embeddings().register_forward_hook(embedding)
    session, calls = session_of(decoder), itertools.count()
    bad = [
        ({"prompt": "# a"}, ModelError),
        ({"prompt": "$ a"}, KeyError),  # in its prefill
        ({"prompt": "a", "include": "a$a"}, KeyError),  # in mid-run
        ({"prompt": "a", "scorer": lambda texts, _: [1 / (2 - next(calls))] * len(texts)}, ZeroDivisionError),
    ]
    good = [{"prompt": "the man", "include": "dog", "exclude": "$"}, {"prompt": "a", "exclude": ["#", "$"]}]
    options = SMALL | {"whole_words": False}
    handles = [
        session.engine.add(session.parse(request, options)) for request in [good[0], *(r for r, _ in bad), good[1]]
    ]
    while not session.engine.idle:
        session.engine.step()
    assert [type(handle.outcome) for handle in handles[1:-1]] == [error for _, error in bad]
    assert_empty(session.engine)
    for handle, request in zip((handles[0], handles[-1]), good, strict=True):
        same(handle.result(), decoder.generate(**request, **options))


def test_a_cache_that_cannot_be_allocated_costs_only_its_request(bpe, monkeypatch):
    decoder = decoder_for("gpt2", bpe)
    session, allocate = session_of(decoder), torch.empty

    def cramped(*shape, **options):
        if len(shape) == 4 and shape[0] > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return allocate(*shape, **options)

    monkeypatch.setattr(torch, "empty", cramped)
    requests = [session.parse({"prompt": "a", "include": "dog"}, SMALL | {"num_beams": n}) for n in (3, 90, 3)]
    outcomes = {index: handle.outcome for index, handle in session.outcomes(requests)}
    assert isinstance(outcomes[1], LimitError)
    assert outcomes[0].token_ids == outcomes[2].token_ids == decoder.generate("a", "dog", **SMALL).token_ids


@pytest.mark.parametrize("kind", ["gpt2", "lfm2"])
def test_ctrl_c_anywhere_leaves_the_engine_usable(bpe, kind):
    """A stream is under way, and a second request is interrupted at one of the package's lines."""
    decoder, rng = decoder_for(kind, bpe, late=kind == "gpt2"), random.Random(0)
    first = {"prompt": "the man", "exclude": "cat", "num_beams": 1, "max_new_tokens": 8, "min_new_tokens": 8}
    second = {"prompt": "a dog", "include": "red wine", "num_beams": 2, "max_new_tokens": 4}
    if kind == "lfm2":  # the stream is a search of one beam that takes guesses, and the other text is scored
        first |= {"preset": "fast", "max_new_tokens": 16, "min_new_tokens": 16}
        first["prediction"] = decoder.generate(**first).text
        second = {"prompt": "a dog", "exclude": "cat", "hint": "the man", "max_new_tokens": 4}
    expected = decoder.generate(**first).text, decoder.generate(**second).text

    def interrupted(at):
        lines = itertools.count()

        def trace(frame, event, _):
            if not any(
                part in frame.f_code.co_filename for part in ("/engine/", "kv_pool", "arena", "runner.py", "_states")
            ):
                return None
            # Python leaves a with statement's own entry and exit open to interrupts.
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
            if event == "line" and not source.startswith("with ") and next(lines) == at:
                raise KeyboardInterrupt
            return trace

        stream = decoder.stream(**first)
        text = next(stream)
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                decoder.generate(**second)
        finally:
            sys.settrace(None)
        assert (text + "".join(stream), decoder.generate(**second).text) == expected, at
        assert_empty(session_of(decoder).engine)
        return next(lines)

    for at in rng.sample(range(interrupted(-1)), int(os.environ.get("INTERRUPTS", 40))):
        interrupted(at)


def test_threads_share_steps(bpe):
    decoder, everyone = decoder_for("gpt2", bpe), threading.Barrier(4)
    requests = [random_request(random.Random(seed)) | {"max_new_tokens": 40, "min_new_tokens": 40} for seed in range(4)]

    def call(request):
        everyone.wait()
        return decoder.generate(**request, num_beams=2)

    with decoder.profile() as profile, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, requests))
    assert profile.steps < 100
    for result, request in zip(results, requests, strict=True):
        same(result, decoder.generate(**request, num_beams=2))


def test_a_scorer_may_call_the_same_decoder(tiny):
    def scorer(decoder):
        return lambda texts, _: [decoder.generate(text or "a", max_new_tokens=1).logprob for text in texts]

    options = {"num_beams": 2, "max_new_tokens": 3}
    other = Decoder(tiny.model, tiny.tokenizer)
    same(tiny.generate("a", scorer=scorer(tiny), **options), tiny.generate("a", scorer=scorer(other), **options))


@pytest.mark.parametrize(("preset", "late"), [("fast", False), ("fast", True), ("auto", True)])
@pytest.mark.parametrize("options", [{"num_beams": 1}, {"num_beams": 3}, {"do_sample": True}], ids=str)
@pytest.mark.thin(preset="auto", options={"num_beams": 1})
def test_the_pieces_of_a_stream_join_to_the_text(tokenizer, options, preset, late):
    decoder, pieces, options = decoder_for("gpt2", tokenizer, late), 0, options | {"preset": preset}
    extras = [
        {"include": ["🦊", "京都 é"]},
        {"include": [], "exclude": [BanList(["the", "a"]), "man"]},
        {"include": [], "exclude": [], "stop": ["dog", "é"]},
        {"include": ["red", "man"], "exclude": ["red man", "man red"], "max_new_tokens": 3},
        {"include": ["dog"], "clauses": [["the", Not("dog")], ["man", Not("the")]]},  # these need the repair
        {"include": [], "exclude": [], "stop": None, "forest": Forest(Forest.either("a 🦊", "the cat"), "runs")},
        {"scorer": lambda texts, _: [-text.count("e") for text in texts], "num_return_sequences": 2},
        {"openers": ["a", "the"]},
    ]
    for seed, extra in enumerate(extras):
        request = random_request(random.Random(seed)) | {"max_new_tokens": 20, "seed": seed} | options | extra
        streamed = list(decoder.stream(**request))
        assert "".join(streamed) == decoder.generate(**request).text and all(streamed), request
        pieces += len(streamed)
    assert pieces >= len(extras) * (1 if options.get("num_beams") == 3 or preset == "auto" else 1.5)


def test_a_stream_gives_text_before_the_end_and_aborts_when_dropped(bpe):
    decoder = decoder_for("gpt2", bpe)
    with pytest.raises(InputError, match="num_beams"):
        decoder.stream("a", num_beams=0)
    with decoder.profile() as profile:
        stream = decoder.stream("a", "dog", "cat", num_beams=1, min_new_tokens=90, preset="fast")
        assert next(stream)
        del stream
        gc.collect()
    assert profile.steps < 20
    assert_empty(session_of(decoder).engine)


def test_sixteen_streams_make_no_more_copies_than_one(bpe):
    def copies(streams):
        queue, copied = Queue(), []
        queue.checkpoint = lambda: lambda tree: copied.extend(leaves(tree)) or tree
        session = session_of(queued(Decoder(wordy_model("gpt2", bpe, 0), bpe), queue))
        requests = [session.parse({"prompt": "a"}, {"min_new_tokens": 9}) for _ in range(streams)]
        handles = session.engine.add_all(requests, stream=True)
        for _ in range(6):
            session.engine.step()
        assert all(handle.text for handle in handles)
        return len(copied)

    assert copies(16) == copies(1) <= 6 * 6


@pytest.mark.parametrize("options", [{}, {"hint": "Say it.", "exclude": "cat"}], ids=str)
def test_a_long_prompt_is_prefilled_between_the_steps_of_a_stream(bpe, options):
    """After a hint it is prefilled twice, and its reply is scored."""
    model = tiny_model("llama", len(bpe), max_position_embeddings=1024)
    decoder, long = Decoder(model, bpe), {"prompt": "the old man " * 100, "max_new_tokens": 80, "min_new_tokens": 80}
    session = session_of(decoder)
    engine, short = session.engine, session.parse({"prompt": "a dog"}, {"max_new_tokens": 1})
    stream = engine.add(session.parse({"prompt": "a"}, {"min_new_tokens": 200, "speculative": False}), stream=True)
    engine.step()
    handle, late = engine.add(session.parse({"speculative": False}, long | options)), engine.add(short)
    while handle.outcome is None:
        written = len(stream.stream.tokens)
        with decoder.profile() as profile:
            engine.step()
        assert profile.rows <= 64 + 3 and len(stream.stream.tokens) == written + 1 and late.outcome
    same(handle.result(), Decoder(model, bpe).generate(**long, **options))


def test_a_repair_holds_up_no_stream(bpe, monkeypatch):
    decoder, go_on, repaired, began = decoder_for("gpt2", bpe), threading.Event(), repairs.repaired, []
    stuck = {"prompt": "a", "include": ["red wine", "old stone"], "max_new_tokens": 2, "preset": "fast"}
    alone, session = decoder.generate(**stuck), session_of(decoder)
    monkeypatch.setattr(repairs, "repaired", lambda *parts: began.append(1) or (go_on.wait(30) and repaired(*parts)))
    handle = session.engine.add(session.parse({}, stuck))
    assert "".join(decoder.stream("a", min_new_tokens=20)) and began and handle.outcome is None
    go_on.set()
    while handle.outcome is None:
        session.engine.step()
    same(handle.result(), alone)
    assert_empty(session.engine)
