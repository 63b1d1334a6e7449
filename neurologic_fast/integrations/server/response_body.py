"""A request to /v1/responses, read as the chat that it stands for."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from .bodies import ChatBody, Strict
from .deltas import Json
from .errors import Refusal, invalid_body

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_WITHOUT_EFFECT = ("stream_options", "truncation", "max_tool_calls")  # the last is for OpenAI's own tools
# OpenAI's "include" names more output. Ours has phrases.
_OUTPUTS = (
    "reasoning.encrypted_content", "message.input_image.image_url", "file_search_call.results",
    "web_search_call.results", "web_search_call.action.sources", "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
)  # fmt: skip
_LOGPROBS = "message.output_text.logprobs"


class TextSettings(Strict):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ReasoningSettings(Strict):
    model_config = ConfigDict(extra="ignore")  # the others are about summaries, and the whole thought is given

    effort: str | None = None


class ResponseBody(Strict):
    """It takes the fields of a chat too."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"input": "Hello", "include": ["kite"]}]})

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()


def chat_of(body: ResponseBody) -> ChatBody:
    fields = {name: value for name, value in (body.model_extra or {}).items() if name not in _WITHOUT_EFFECT}
    for name in _STATEFUL:
        if fields.pop(name, None):
            message = f"{name} is not supported, since nothing is stored. Send the whole conversation as input"
            raise Refusal(message, name, code="unsupported_parameter")
    include = fields.get("include")
    for name in ("messages", "n", "num_return_sequences", "logprobs", "top_logprobs"):
        if fields.get(name) or (name == "logprobs" and isinstance(include, list) and _LOGPROBS in include):
            raise Refusal(f"{name} goes with /v1/chat/completions", name, code="unsupported_parameter")
    if isinstance(include, list):
        fields["include"] = [one for one in include if one not in _OUTPUTS]
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    form = dict(body.text.format)
    kind = form.pop("type", None)
    own = {
        "messages": system + _messages(items),
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": None if kind == "text" else {"type": kind, "json_schema": form or None},
    }
    try:
        return ChatBody.model_validate(fields | {name: value for name, value in own.items() if value is not None})
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise invalid_body(faults, [*ChatBody.model_fields, *ResponseBody.model_fields]) from None


def _messages(items: list[Json]) -> list[Json]:
    """A thought, words and calls that follow each other are one message of the assistant's."""
    messages: list[Json] = []

    def reply(unless_it_has: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            reply(unless_it_has="content")["content"] = _content(item.get("content"))
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
                raise Refusal("the content of a reasoning item must be a list of parts", "input")
            reply(unless_it_has="content")["reasoning_content"] = "\n".join(str(part.get("text")) for part in parts)
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "function_call_output":
            result = _content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        else:
            raise Refusal(f"input cannot have an item of the type {kind!r:.40}", "input")
    return messages


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text")
    return [one | {"type": "text"} if isinstance(one, dict) and one.get("type") in texts else one for one in content]
