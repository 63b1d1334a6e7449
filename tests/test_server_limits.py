"""Bad requests, limits and clients that leave. The server runs on a thread here, so that its engine can be seen."""

import asyncio
import contextlib
import itertools
import json
import socket
import threading
import time

import httpx
import pytest
import uvicorn
from test_loop import settled

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.common.pacing import checkpoint
from neurologic_fast.integrations.server.app import ServerSettings, create_app
from neurologic_fast.integrations.server.bodies import ChatBody
from support.http_client import CHAT, TEXT, ask, metric, posted
from support.soak import save_tiny_chat_model, soak

ASKED = {"messages": [{"role": "user", "content": "a dog"}], "max_tokens": 4}
ENDLESS = {"prompt": "a", "min_tokens": 4000, "max_tokens": 4000}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("chat"))
    save_tiny_chat_model(folder)
    return Decoder.from_pretrained(folder)


@contextlib.contextmanager
def serving(decoder, max_queue=64, max_compile_seconds=30, max_beams=256, **settings):
    app = create_app(decoder, ServerSettings("tiny", 1 << 20, max_queue, max_compile_seconds, max_beams, **settings))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
    settled(decoder)


@contextlib.contextmanager
def posting(decoder, **limits):
    with serving(decoder, **limits) as port, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:

        def post(body, route=CHAT):
            content = body if isinstance(body, bytes) else json.dumps(body)
            return client.post(route, content=content, headers={"Content-Type": "application/json"})

        yield post


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_a_refusal_names_its_cause(decoder):
    refused = [
        (b"{", "not JSON"),
        (b"[]", "JSON object"),
        (b"\xff", "parsing the body"),
        (b"[" * 100_000, "parsing the body"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "content": "a", "tool_calls": [{}]}]}, "tool_calls"),
        (user([{"type": "image_url", "image_url": {"url": "image.png"}}]), "image_url"),
        (user("\ud800"), "broken character"),
        (user("a " * 5000), "context"),
        ({"inclde": ["a"]}, "Did you mean 'include'"),
        ({"frequency_penalty": 5}, "frequency_penalty"),
        ({"max_completion_tokens": 5}, "max_completion_tokens disagrees with max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 10**30}, "top_k"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"include": ["dog"], "bad_words": ["dog"]}, "contradict"),
        ({"n": 100, "num_beams": 3}, "the limit is 256"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ({"glossary": __file__}, "cannot name a file"),
        ({"forest": __file__}, "line 1"),
        ({"scorer": "os.system"}, "unknown field 'scorer'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
    ]
    with posting(decoder) as post:
        for body, cause in refused:
            reply = post(body if isinstance(body, bytes) else ASKED | {"stream": True} | body)
            assert reply.status_code == 400 and cause in reply.json()["error"]["message"], (cause, reply.text)
        assert "prompt" in post({"prompt": [1, 99999]}, TEXT).json()["error"]["param"]
        assert post(ASKED, "/v1/embeddings").json()["error"].keys() == {"message", "type", "param", "code"}
        harmless = {"tools": [], "frequency_penalty": 0, "user": "me", "stop": None, "seed": -1, "logprobs": None}
        assert post(ASKED | harmless).json()["choices"] == post(ASKED).json()["choices"]


@pytest.mark.parametrize("value", [-1, 1e-300, 10**9, "é", [[None]], {"a": []}, True], ids=str)
def test_no_value_of_any_field_is_a_fault_of_the_servers(decoder, value):
    with posting(decoder) as post:
        for name in ChatBody.model_fields.keys() - {"model"}:
            reply = post(ASKED | {"include": ["dog"], "do_sample": True, name: value})
            assert reply.status_code in (200, 400), (name, reply.text)


@pytest.mark.parametrize("silent", [{"stream": False}, {"stream": True, "openers": ["a", "the"]}], ids=str)
def test_a_client_that_leaves_frees_its_rows_within_two_steps(decoder, monkeypatch, silent):
    """Each step waits for the test, so that the count does not depend on the machine's speed."""
    engine, allowed = session_of(decoder).engine, threading.Semaphore(3)
    step = engine.step

    async def leave(port):
        async with posted(port, TEXT, ENDLESS | silent):
            await until(lambda: profile.steps == 3 and engine.running)
            full = await ask(port, CHAT, ASKED)
        await until(lambda: not engine._handles)
        allowed.release(1000)
        await until(lambda: engine.idle)
        assert full.status == 429 and profile.steps <= 3 + 2
        assert (await ask(port, CHAT, ASKED)).status == 200

    with serving(decoder, max_queue=1) as port, decoder.profile() as profile:
        monkeypatch.setattr(engine, "step", lambda: allowed.acquire(timeout=30) and step())
        asyncio.run(leave(port))
        assert metric(port, 'neurologic_requests_total{route="/v1/completions",status="499"}') == 1


def test_a_slow_compile_is_stopped_and_holds_up_no_other_request(decoder, monkeypatch):
    parser, spins, others = session_of(decoder).parser, itertools.count(), threading.Event()
    constraints = parser.constraints

    def endless(given, *rest):
        if "slow" in given["include"]:
            others.wait(30)
        while "slow" in given["include"]:
            next(spins)
            checkpoint()
        return constraints(given, *rest)

    async def both(port):
        slow = asyncio.create_task(ask(port, CHAT, ASKED | {"include": ["slow"]}))
        assert (await ask(port, CHAT, ASKED | {"stream": True})).status == 200 and not slow.done()
        others.set()
        assert (await slow).status == 400

    with serving(decoder, max_compile_seconds=1) as port:
        monkeypatch.setattr(parser, "constraints", endless)
        asyncio.run(both(port))
        spun = next(spins)
        time.sleep(0.02)
        assert next(spins) == spun + 1


def test_a_fault_of_the_servers_is_logged_without_the_prompt(decoder, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError(ASKED["messages"][0]["content"])

    with posting(decoder) as post:
        monkeypatch.setattr(session_of(decoder).engine.stepper, "step", fail)
        whole, stream = post(ASKED), post(ASKED | {"stream": True})
    assert (
        whole.status_code == 500 and whole.json()["error"]["type"] == "server_error" and "server_error" in stream.text
    )
    assert caplog.text.count("failed with RuntimeError") == 2 and "a dog" not in caplog.text + whole.text


def test_bad_clients_among_many_harm_no_other(decoder):
    with serving(decoder) as port:
        ends = asyncio.run(soak(port, Decoder(decoder.model, decoder.tokenizer), range(60), 24))
    assert ends == {"as alone": 40, "left": 10, "refused": 10}
