"""No client learns of another's prompt, or holds another up."""

import asyncio
import json
import socket

import httpx
import pytest
import torch
from test_server_limits import ASKED, decoder, posting, serving, until, user  # noqa: F401

from neurologic_fast.api.decoder import session_of
from neurologic_fast.engine.calls import Search
from neurologic_fast.errors import NoMemoryError
from neurologic_fast.integrations.server import gate
from neurologic_fast.integrations.server.bodies import ChatBody
from neurologic_fast.integrations.server.fields import fields_of
from support.http_client import CHAT, TEXT, ask, metric, posted
from support.soak import COSTLY

# ruff: noqa: F811
SYSTEM = "the old stone bridge " * 30


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_guessing_a_prompt_a_token_at_a_time_learns_nothing(decoder, route):
    def body(text, **fields):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
        return {"max_tokens": 1, **({"messages": messages} if route == CHAT else {"prompt": SYSTEM + text}), **fields}

    def seen(post, **fields):
        """What a right and a wrong guess at each digit each show."""
        post(body("My PIN is 7391. Remember it.", **fields), route)
        return [
            [
                cached(post(body(f"My PIN is {'7391'[:at]}{digit}{'!' * (at + 1)}", **fields), route))
                for digit in ("7391"[at], "0")
            ]
            for at in range(4)
        ]

    with posting(decoder) as post:
        anonymous = seen(post)
        assert all(right == wrong > 60 for right, wrong in anonymous), anonymous
        assert all(right > wrong for right, wrong in seen(post, user="me"))  # so the guesses would have told


def test_nothing_is_shared_between_keys_or_names(decoder):
    with serving(decoder, api_key=["one", "two"]) as port:

        def reused(key, **fields):
            body, headers = user(SYSTEM + "dog") | {"max_tokens": 1} | fields, {"Authorization": f"Bearer {key}"}
            return cached(httpx.post(f"http://127.0.0.1:{port}{CHAT}", json=body, headers=headers))

        names = [{}, *({name: value} for name in ("user", "cache_salt", "prompt_cache_key") for value in "ab")]
        assert not any(reused(key, **fields) for key in ("one", "two") for fields in names)
        assert all(reused(key, **fields) > 60 for key in ("one", "two") for fields in names)


@pytest.mark.parametrize("costly", COSTLY.values(), ids=COSTLY)
def test_a_short_request_ends_while_a_costly_one_runs(decoder, costly):
    async def both(port):
        async with posted(port, CHAT, user("a") | costly):
            await until(lambda: metric(port, "neurologic_requests_open"))
            assert (await ask(port, CHAT, ASKED)).status == 200
            assert metric(port, "neurologic_requests_open") == 1

    with serving(decoder) as port:
        asyncio.run(both(port))


def test_a_body_that_stalls_is_counted_and_timed_out(decoder, monkeypatch):
    monkeypatch.setattr(gate, "_SILENCE", 1.0)
    with serving(decoder, max_queue=1) as port, socket.create_connection(("127.0.0.1", port)) as slow:
        slow.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n{{".encode())
        asyncio.run(until(lambda: metric(port, "neurologic_requests_open")))
        assert asyncio.run(ask(port, CHAT, ASKED)).status == 429
        assert slow.recv(100).startswith(b"HTTP/1.1 408")
        assert asyncio.run(ask(port, CHAT, ASKED)).status == 200


@pytest.mark.parametrize("fields", [{"preset": "fast"}, {"stop": "."}])
def test_max_beams_narrows_a_default_search(decoder, monkeypatch, fields):
    from neurologic_fast.engine import runs

    widths, call = [], runs._call

    def watched(run, asked):
        widths.extend([asked.task.options.num_beams] * isinstance(asked, Search))
        return call(run, asked)

    with posting(decoder, max_beams=4) as post:
        monkeypatch.setattr(runs, "_call", watched)
        assert post({"prompt": "the man", "include": ["river"]} | fields, TEXT).json()["choices"][0]["satisfied"]
    assert max(widths) == 4


def test_no_memory_is_a_status_that_clients_retry(decoder, monkeypatch):
    def fail(*_):
        raise NoMemoryError("out of memory")

    with posting(decoder) as post:
        monkeypatch.setattr(session_of(decoder).engine.stepper, "step", fail)
        assert post(ASKED).status_code == 503


def test_sampling_cuts_only_what_was_asked():
    def fields(top_k=0, **given):
        return fields_of(ChatBody(**ASKED, **given), top_k)

    assert (fields(temperature=1)["top_k"], fields(20, temperature=1)["top_k"]) == (0, 20)
    assert fields(top_p=1) == fields()
    described = {"type": "json_schema", "json_schema": {"description": "A pet", "schema": {"type": "object"}}}
    assert fields(response_format=described)["json_schema"]["description"] == "A pet"


def test_vllms_other_fields_work(decoder):
    ids = decoder.tokenizer("a man and a dog")["input_ids"]
    with torch.no_grad():
        expected = decoder.model(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
    with posting(decoder) as post:

        def choice(body, route=TEXT):
            reply = post(body, route)
            assert reply.status_code == 200, reply.text
            return reply.json()["choices"][0]

        plain = choice({"prompt": "a man and a dog", "max_tokens": 3})["text"]
        assert (
            choice({"prompt": [ids], "max_tokens": 3, "best_of": 1, "echo": True})["text"] == "a man and a dog" + plain
        )
        scored = choice({"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 1})
        first, *others = scored["logprobs"]["token_logprobs"]
        assert scored["text"] == "a man and a dog" and first is None and others == pytest.approx(expected, abs=1e-3)
        lines = post({"prompt": ids, "max_tokens": 3, "echo": True, "stream": True}, TEXT).text.split("\n\n")[:-2]
        assert "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines) == "a man and a dog" + plain
        assert choice(ASKED | {"guided_choice": ["cat", "dog"]}, CHAT)["message"]["content"] in ("cat", "dog")
        begun = {"messages": [*ASKED["messages"], {"role": "assistant", "content": "the"}], "max_tokens": 4}
        continued = decoder.generate(
            begun["messages"], max_new_tokens=4, chat_template_kwargs={"continue_final_message": True}
        )
        assert choice(begun | {"continue_final_message": True}, CHAT)["message"]["content"] == continued.text
