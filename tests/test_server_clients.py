"""Tools, thoughts and structured replies, through the clients that people use."""

import asyncio
import json
import os

import openai
import pydantic
import pytest
from chat_forms import FORMS
from test_server_limits import serving
from test_tools import ASKED, TOOLS

from neurologic_fast import BanList, Decoder
from support.http_client import served
from support.judge import has
from support.synthetic import tiny_model


class Pet(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def client():
    """Its model always thinks, and would think of the banned word."""
    tokenizer = FORMS["tagged"].tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    decoder = Decoder(tiny_model("llama", len(tokenizer), max_position_embeddings=4096), tokenizer)
    with (
        serving(decoder, bans=BanList(["dog"])) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client,
    ):
        assert [card.id for card in client.models.list()] == ["tiny"]
        client.dog = tokenizer(" dog")["input_ids"][0]
        yield client


SHORT = {"model": "tiny", "extra_body": {"max_thinking_tokens": 12}}
FORCED = {"tool_choice": "required", "parallel_tool_calls": False}


def test_a_chat_has_a_call_its_result_and_a_structured_reply(client):
    asked = SHORT | FORCED | {"messages": ASKED, "tools": TOOLS[:1], "max_tokens": 120}
    reply = client.chat.completions.create(**asked)
    message = reply.choices[0].message
    (call,) = message.tool_calls
    assert message.content is None and "city" in json.loads(call.function.arguments) and message.reasoning_content
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 12
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    first, *pieces = [one for delta in deltas for one in delta.tool_calls or ()]
    assert (first.id, first.function.name) == (call.id, "weather") and len(pieces) > 1
    assert "".join(one.function.arguments for one in pieces) == call.function.arguments
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content

    history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": "a red sky"}]
    asked = SHORT | {"messages": history, "response_format": Pet, "max_tokens": 2000, "logprobs": True}
    asked["extra_body"] = SHORT["extra_body"] | {"max_words": 6}
    (choice,) = client.chat.completions.parse(**asked).choices
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choice.message.parsed
    assert isinstance(choice.message.parsed, Pet)
    assert b"".join(bytes(one.bytes) for one in choice.logprobs.content).decode() == choice.message.content


def test_a_response_has_a_call_its_result_and_a_structured_reply(client):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    asked = SHORT | FORCED | {"input": "the man", "instructions": "a cat", "tools": tools, "max_output_tokens": 120}
    response = client.responses.create(**asked, include=["reasoning.encrypted_content"])
    thought, call = response.output
    assert thought.content[0].text and call.name == "weather" and "city" in json.loads(call.arguments)
    events = list(client.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(one.delta for one in events if one.type.endswith("arguments.delta")) == call.arguments
    assert events[-1].response.usage.output_tokens == response.usage.output_tokens

    history = [*ASKED, thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": "a red sky"}]
    asked = SHORT | {"input": history, "text_format": Pet, "max_output_tokens": 2000}
    asked["extra_body"] = SHORT["extra_body"] | {"max_words": 6}
    pet = client.responses.parse(**asked).output_parsed
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == pet and isinstance(pet, Pet)
    assert has(
        "park", client.responses.create(model="tiny", input="a", max_output_tokens=30, include=["park"]).output_text
    )
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        client.responses.create(model="tiny", input="a", previous_response_id=response.id)


def test_the_servers_bans_hold_in_a_thought_and_in_keys(client):
    asked = SHORT | {"messages": ASKED, "max_tokens": 30, "logit_bias": {client.dog: 100}}
    message = client.chat.completions.create(**asked).choices[0].message
    assert message.reasoning_content and not has("dog", f"{message.reasoning_content} {message.content}")
    schema = {"name": "a", "schema": {"type": "object", "properties": {"the dog is out": {"type": "integer"}}}}
    with pytest.raises(openai.BadRequestError, match="this server bans"):
        client.chat.completions.create(**asked, response_format={"type": "json_schema", "json_schema": schema})


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and foggy in {city}."


QUESTION, DESCRIBED = "What is the weather in Paris right now?", "My pet is called Rex and is 3 years old."
REX = Pet(name="Rex", age=3)


def check_langchain(url, model):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat, weather = ChatOpenAI(base_url=url, api_key="none", model=model), tool(get_weather)
    with_tool, structured = chat.bind_tools([weather]), chat.with_structured_output(Pet)

    def streamed(messages):
        first, *others = with_tool.stream(messages)
        return sum(others, first)

    for ask in (with_tool.invoke, streamed):
        reply = ask([HumanMessage(QUESTION)])
        assert "17" in ask([HumanMessage(QUESTION), reply, *map(weather.invoke, reply.tool_calls)]).content
    assert structured.invoke(DESCRIBED) == REX == list(structured.stream(DESCRIBED))[-1]


def check_instructor(url, model):
    import instructor

    with openai.OpenAI(base_url=url, api_key="none") as own:
        completions = instructor.from_openai(own).chat.completions
        asked = {"model": model, "messages": [{"role": "user", "content": DESCRIBED}], "response_model": Pet}
        assert completions.create(**asked).model_dump() == REX.model_dump()
        assert list(completions.create_partial(**asked))[-1].model_dump() == REX.model_dump()


def check_pydantic_ai(url, model):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def outputs(agent, prompt):
        async with agent.run_stream(prompt) as stream:
            return await stream.get_output(), (await agent.run(prompt)).output

    async def check(kind):
        own = kind(model, provider=OpenAIProvider(base_url=url, api_key="none"))
        assert all("17" in text for text in await outputs(Agent(own, tools=[get_weather]), QUESTION))
        assert await outputs(Agent(own, output_type=Pet), DESCRIBED) == (REX, REX)

    for kind in (OpenAIChatModel, OpenAIResponsesModel):
        asyncio.run(check(kind))


@pytest.fixture(scope="module")
def capable_server():
    """A model that calls a tool of its own accord."""
    model = os.environ.get("TOOL_MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    with served(model, *("--quantize", "int8") * (not model.endswith(".gguf"))) as server:
        yield f"http://127.0.0.1:{server.port}/v1", model


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_langchain, check_instructor, check_pydantic_ai])
def test_a_framework_works_with_its_defaults(capable_server, check, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    check(*capable_server)
