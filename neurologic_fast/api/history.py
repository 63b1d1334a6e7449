"""Messages with calls and results, in the form that a model's chat template takes."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..search.parts import CALL_ID, CallForm
from .call_forms import THOUGHT_KEYS, Messages, TemplateAbilities, written_calls

_TOOL_LIST = """You can call these functions:
{}
To call one, answer with nothing but a JSON object of this form:
{{"name": <the function's name>, "arguments": <an object of its arguments>}}
For several calls, write one such object on each line. If no function is needed, or once you have the results that you \
need, answer in words."""
# Without it, a model that was not trained on tools makes the same call again and again.
_AFTER_RESULTS = "\n\nUse this to answer my request in plain words. Do not repeat the call."


def has_calls(messages: Messages) -> bool:
    return any(message.get("tool_calls") or message["role"] == "tool" for message in messages)


def for_template(messages: Messages, tools: Sequence[Any], abilities: TemplateAbilities) -> list[dict[str, Any]]:
    names: dict[Any, str] = {}  # of the calls, by their ids
    shown: list[dict[str, Any]] = []
    messages = _one_call_each(messages) if abilities.writes_calls and not abilities.form.joint else messages
    for at, message in enumerate(map(dict, messages)):
        if message.get("tool_calls"):
            calls = list(map(_checked_call, _listed(message["tool_calls"])))
            names |= {call["id"]: call["function"]["name"] for call in calls}
            message = _with_calls(message, calls, abilities)
        elif message["role"] == "tool":
            name = message.get("name") or names.get(str(message.get("tool_call_id")), "the function")
            if abilities.writes_results:
                message |= {"name": name, "tool_call_id": _shown_id(message.get("tool_call_id"), abilities.form)}
            else:
                last = at + 1 == len(messages) or messages[at + 1]["role"] != "tool"
                message = {
                    "role": "user",
                    "content": f"The result of {name}: {message['content']}{_AFTER_RESULTS * last}",
                }
        # Templates that know nothing of tools often insist that the roles take turns.
        if not abilities.writes_results and shown and message["role"] == shown[-1]["role"] == "user":
            message["content"] = f"{shown.pop()['content']}\n{message['content']}"
        shown.append(message)
    return _with_tool_list(shown, tools, abilities) if tools and not abilities.lists_tools else shown


def _one_call_each(messages: Messages) -> Messages:
    """Each followed by its result. A template for a model that makes one call at a time would drop the others."""
    split: list[Mapping[str, Any]] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        following = list(run)
        calls = _listed(split[-1].get("tool_calls") or ()) if is_result and split else ()
        if len(calls) > 1:
            message = split.pop()
            for call in calls:
                ids = [str(result.get("tool_call_id")) for result in following]
                own = ids.index(wanted) if (wanted := _checked_call(call)["id"]) in ids else 0
                split += [{**message, "tool_calls": [call]}, *following[own : own + 1]]
                message, following = {"role": message["role"], "content": ""}, following[:own] + following[own + 1 :]
        split += following
    return split


def _with_calls(message: dict[str, Any], calls: list[dict[str, Any]], abilities: TemplateAbilities) -> dict[str, Any]:
    thought = next(filter(None, map(message.get, THOUGHT_KEYS)), None)
    if thought and (key := abilities.thought_key):
        message[key] = thought
        if message["content"] and not abilities.words_beside_thought:
            message |= {key: f"{thought}\n\n{message['content']}", "content": ""}
    if abilities.writes_calls:
        return message | {"tool_calls": [call | {"id": _shown_id(call["id"], abilities.form)} for call in calls]}
    text = written_calls(abilities.form, [call["function"] for call in calls])
    del message["tool_calls"]
    return message | {"content": "\n".join(filter(None, (message["content"].rstrip(), text)))}


def _with_tool_list(
    messages: list[dict[str, Any]], tools: Sequence[Any], abilities: TemplateAbilities
) -> list[dict[str, Any]]:
    text = _TOOL_LIST.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if abilities.has_system_role:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def _listed(calls: Any) -> Sequence[Any]:
    if not isinstance(calls, list | tuple):
        raise InputError(f"a message's tool_calls must be a list, not {calls!r:.60}")
    return calls


def _checked_call(call: Any) -> dict[str, Any]:
    """Templates take arguments as an object, and OpenAI's API has them as its text."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"each of a message's tool_calls needs a function with a name, not {call!r:.80}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise InputError(f"the arguments of an earlier call of {function['name']!r:.60} are not JSON") from None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of an earlier call of {function['name']!r:.60} are not an object")
    own = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id")), "type": "function", "function": own}


def _shown_id(given: Any, form: CallForm) -> str:
    """Mistral's templates write ids, and refuse any but nine letters and digits."""
    text, size = str(given), len(CALL_ID)
    if CALL_ID not in form.opening + form.middle + form.closing:
        return text
    own = text[-size:]
    return own if len(own) == size and own.isalnum() else hashlib.blake2b(text.encode()).hexdigest()[:size]
