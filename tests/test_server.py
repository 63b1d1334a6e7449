"""The real command, driven by OpenAI's own client."""

import asyncio
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest
import torch

from neurologic_fast import AtLeast, BanList, Decoder, Glossary, Pattern
from neurologic_fast.integrations.cli import main
from support.http_client import served
from support.judge import has
from support.soak import save_tiny_chat_model

KEY, SECRET = "sk-test", "a secret of the user"
MESSAGES = [{"role": "system", "content": "the old stone bridge " * 6}, {"role": "user", "content": SECRET}]
BANNED, TERMS = ["ho", "cats"], {"wall": "straße"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_tiny_chat_model(str(folder))
    (folder / "bans.txt").write_text("\n".join(BANNED))
    (folder / "terms.csv").write_text("source,target\nwall,straße\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--exclude-file", str(folder / "bans.txt"), "--glossary", str(folder / "terms.csv"), "--max-body", "64K"
    with served(str(folder), *flags, env=os.environ | {"NEUROLOGIC_API_KEY": KEY}) as server:
        yield server


def url(server, route=""):
    return f"http://127.0.0.1:{server.port}{route}"


@pytest.fixture(scope="module")
def decoder(folder):
    return Decoder.from_pretrained(folder)


def generate(decoder, prompt, exclude=(), **options):
    """With what the server adds."""
    options = {"max_new_tokens": 16, "include_stop": False, "glossary": Glossary(TERMS)} | options
    return decoder.generate(prompt, exclude=[*exclude, BanList(BANNED)], **options)


def joined(chunks):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        piece = choice.delta.content or "" if hasattr(choice, "delta") else choice.text
        texts[choice.index] = texts.get(choice.index, "") + piece
    return [texts[index] for index in sorted(texts)]


def check_texts(client, model, decoder):
    sampled = {"do_sample": True, "temperature": 0.9, "seed": 3, "top_k": 0}
    counted = {"include": [{"at_least": 2, "phrases": ["dog"]}, {"pattern": "riv*"}], "ordered": True}
    for fields, options in [
        ({"temperature": 0}, {}),
        ({"n": 3, "temperature": 0.9, "seed": 3, "top_p": 0.8}, sampled | {"num_return_sequences": 3, "top_p": 0.8}),
        ({"n": 2, "temperature": 0}, {"num_return_sequences": 2}),
        ({"extra_body": {"include": "red wine; dog|cat"}}, {"include": ["red wine", ["dog", "cat"]]}),
        ({"extra_body": counted}, {"include": [AtLeast(2, ["dog"]), Pattern("riv*")], "ordered": True}),
        ({"extra_body": {"bad_words": ["a"], "min_tokens": 16}}, {"exclude": ["a"], "min_new_tokens": 16}),
        ({"extra_body": {"span_of": True, "min_chars": 9}}, {"span_of": True, "min_chars": 9}),
        ({"extra_body": {"numbers_from": "", "quotes_from": ["a"]}}, {"numbers_from": "", "quotes_from": "a"}),
        ({"extra_body": {"preset": "fast", "num_beams": 3}}, {"preset": "fast", "num_beams": 3}),
    ]:
        expected = generate(decoder, MESSAGES, **options).nbest
        reply = client.chat.completions.create(model=model, messages=MESSAGES, max_tokens=16, **fields)
        assert [choice.message.content for choice in reply.choices] == [one.text for one in expected], fields
        assert reply.usage.completion_tokens == sum(len(one.token_ids) for one in expected)
        stream = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 16}
        chunks = list(client.chat.completions.create(model=model, messages=MESSAGES, **stream, **fields))
        assert joined(chunks) == [one.text for one in expected] and chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].usage.total_tokens == reply.usage.total_tokens and not chunks[-1].choices
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 24
        last = {choice.index: choice for chunk in chunks for choice in chunk.choices}
        for index, one in enumerate(expected):
            for choice in (reply.choices[index], last[index]):
                assert (choice.finish_reason, choice.satisfied, choice.unmet) == (one.finish_reason, True, [])
                assert list(map(tuple, choice.matches)) == one.matches and len(choice.forced) == len(one.forced)


