"""How a model writes a call, found by having its chat template write some."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..search.parts import CALL_ID, CallForm, ParameterForm

Messages = Sequence[Mapping[str, Any]]
PLAIN = CallForm('{"name": "', '", "arguments": ', "}", '}\n{"name": "')
# SmolLM3's template asks for these, but writes none itself.
_TAGGED = CallForm(
    '<tool_call>\n{"name": "', PLAIN.middle, "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
)
_NAMES, _WORDS, _RESULT = ("probe_one", "probe_two"), "Probe words", "Probe result"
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


def abilities_of(render: Callable[..., str], ends: Sequence[str]) -> TemplateAbilities:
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
    if form := _form(written(_ARGUMENTS), written(_ARGUMENTS, _ARGUMENTS), written({})):
        return TemplateAbilities(form, True, True, results, system)
    if "<tool_call>" in listing and _NAMES[0] not in written(_ARGUMENTS):
        return TemplateAbilities(_TAGGED, True, False, results, system)
    return TemplateAbilities(has_system_role=system)


def written_calls(form: CallForm, calls: Sequence[Mapping[str, Any]]) -> str:
    """For a form whose arguments are JSON."""
    parts = [one["name"] + form.middle + json.dumps(one["arguments"], ensure_ascii=False) for one in calls]
    return form.opening + (form.joint or "").join(parts) + form.closing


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
    if not (found := _AS_PARAMETERS.fullmatch(rest)) or found[2] != found[4]:  # or strings have marks of their own
        return None
    after = os.path.commonprefix([found[3], found[5]])  # noqa: RUF071
    after = after[: after.rfind(">") + 1]
    closing, bare = found[5].removeprefix(after), empty.partition(_NAMES[0])[2]
    if not after or not bare.endswith(closing):
        return None
    joint = first[found.start(5) + len(after) :] if first.startswith(rest[: found.start(5)] + after) else None
    parameters = ParameterForm(found[2], after, found[3].removeprefix(after), bare.removesuffix(closing))
    return CallForm(opening, found[1], closing, joint, parameters)
