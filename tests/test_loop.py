"""asyncio callers, whose steps run on the engine's own thread."""

import asyncio
import multiprocessing
import random
import threading

import pytest
import torch
from samples import random_request
from test_engine import assert_empty, decoder_for, same

from neurologic_fast import InputError
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.loop import Loop

ENDLESS = {"prompt": "a", "min_new_tokens": 120, "max_new_tokens": 120}


def settled(decoder):
    session_of(decoder).thread.submit(int).result(30)
    assert_empty(session_of(decoder).engine)


@pytest.mark.parametrize("late", [False, True])
def test_async_calls_share_steps_with_a_thread_and_equal_the_plain_ones(bpe, late):
    decoder, steppers = decoder_for("gpt2", bpe, late), set()
    decoder.warm_up()
    requests = [random_request(random.Random(seed)) | {"max_new_tokens": 20 + 10 * seed} for seed in range(5)]
    with decoder.profile() as apart:
        alone = [decoder.generate(**request) for request in requests]
    decoder.model.lm_head.register_forward_hook(lambda *_: steppers.add(threading.current_thread()))

    async def streamed(request):
        stream = decoder.astream(**request)
        assert "".join([piece async for piece in stream]) == stream.result.text
        return stream.result

    async def everything():
        calls = [decoder.agenerate(**one) for one in requests[:2]] + [streamed(one) for one in requests[2:4]]
        return await asyncio.gather(*calls, asyncio.to_thread(decoder.generate, **requests[4]))

    with decoder.profile() as together:
        for result, expected in zip(asyncio.run(everything()), alone, strict=True):
            same(result, expected)
    assert together.steps < apart.steps and threading.current_thread() not in steppers
    settled(decoder)


@pytest.mark.parametrize("way", ["cancel", "aclose", "drop"])
def test_a_caller_that_leaves_ends_its_search(bpe, way):
    decoder, allowed, stepping = decoder_for("gpt2", bpe), threading.Semaphore(2), threading.Event()
    session_of(decoder)
    decoder.model.lm_head.register_forward_hook(lambda *_: stepping.set() or (allowed.acquire(timeout=30) and None))

    async def leave():
        if way == "cancel":
            call = asyncio.create_task(decoder.agenerate(**ENDLESS))
            await asyncio.to_thread(stepping.wait, 30)
            call.cancel()
        else:
            stream = decoder.astream(**ENDLESS, exclude="cat", preset="fast", num_beams=1)
            assert await anext(stream)
            if way == "aclose":
                await stream.aclose()
                assert [piece async for piece in stream] == [] and stream.result is None
            del stream
        await asyncio.sleep(0.01)
        allowed.release(1000)
        await asyncio.to_thread(settled, decoder)

    with decoder.profile() as profile:
        asyncio.run(leave())
    assert profile.steps <= 3


def test_an_error_reaches_its_caller_and_the_loop_goes_on(tiny, monkeypatch):
    async def calls():
        loop = Loop.of(session_of(tiny))
        with pytest.raises(InputError, match="num_beams"):
            await anext(tiny.astream("a", num_beams=0))
        with pytest.raises(ZeroDivisionError):
            await tiny.agenerate("a", scorer=lambda *_: 1 / 0)
        assert loop.failure is None
        with monkeypatch.context() as patch, pytest.raises(KeyError):
            patch.setattr(session_of(tiny).engine, "step", lambda: {}["the device"])
            await tiny.agenerate("a")
        assert loop.failure
        return await tiny.agenerate("a", max_new_tokens=3)

    same(asyncio.run(calls()), tiny.generate("a", max_new_tokens=3))
    settled(tiny)


def test_a_forked_child_generates(tiny):
    request, fork = {"prompt": "the man", "include": "dog", "max_new_tokens": 8}, multiprocessing.get_context("fork")
    texts, threads = fork.Queue(), torch.get_num_threads()

    def both():
        torch.ones(1 << 20).sum()  # on this thread's OpenMP team
        return [asyncio.run(tiny.agenerate(**request)).text, tiny.generate(**request).text]

    child = fork.Process(target=lambda: texts.put(both()), daemon=True)
    try:
        torch.set_num_threads(2)
        expected = both()
        child.start()
        assert texts.get(timeout=60) == expected == both()
    finally:
        torch.set_num_threads(threads)
        child.kill()
