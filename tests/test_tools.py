"""Calls of tools and thoughts, in Python."""

import json

import jsonschema
import pytest
from chat_forms import FORMS
from scripted import Scripted

from neurologic_fast import Decoder, InputError
from neurologic_fast.api.decoder import session_of
from support.judge import rescore
from support.synthetic import tiny_model

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]
ASKED = [{"role": "user", "content": "the man"}]


def calls_of(out):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in out.tool_calls]


def tool(**parameters):
    return [{"name": "weather", "parameters": {"type": "object", **parameters}}]


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(scope="module")
def scripted(form):
    return Scripted(form.tokenizer())


@pytest.fixture
def reply(scripted, form):
    """Of a model that would write the text without a thought."""
    return lambda text, **options: scripted.generate(text, ASKED, max_thinking_tokens=0, **{"tools": TOOLS} | options)


def prompt_of(scripted, messages, **options):
    (task,) = scripted.session.parse({"prompt": messages}, options).tasks
    return scripted.tokenizer.decode(task.prompt)


def test_the_calls_that_a_model_means_are_its_result(scripted, form, reply):
    calls = [("weather", {"city": 'the "old" park', "days": -3}), ("weather_now", {})][: 1 + form.parallel]
    out = reply(form.calls(calls), include=["river"])
    assert (calls_of(out), out.text, out.finish_reason, out.satisfied) == (calls, "", "tool_calls", True)
    assert len({call["id"] for call in out.tool_calls}) == len(calls)
    assert scripted.tokenizer.decode(out.token_ids).startswith(form.calls(calls))
    assert calls_of(reply(form.calls(calls), parallel_tool_calls=False)) == calls[:1]


def test_every_kind_of_value_comes_through(form, reply):
    arguments = {
        "at": "2024-02-29",
        "code": "0123",
        "digits": "17",
        "exact": True,
        "limit": None,
        "note": "it's 東京,\n{a: [b)} \\n",
        "places": [{"name": "the park", "size": -0.5, "wet": False}, {"name": "", "size": 1e-07, "tags": []}],
    }
    kinds = {"code": "string", "digits": "string", "exact": "boolean", "limit": ["integer", "null"], "note": "string"}
    properties = {"at": {"type": "string", "format": "date"}} | {key: {"type": kind} for key, kind in kinds.items()}
    tools = tool(properties=properties | {"places": {"type": "array", "items": {"type": "object"}}})
    assert calls_of(reply(form.calls([("weather", arguments)]), tools=tools)) == [("weather", arguments)]
    call = ("weather", {"park": 3, "river": 4})
    assert calls_of(reply(form.calls([call]), tools=tool(additionalProperties={"type": "integer"}))) == [call]


def test_words_stay_words_and_have_the_phrases(form, reply):
    out = reply(f"{form.header}the dog is in the park.")
    assert (out.text, out.tool_calls, out.finish_reason) == ("the dog is in the park.", [], "stop")
    out = reply(f"{form.header}the dog is in the park.", include=["river"], max_new_tokens=40)
    assert "river" in out.text.lower() and out.satisfied and out.text.startswith("the dog")


def test_words_may_come_before_a_call(form, reply):
    if form in (FORMS["plain"], FORMS["gpt_oss"]):
        pytest.skip("nothing marks a call in the middle of a text")
    call = ("weather", {"city": "park"})
    out = reply("the dog.\n" + form.calls([call]))
    assert (out.text.strip(), calls_of(out)) == ("the dog.", [call])
    out = reply("the dog.\n" + form.calls([("climate", {})]))
    assert (out.text.strip(), out.tool_calls, out.finish_reason) == ("the dog.", [], "stop")


@pytest.mark.parametrize("wrong", [{"days": "two"}, {"days": -3}, {"days": -3, "hours": 2}])
def test_a_call_keeps_to_its_schema_and_the_bans(form, reply, wrong):
    text = form.calls([("weather", wrong | {"city": "the red park"})])
    out = reply(text, exclude=["red"], parallel_tool_calls=False, max_new_tokens=200)
    ((name, arguments),) = calls_of(out)
    jsonschema.validate(arguments, WEATHER | {"additionalProperties": False})
    assert name == "weather" and "red" not in arguments["city"].split() and out.satisfied


