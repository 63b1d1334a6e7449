"""How a model writes a call, found by having its chat template write some."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..constraints.thought_marks import CHANNELS
from ..constraints.vocabulary import Vocabulary
from ..search.parts import CALL_ID, CallForm, ParameterForm

Messages = Sequence[Mapping[str, Any]]
PLAIN = CallForm('{"name": "', '", "arguments": ', "}", '}\n{"name": "')
# SmolLM3's template asks for these, but writes none itself.
_TAGGED = CallForm(
    '<tool_call>\n{"name": "', PLAIN.middle, "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
)
# Most of LFM2's templates write none either.
_PYTHON = CallForm("<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "), ", ParameterForm("=", "", ", ", "(", '"'))
# gpt-oss names the tool after the channel, and its template before. A comment without a tool announces calls.
_TO, _COMMENTARY, _ANALYSIS = " to=functions.", "<|channel|>commentary", "<|channel|>analysis"
_JSON_HEADERS = (" <|constrain|>json<|message|>", "<|constrain|>json<|message|>", " json<|message|>", "<|message|>")
_IN_CHANNELS = CallForm(
    _COMMENTARY + _TO,
    _JSON_HEADERS[0],
    closing="",
    joint=None,
    variants=(
        *((_COMMENTARY + _TO, header) for header in _JSON_HEADERS[1:]),
        *((_ANALYSIS + _TO, header) for header in _JSON_HEADERS),
        *((_TO, _COMMENTARY + header) for header in _JSON_HEADERS),
    ),
    signs=("to=", f"{_COMMENTARY} to=", f"{_ANALYSIS} to=", f"{_COMMENTARY}<|message|>"),
)
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # under which a message may have its thought
_NAMES, _WORDS, _RESULT, _THOUGHT = ("probe_one", "probe_two"), "Probe words", "Probe result", "Probe thought"
_ARGUMENTS = {"key_a": "value_a", "key_b": 987654}
_AS_JSON = re.compile(r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*987654\s*\}')
_AS_PARAMETERS = re.compile(r"(.*?)key_a(.+?)value_a(.+?)key_b(.+?)987654(.*)", re.DOTALL)
_PROPERTIES = {"key_a": {"type": "string", "description": "a"}, "key_b": {"type": "integer", "description": "b"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": _PARAMETERS}} for name in _NAMES
]
_QUESTION = {"role": "user", "content": "Probe question"}


class TemplateAbilities(NamedTuple):
    """What a template cannot do is written into the messages' content for it."""

    form: CallForm = PLAIN
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    has_system_role: bool = True
    thought_key: str | None = None  # of a message with calls
    words_beside_thought: bool = True  # such a message may have both


def abilities_of(render: Callable[..., str], ends: Sequence[str], vocabulary: Vocabulary) -> TemplateAbilities:
    """``render`` takes messages and tools. ``ends`` are the texts of the model's end ids."""

    def text(*messages: Mapping[str, Any], tools: Any = _TOOLS) -> str:
        try:
            return render(list(messages), tools)
        except Exception:  # a template is a program, and can raise anything
            return ""

    def written(*arguments: Mapping[str, Any]) -> str:
        """What a message of calls has in place of words."""
        whole = text(_QUESTION, _message(arguments))
        start = len(os.path.commonprefix([whole, in_words.partition(_WORDS)[0]]))  # noqa: RUF071
        own = whole[start:]
        last = max(own.rfind(part) for part in (*_NAMES, "987654"))
        return own[: min((at for end in ends if (at := own.find(end, last)) >= 0), default=len(own.rstrip()))]

    system = _WORDS in text({"role": "system", "content": _WORDS}, _QUESTION, tools=None)
    listing, in_words = text(_QUESTION), text(_QUESTION, {"role": "assistant", "content": _WORDS})
    if _NAMES[0] not in listing:
        return TemplateAbilities(has_system_role=system)
    result = {"role": "tool", "tool_call_id": CALL_ID, "name": _NAMES[0], "content": _RESULT}
    results = _RESULT in text(_QUESTION, _message([_ARGUMENTS]), result)
    form = _form(written(_ARGUMENTS), written(_ARGUMENTS, _ARGUMENTS), written({}))
    if form and vocabulary.thought_marks is CHANNELS and form.opening.endswith(_TO):
        form = _IN_CHANNELS
    if form:
        thoughts = {key: _message([_ARGUMENTS]) | {key: _THOUGHT} for key in THOUGHT_KEYS}
        key = next((key for key, message in thoughts.items() if _THOUGHT in text(_QUESTION, message, result)), None)
        both = not key or _WORDS in text(_QUESTION, thoughts[key] | {"content": _WORDS}, result)
        return TemplateAbilities(form, True, True, results, system, key, both)
    if _NAMES[0] not in written(_ARGUMENTS):
        if "<tool_call>" in listing:
            return TemplateAbilities(_TAGGED, True, False, results, system)
        if len(vocabulary.encode(_PYTHON.opening.removesuffix("["))) == 1:
            return TemplateAbilities(_PYTHON, True, False, results, system)
    return TemplateAbilities(has_system_role=system)


def written_calls(form: CallForm, calls: Sequence[Mapping[str, Any]]) -> str:
    """For the forms that no template has written: arguments in JSON, or as in Python."""
    arguments = _as_keywords if form.parameters else functools.partial(json.dumps, ensure_ascii=False)
    parts = [one["name"] + form.middle + arguments(one["arguments"]) for one in calls]
    return form.opening + (form.joint or "").join(parts) + form.closing


def _as_keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={_as_python(value)}" for key, value in arguments.items())


def _as_python(value: Any) -> str:
    """With double quotes, as LFM2 writes them."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_python, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_python(key)}: {_as_python(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _message(arguments: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    calls = [
        {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": own}}
        for name, own in zip(_NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _form(one: str, two: str, empty: str) -> CallForm | None:
    """From a call, two calls, and a call without arguments."""
    if one.count(_NAMES[0]) != 1:
        return None
    opening, _, rest = one.partition(_NAMES[0])
    first = two.partition(_NAMES[0])[2].partition(_NAMES[1])[0] if two.count(_NAMES[1]) == 1 else ""
    if not opening.strip():
        return None
    if found := _AS_JSON.search(rest):
        joint = first[found.end() :] if first.startswith(rest[: found.end()]) else None
        return CallForm(opening, rest[: found.start()], rest[found.end() :], joint)
    if not (found := _AS_PARAMETERS.fullmatch(rest)):
        return None
    middle, before_string, after_string, before_value, end = found.groups()
    quote = before_string.removeprefix(before_value)
    if before_string != before_value + quote or not after_string.startswith(quote):  # marks that name the type
        return None
    after = os.path.commonprefix([after_string.removeprefix(quote), end])  # noqa: RUF071
    after = after[: after.rfind(">") + 1]
    closing, bare = end.removeprefix(after), empty.partition(_NAMES[0])[2]
    if bool(after) == bool(quote) or not bare.endswith(closing):  # one of them must end a string
        return None
    joint = first[found.start(5) + len(after) :] if first.startswith(rest[: found.start(5)] + after) else None
    before_key = after_string.removeprefix(quote + after)
    parameters = ParameterForm(before_value, after, before_key, bare.removesuffix(closing), quote)
    return CallForm(opening, middle, closing, joint, parameters)
