"""A whole chat with each family: a thought and a call, and then the result and a constrained answer."""

import json

import openai
import pytest
from chat_forms import FORMS
from test_server_limits import serving
from test_tools import ASKED, TOOLS, calls_of

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from support.hybrid_models import hybrid_model
from support.judge import has, rescore

KINDS = {"qwen3_5": "qwen3_5_text", "gemma4": "gemma4_text", "lfm2.5": "lfm2", "gpt_oss": "gpt_oss"}
CALL = ("weather", {"city": "park", "days": -3})
OPTIONS = {"tools": TOOLS[:1], "reasoning_effort": "low"}
HEADERS = (" <|constrain|>json", "<|constrain|>json", " json", "")
CONTEXT = 24  # tokens. No run so long stands twice in a text here.


@pytest.fixture(scope="module", params=KINDS)
def family(request):
    form = FORMS[request.param]
    tokenizer = form.tokenizer()
    model = hybrid_model(KINDS[request.param], len(tokenizer), initializer_range=0.05, max_position_embeddings=131072)
    return form, Decoder(model, tokenizer)


def wants(decoder, messages, text):
    """Has the random model write it, by a bias on each token after those before it. Gives the prompt."""
    decoder.model.generation_config.sequence_bias = None
    (task,) = session_of(decoder).parse({"prompt": messages}, OPTIONS).tasks
    # No bias has a say in the choice among the headers of a call in a channel.
    texts, runs = {text.replace(" <|constrain|>json", one) for one in HEADERS}, []
    for ids in decoder.tokenizer(sorted(texts))["input_ids"]:
        tokens = [*task.prompt[-CONTEXT:], *ids, decoder.tokenizer.eos_token_id]
        runs += [tuple(tokens[at : at + CONTEXT + 1]) for at in range(len(tokens) - CONTEXT)]
    decoder.model.generation_config.sequence_bias = dict.fromkeys(runs, 30.0)
    return task.prompt


def after(out):
    reply = {"role": "assistant", "content": out.text, "tool_calls": out.tool_calls, "reasoning_content": out.reasoning}
    return [*ASKED, reply, {"role": "tool", "tool_call_id": out.tool_calls[0]["id"], "content": "a sky"}]


def test_in_python(family):
    form, decoder = family
    prompt = wants(decoder, ASKED, form.thought.format("old wall") + form.calls([CALL]))
    out = decoder.generate(ASKED, **OPTIONS)
    assert (out.reasoning, out.text, calls_of(out), out.satisfied) == ("old wall", "", [CALL], True)
    assert out.logprob == pytest.approx(rescore(decoder.model, prompt, out.token_ids), abs=0.02)

    wants(decoder, after(out), form.thought.format("red wine") + form.header + "the dog sits in a red river.")
    stream = decoder.stream(after(out), exclude="red", max_new_tokens=140, hint=False, **OPTIONS)
    text, out = "".join(stream), stream.result
    assert (out.reasoning, out.text, out.satisfied) == ("red wine", text, True)
    assert text.startswith("the dog sits") and not has("red", text)

    wants(decoder, ASKED, form.thought.format("old wall") + form.header + "the dog." + form.calls([CALL]))
    if form.parallel:  # the mark of a call never shows in a stream
        stream = decoder.stream(ASKED, **OPTIONS)
        assert ("".join(stream), calls_of(stream.result)) == ("the dog.", [CALL])


def test_through_the_server(family):
    form, decoder = family
    asked = OPTIONS | {"model": "tiny", "messages": ASKED}
    with (
        serving(decoder) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
    ):
        assert [card.id for card in client.models.list()] == ["tiny"]
        wants(decoder, ASKED, form.thought.format("old wall") + form.calls([CALL]))
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
        first, *pieces = [one for delta in deltas for one in delta.tool_calls or ()]
        assert (first.function.name, json.loads("".join(one.function.arguments for one in pieces))) == CALL
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "old wall"
        assert not any(delta.content for delta in deltas)

        history = after(decoder.generate(ASKED, **OPTIONS))
        wants(decoder, history, form.thought.format("red wine") + form.header + "the dog sits.")
        (choice,) = client.chat.completions.create(**asked | {"messages": history}, logprobs=True).choices
        assert (choice.message.reasoning_content, choice.message.content) == ("red wine", "the dog sits.")
        assert "".join(one.token for one in choice.logprobs.content) == "the dog sits."
