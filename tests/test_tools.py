"""Calls of tools and thoughts, in Python."""

import json

import jsonschema
import pytest
from scripted import Scripted

from neurologic_fast import Decoder, InputError
from support.synthetic import byte_level_tokenizer, tiny_model

_LIST = "{% for t in tools or () %}tool: {{ t.function | tojson }}\n{% endfor %}"
_TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS{{ eos_token }}\n{% endfor %}"
_START = "{% if add_generation_prompt %}assistant: {% endif %}"
_TAGGED = (
    "{% for c in m.tool_calls or () %}{{ '' if loop.first else '\\n' }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_PARAMETERS = (
    "{% for c in m.tool_calls or () %}{{ '' if loop.first else '\\n' }}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)
TEMPLATES = {
    "tagged": _LIST + _TURNS.replace("CALLS", _TAGGED) + _START,
    "parameters": _LIST + _TURNS.replace("CALLS", _PARAMETERS) + _START,
    "plain": _TURNS.replace("CALLS", "") + _START,
}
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


def tokenizer_for(form):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATES[form]
    return tokenizer


def written(form, *calls):
    if form == "parameters":
        bodies = [
            f"<function={name}>\n"
            + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in own.items())
            + "</function>"
            for name, own in calls
        ]
    else:
        bodies = [json.dumps({"name": name, "arguments": own}) for name, own in calls]
    return "\n".join(body if form == "plain" else f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def calls_of(out):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in out.tool_calls]


@pytest.fixture(scope="module", params=TEMPLATES)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def scripted(form):
    return Scripted(tokenizer_for(form))


def test_the_calls_that_a_model_means_are_its_result(scripted, form):
    calls = [("weather", {"city": 'the "old" park', "days": 3}), ("weather_now", {})]
    out = scripted.generate(written(form, *calls), ASKED, tools=TOOLS, include=["river"])
    assert (calls_of(out), out.text, out.finish_reason, out.satisfied) == (calls, "", "tool_calls", True)
    assert len({call["id"] for call in out.tool_calls}) == 2
    assert (
        calls_of(scripted.generate(written(form, *calls), ASKED, tools=TOOLS, parallel_tool_calls=False)) == calls[:1]
    )


def test_words_stay_words_and_have_the_phrases(scripted):
    out = scripted.generate("the dog is in the park.", ASKED, tools=TOOLS)
    assert (out.text, out.tool_calls, out.finish_reason) == ("the dog is in the park.", [], "stop")
    out = scripted.generate("the dog is in the park.", ASKED, tools=TOOLS, include=["river"], max_new_tokens=30)
    assert "river" in out.text.lower() and out.satisfied


def test_words_may_come_before_a_call(scripted, form):
    if form == "plain":
        pytest.skip("nothing marks a call in the middle of a text")
    call = ("weather", {"city": "park"})
    out = scripted.generate("the dog.\n" + written(form, call), ASKED, tools=TOOLS)
    assert (out.text.strip(), calls_of(out)) == ("the dog.", [call])


def test_a_call_keeps_to_its_schema_and_the_bans(scripted, form):
    wrong = written(form, ("weather", {"days": "two", "city": "the red park"}))
    ((name, arguments),) = calls_of(
        scripted.generate(wrong, ASKED, tools=TOOLS, exclude=["red"], parallel_tool_calls=False, max_new_tokens=200)
    )
    jsonschema.validate(arguments, WEATHER)
    assert name == "weather" and "red" not in arguments["city"].split()


def test_every_tool_choice_holds(scripted, form):
    call, named = (
        written(form, ("weather", {"city": "park"})),
        {"type": "function", "function": {"name": "weather_now"}},
    )
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    assert not scripted.generate(call, ASKED, tools=TOOLS, tool_choice="none").tool_calls
    assert scripted.generate("the dog.", ASKED, tools=TOOLS[1:], tool_choice="required").tool_calls
    for choice in (named, allowed):
        assert calls_of(scripted.generate(call, ASKED, tools=TOOLS, tool_choice=choice))[0] == ("weather_now", {})


def test_a_thought_is_apart_from_a_call_and_from_words(scripted, form):
    call = ("weather", {"city": "park"})
    out = scripted.generate(f"<think>\na red dog\n</think>{written(form, call)}", ASKED, tools=TOOLS)
    assert (out.reasoning, out.text, calls_of(out)) == ("a red dog", "", [call])
    out = scripted.generate(
        '<think>a red dog</think>{"city": "park"}', ASKED, json_schema=WEATHER, exclude=["red"], hint=False
    )
    assert (out.reasoning, json.loads(out.text)) == ("a red dog", {"city": "park"})
    cut = scripted.generate("<think>" + "a red dog " * 40, ASKED, max_thinking_tokens=12, regex="cat|man", hint=False)
    assert cut.text in ("cat", "man") and 0 < cut.reasoning_tokens <= 12


def test_earlier_calls_and_their_results_reach_the_model(scripted, form):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "park"}'}}
    history = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "call_1", "content": "a red sky"})
    (task,) = scripted.session.parse({"prompt": history}, {"tools": TOOLS}).tasks
    prompt = scripted.tokenizer.decode(task.prompt)
    assert written(form, ("weather", {"city": "park"})) in prompt and "a red sky" in prompt and "A forecast" in prompt


def test_a_random_models_calls_are_valid_or_said_to_be_cut(form):
    tokenizer = tokenizer_for(form)
    decoder = Decoder(tiny_model("llama", len(tokenizer), max_position_embeddings=4096), tokenizer)
    options = {"tools": TOOLS, "tool_choice": "required", "do_sample": True, "max_new_tokens": 160}
    outs = decoder.generate_batch([{"prompt": ASKED, "seed": seed} for seed in range(6)], **options)
    for out in outs:
        assert out.tool_calls and len(out.token_ids) == len(out.token_logprobs) <= 160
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
def test_a_wrong_tool_is_refused_by_name(scripted, options, cause):
    with pytest.raises(InputError, match=cause):
        scripted.generate("a", ASKED, **options)