def check_prompts(client, model, decoder):
    parts = [{"role": "developer", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}, MESSAGES[1]]
    whole = generate(decoder, MESSAGES).text
    stop = next(whole[at : at + 2] for at in range(3, len(whole)) if whole[at : at + 2].isascii())
    choice = client.chat.completions.create(model=model, messages=parts, max_tokens=16, stop=stop).choices[0]
    assert choice.message.content == whole[: whole.index(stop)] and choice.finish_reason == "stop"
    client.chat.completions.create(model=model, messages=[*parts, choice.message.model_dump(), parts[1]], max_tokens=1)

    prompts, own = ["a dog", "the wall and a ball"], {"glossary": {"ball": "café"}, "bias": {"ho": 50, "cats": 50}}
    reply = client.completions.create(model=model, prompt=prompts, max_tokens=16, extra_body=own)
    options = {"glossary": Glossary(TERMS | own["glossary"]), "bias": own["bias"]}
    texts = [choice.text for choice in reply.choices]
    assert texts == [generate(decoder, prompt, **options).text for prompt in prompts]
    assert has("straße", texts[1]) and has("café", texts[1]) and not any(has(ban, " ".join(texts)) for ban in BANNED)
    assert reply.usage.prompt_tokens == sum(map(len, decoder.tokenizer(prompts)["input_ids"]))
    chunks = client.completions.create(model=model, prompt=prompts, max_tokens=16, extra_body=own, stream=True)
    assert joined(chunks) == texts
    short = client.completions.create(model=model, prompt="a", max_tokens=1, extra_body={"include": ["old stone"]})
    assert (short.choices[0].satisfied, short.choices[0].unmet) == (False, [["old stone"]])


def check_logprobs(client, model, decoder):
    (token,), prompt = decoder.tokenizer(" dog")["input_ids"], decoder.tokenizer("a man")["input_ids"]
    with torch.no_grad():
        expected = decoder.model(torch.tensor([[*prompt, token, token]])).logits[0, -3:].log_softmax(1)
    for options in ({}, {"preset": "fast", "num_beams": 2, "no_repeat_ngram_size": 0}):
        fields = {"prompt": "a man", "max_tokens": 3, "logit_bias": {token: 100}, "logprobs": 2, "extra_body": options}
        (choice,) = client.completions.create(model=model, **fields).choices
        assert choice.text == " dog" * 3 == "".join(choice.logprobs.tokens) and choice.logprobs.text_offset == [0, 4, 8]
        assert choice.logprobs.token_logprobs == pytest.approx(expected[:, token].tolist(), abs=1e-3)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs] == pytest.approx(expected.amax(1), abs=1e-3)
    fields = {"messages": MESSAGES, "max_tokens": 16, "logprobs": True, "top_logprobs": 3}
    with client.chat.completions.stream(model=model, **fields, extra_body={"include": ["dog"]}) as stream:
        try:
            (choice,) = stream.get_final_completion().choices
        except openai.LengthFinishReasonError as cut:
            (choice,) = cut.completion.choices
    out, tokens = generate(decoder, MESSAGES, include=["dog"]), choice.logprobs.content
    assert b"".join(bytes(one.bytes) for one in tokens).decode() == out.text
    assert [one.logprob for one in tokens] == pytest.approx(out.token_logprobs[: len(tokens)], abs=1e-3)
    alone = client.chat.completions.create(model=model, **fields | {"top_logprobs": 0}, extra_body={"include": ["dog"]})
    assert [one.logprob for one in alone.choices[0].logprobs.content] == pytest.approx(
        [one.logprob for one in tokens], abs=1e-3
    )
    assert all(len(one.top_logprobs) == 3 and one.top_logprobs[0].logprob >= one.logprob for one in tokens)