def test_a_valid_argument_stands_beside_one_that_is_written_again(form, reply):
    properties = {"days": {"type": "integer"}, "unit": {"enum": ["celsius", "kelvin"]}}
    tools = tool(properties=properties, required=["days", "unit"])
    out = reply(form.calls([("weather", {"days": -3, "unit": "kelvins"})]), tools=tools)
    assert calls_of(out)[0] == ("weather", {"days": -3, "unit": "kelvin"})
    tools = tool(anyOf=[{"properties": {"unit": properties["unit"]}, "required": ["unit"]}])
    assert reply(form.calls([("weather", {})]), tools=tools, parallel_tool_calls=False).satisfied


def test_every_tool_choice_holds(form, reply):
    call, named = form.calls([("weather", {"city": "park"})]), {"type": "function", "function": {"name": "weather_now"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert not reply(call, tool_choice="none").tool_calls
    assert reply("the dog.", tools=TOOLS[1:], tool_choice="required").tool_calls
    for choice in (named, allowed):
        assert calls_of(reply(call, tool_choice=choice))[0] == ("weather_now", {})


@pytest.mark.parametrize("name", ["goodbye", "weather_later", "weath"])
@pytest.mark.parametrize("tools", [TOOLS, TOOLS[:1]], ids=["two", "one"])
def test_a_tool_that_does_not_exist_becomes_words(scripted, form, reply, name, tools):
    invented, call = (name, {"city": "river"}), ("weather", {"city": "park"})
    out = reply(form.calls([invented]), tools=tools, without_tools="the old man.")
    assert (out.text, out.tool_calls, out.finish_reason, out.satisfied) == ("the old man.", [], "stop", True)
    assert calls_of(reply(form.calls([call, invented]), tools=tools)) == [call]
    assert reply(form.calls([invented]), tools=tools, tool_choice="required", max_new_tokens=150).tool_calls


def test_words_in_place_of_a_call_keep_the_thought_and_the_constraints(scripted, form):
    text = form.thought.format("a red dog") + form.calls([("goodbye", {})])
    options = {"reasoning_effort": "low", "regex": "the (cat|man)", "hint": False}
    out = scripted.generate(text, ASKED, tools=TOOLS, without_tools="the man", **options)
    assert (out.reasoning, out.tool_calls) == ("a red dog", []) and out.text in ("the man", "the cat")
    (task,) = scripted.session.parse({"prompt": ASKED}, {"tools": TOOLS}).tasks
    bare = scripted.tokenizer.decode(task.tools.without_tools("a hint"))
    assert "the man a hint" in bare and "forecast" not in bare


def test_a_thought_is_apart_from_a_call_and_from_words(scripted, form):
    call, thought = ("weather", {"city": "park"}), form.thought.format("a red dog")
    out = scripted.generate(thought + form.calls([call]), ASKED, tools=TOOLS, reasoning_effort="low")
    assert (out.reasoning, out.text, calls_of(out)) == ("a red dog", "", [call])
    options = {"json_schema": WEATHER, "exclude": ["red"], "hint": False, "reasoning_effort": "high"}
    out = scripted.generate(thought + form.header + '{"city": "park"}', ASKED, **options)
    assert (out.reasoning, json.loads(out.text)) == ("a red dog", {"city": "park"})
    assert scripted.tokenizer.decode(out.token_ids[: out.reasoning_tokens]) == thought + form.header
    long = form.thought.format("a red dog " * 40)
    cut = scripted.generate(long, ASKED, max_thinking_tokens=40, regex="cat|man", hint=False)
    assert cut.text in ("cat", "man") and cut.reasoning.startswith("a red")
    assert cut.reasoning_tokens <= 40 + len(scripted.tokenizer(form.header)["input_ids"])


@pytest.mark.parametrize("options", [{"reasoning_effort": "none"}, {"max_new_tokens": 3}, {"openers": ["the"]}])
def test_without_room_for_a_thought_the_prompt_leads_to_the_answer(scripted, form, options):
    out = scripted.generate(" man", ASKED, **options)
    assert (out.text, out.reasoning) == (" man", None)
    if form.opened or form.header:
        assert prompt_of(scripted, ASKED, **options).removesuffix("the").rstrip().endswith(form.header or "</think>")


def test_the_effort_reaches_a_template_that_reads_it():
    gemma, gpt_oss = (Scripted(FORMS[name].tokenizer()) for name in ("gemma4", "gpt_oss"))
    assert "<|think|>" in prompt_of(gemma, ASKED, reasoning_effort="low")
    assert "<|think|>" not in prompt_of(gemma, ASKED)
    for effort, level in {"minimal": "low", "high": "high", "max": "high", None: "medium"}.items():
        assert f": {level}" in prompt_of(gpt_oss, ASKED, reasoning_effort=effort)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.weather<|message|>",
    ],
)
def test_a_call_in_a_channel_may_have_any_of_its_headers(header):
    out = Scripted(FORMS["gpt_oss"].tokenizer()).generate(header + '{"city": "park"}<|call|>', ASKED, tools=TOOLS)
    assert (calls_of(out), out.reasoning) == ([("weather", {"city": "park"})], None)


