"""A chat's reply in the form of /v1/responses: a list of items, whole or as the events that build it."""

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from .deltas import Json
from .errors import refusal_of
from .reply import REPORTED, Reply
from .response_body import ResponseBody

_ECHOED = ("metadata", "temperature", "top_p")
_TEXTS = {"reasoning": "reasoning_text", "message": "output_text"}  # the type of each item's one part


class ModelResponse:
    def __init__(self, reply: Reply, body: ResponseBody, model: str) -> None:
        given = body.model_extra or {}
        self._reply, self._numbers = reply, itertools.count()
        self._items: list[Json] = []
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "text": body.text.model_dump(),
            "tools": given.get("tools", []),
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": given.get("parallel_tool_calls", True),
            "store": False,
            **{name: given.get(name) for name in _ECHOED},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def whole(self) -> Json:
        async for _ in self._steps(stream=False):
            pass
        return self._response

    async def events(self) -> AsyncGenerator[str, None]:
        yield self._event("created", response=self._response) + self._event("in_progress", response=self._response)
        try:
            async with contextlib.aclosing(self._steps(stream=True)) as steps:
                async for events in steps:
                    yield events
        except Exception as error:  # the status has been sent
            refusal = refusal_of(error)
            code = "server_error" if refusal.status >= 500 else "invalid_prompt"
            self._response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        yield self._event(self._response["status"], response=self._response)

    async def _steps(self, stream: bool) -> AsyncGenerator[str, None]:
        async with contextlib.aclosing(self._reply.deltas(stream)) as steps:
            async for choices in steps:
                yield "".join(event for choice in choices for event in self._follow(choice))
        usage = self._reply.usage()
        self._response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }

    def _follow(self, choice: Json) -> Iterator[str]:
        delta = choice["delta"]
        for kind, name in (("reasoning", "reasoning_content"), ("message", "content")):
            if delta.get(name):
                yield from self._text(kind, delta[name])
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                yield from self._begin("function_call", call_id=call["id"], **call["function"])
            else:
                self._items[-1]["arguments"] += call["function"]["arguments"]
                yield self._of_item("function_call_arguments.delta", delta=call["function"]["arguments"])
        if reason := choice["finish_reason"]:
            if not self._items or self._items[-1]["type"] == "reasoning":
                yield from self._text("message", "")
            status = "incomplete" if reason == "length" else "completed"
            yield from self._end(status)
            self._response |= {name: choice[name] for name in REPORTED if name in choice} | {"status": status}
            self._response["incomplete_details"] = {"reason": "max_output_tokens"} if reason == "length" else None

    def _text(self, kind: str, piece: str) -> Iterator[str]:
        said = kind == "message"
        if not self._items or self._items[-1]["type"] != kind:
            own: Json = {"role": "assistant"} if said else {"summary": []}
            yield from self._begin(kind, content=[], **own)
            part: Json = {"type": _TEXTS[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if said else {}
            self._items[-1]["content"].append(part)
            yield self._of_item("content_part.added", content_index=0, part=part)
        self._items[-1]["content"][0]["text"] += piece
        yield self._of_item(f"{_TEXTS[kind]}.delta", content_index=0, delta=piece, logprobs=[])

    def _begin(self, kind: str, **fields: Any) -> Iterator[str]:
        if self._items:
            yield from self._end("completed")
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc"}[kind]
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end(self, status: str) -> Iterator[str]:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._of_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            yield self._of_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._of_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _of_item(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: {json.dumps(data, separators=(',', ':'))}\n\n"