def check_formats(client, model, decoder):
    class Pet(pydantic.BaseModel):
        name: str
        age: int

    asked = {"model": model, "messages": MESSAGES, "max_tokens": 40}
    (choice,) = client.chat.completions.parse(**asked, response_format=Pet, extra_body={"include": ["dog"]}).choices
    assert has("dog", choice.message.parsed.name) and choice.satisfied
    chunks = client.chat.completions.create(**asked, response_format={"type": "json_object"}, stream=True)
    assert joined(chunks) == [generate(decoder, MESSAGES, json_schema={"type": "object"}, max_new_tokens=40).text]
    for fields, expression in [
        ({"structured_outputs": {"choice": ["a.b", "(red)"]}}, r"a\.b|\(red\)"),
        ({"structured_outputs": {"regex": r"\d{3}"}}, r"\d{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, r"x\d"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"include": [{"regex": r"\d"}], "starts_with": "A ", "ends_with": "!", "max_words": 4}, r"(?s)A .*\d.*!"),
    ]:
        (choice,) = client.chat.completions.create(**asked, extra_body=fields).choices
        assert re.fullmatch(expression, choice.message.content) and choice.satisfied, fields
    with pytest.raises(openai.BadRequestError, match="backreference"):
        client.chat.completions.create(**asked, extra_body={"regex": r"(a)\1"})


def check_async(server, model, decoder):
    async def call(client, word, stream):
        fields = {"messages": MESSAGES, "max_tokens": 16, "stream": stream, "extra_body": {"include": [word]}}
        reply = await client.chat.completions.create(model=model, **fields)
        return joined([chunk async for chunk in reply])[0] if stream else reply.choices[0].message.content

    async def calls(words):
        async with openai.AsyncOpenAI(base_url=url(server, "/v1"), api_key=KEY, max_retries=0) as client:
            return await asyncio.gather(*(call(client, word, bool(at % 2)) for at, word in enumerate(words)))

    words = ["dog", "park", "京都", "red wine"]
    assert asyncio.run(calls(words)) == [generate(decoder, MESSAGES, include=word).text for word in words]


def check_guards(client, model, server):
    assert httpx.get(url(server, "/health")).status_code == 200
    for route in ("/v1/models", "/metrics", "/openapi.json", "/docs", "/health/", "/other"):
        assert httpx.get(url(server, route)).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="sk-tes").chat.completions.create(model=model, messages=MESSAGES)
    with pytest.raises(openai.NotFoundError, match="not served"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=model, messages=MESSAGES, functions=[{"name": "a"}])
    assert (refusal.value.param, refusal.value.type) == ("functions", "invalid_request_error")
    headers = {"Authorization": f"Bearer {KEY}"}
    for content in (b" " * 70_000, iter([b" " * 7000] * 10)):
        assert httpx.post(url(server, "/v1/completions"), content=content, headers=headers).status_code == 413
    assert 'route="/v1/completions",status="413"} 2.0' in httpx.get(url(server, "/metrics"), headers=headers).text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of OpenAI's own /v1/completions
def check_allow(server):
    """It lifts a request's own ban, and not the server's."""

    def post(**fields):
        body = {"prompt": "the man", "max_tokens": 12} | fields
        return httpx.post(url(server, "/v1/completions"), json=body, headers={"Authorization": f"Bearer {KEY}"})

    (choice,) = post(include=["red wine"], exclude=["red"], allow=["red wine"]).json()["choices"]
    assert choice["satisfied"] and has("red wine", choice["text"])
    schema = {"type": "string", "x-constraints": {"allow": ["two cats"]}}
    for refused in (post(allow=["two cats"]), post(json_schema=schema)):
        assert refused.status_code == 400 and "cannot lift the ban of 'cats'" in refused.text


def test_the_command_serves_openais_client_until_sigterm(server, folder, decoder):
    """One test, so that the server starts once however the tests are dealt out."""
    with openai.OpenAI(base_url=url(server, "/v1"), api_key=KEY, max_retries=0) as client:
        (card,) = client.models.list()
        assert card.id == str(folder) == client.models.retrieve(card.id).id
        for check in (check_texts, check_prompts, check_logprobs, check_formats):
            check(client, card.id, decoder)
        check_async(server, card.id, decoder)
        check_guards(client, card.id, server)
        check_allow(server)

        long = {"max_tokens": 300, "extra_body": {"min_tokens": 300}, "stream": True}
        stream = client.chat.completions.create(model=card.id, messages=MESSAGES, **long)
        server.process.send_signal(signal.SIGTERM)
        with ThreadPoolExecutor(1) as pool:
            expected = pool.submit(generate, decoder, MESSAGES, min_new_tokens=300, max_new_tokens=300)
            assert joined(stream) == [expected.result().text]
        assert server.process.wait(30) == 0
    assert server.log.read_text().splitlines() == [f"serving on {url(server, '/v1')}"]


def test_what_cannot_be_served_is_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "none", "--port", str(taken.getsockname()[1])]) == 2
    assert main(["serve", "--model", "none", "--port", "0", "--api-key", ""]) == 2
    said = capsys.readouterr().err
    assert "cannot listen on '127.0.0.1'" in said and "the API key is empty" in said