def test_earlier_calls_and_their_results_reach_the_model(scripted, form):
    def history(*cities, **fields):
        functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
        calls = [{"id": city, "type": "function", "function": one} for city, one in zip(cities, functions, strict=True)]
        results = [{"role": "tool", "tool_call_id": city, "content": f"a sky over {city}"} for city in cities]
        return [*ASKED, {"role": "assistant", "content": None, "tool_calls": calls} | fields, *results]

    prompt = prompt_of(scripted, history("park"), tools=TOOLS)
    call = '<|message|>{"city": "park"}<|call|>' if form.header else form.calls([("weather", {"city": "park"})])
    assert call in prompt.replace("'", '"') and "a sky over park" in prompt and "A forecast" in prompt
    prompt = prompt_of(scripted, history("park", "wall", content="a look", reasoning_content="a plan"), tools=TOOLS)
    assert prompt.count("wall") == prompt.count("park") == 2 and "a look" in prompt
    assert "a plan" in prompt or not scripted.session.parser._prompts.abilities.thought_key
    start = prompt_of(scripted, ASKED)
    assert prompt.endswith(start[start.index("the man") + 20 :])
    words = [*ASKED, {"role": "assistant", "content": "a dog"}, *ASKED]
    empty = [*ASKED, words[1] | {"tool_calls": [], "thinking": None}, *ASKED]
    assert prompt_of(scripted, empty) == prompt_of(scripted, words)


def test_a_random_models_calls_are_valid_or_said_to_be_cut(form):
    tokenizer = form.tokenizer()
    decoder = Decoder(tiny_model("llama", len(tokenizer), max_position_embeddings=4096), tokenizer)
    options = {"tools": TOOLS, "tool_choice": "required", "do_sample": True, "max_new_tokens": 160}
    requests = [{"prompt": ASKED, "seed": seed} for seed in range(6)]
    outs = decoder.generate_batch(requests, max_thinking_tokens=0, **options)
    (task,) = session_of(decoder).parse(requests[0], options | {"max_thinking_tokens": 0}).tasks
    for out in outs:
        assert out.tool_calls and len(out.token_ids) == len(out.token_logprobs) <= 160
        assert out.logprob == pytest.approx(rescore(decoder.model, task.prompt, out.token_ids), abs=0.05)
        for name, arguments in calls_of(out) if out.finish_reason == "tool_calls" else ():
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})
    assert any(out.finish_reason == "tool_calls" for out in outs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS * 2}, "twice"),
        ({"tools": [{"type": "web_search"}]}, "only tools of the type"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "not among tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"reasoning_effort": "some"}, "must be one of"),
    ],
)
def test_a_wrong_tool_is_refused_by_name(options, cause):
    with pytest.raises(InputError, match=cause):
        Scripted(FORMS["tagged"].tokenizer()).generate("a", ASKED, **options)
