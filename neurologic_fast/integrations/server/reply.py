"""One reply, whole or as server-sent events."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ...api.loop import Loop
from ...engine.request import RequestHandle
from ...search.parts import Parts
from ..jobs.worker import record
from . import logprobs
from .deltas import Deltas, Json, parts_of
from .errors import refusal_of
from .metrics import Metrics
from .reader import ParsedBody

REPORTED = ("finish_reason", "satisfied", "unmet", "matches", "forced", "strategy", "terms", "opener")


class Reply:
    def __init__(self, loop: Loop, metrics: Metrics, model: str, chat: bool, parsed: ParsedBody, began: float) -> None:
        self._loop, self._metrics, self._chat, self._parsed, self._began = loop, metrics, chat, parsed, began
        name = ("chatcmpl-" if chat else "cmpl-") + uuid.uuid4().hex
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._prompt_tokens = self._cached_tokens = self._written_tokens = 0
        self._details = dict.fromkeys(
            ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"), 0
        )

    async def whole(self) -> Json:
        async with contextlib.aclosing(self._loop.progress(self._parsed.requests, stream=False)) as progress:
            async for handles in progress:
                for handle in (handle for handle in handles if handle.outcome is not None):
                    handle.result()  # the first error ends them all
        choices = []
        for at, handle in enumerate(handles):
            for parts, choice in await self._choices(at, handle):
                own = {"message": _message(parts)} if self._chat else {"text": self._echo(at) + parts.text}
                choices.append(choice | own)
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self.usage()}

    async def events(self, with_usage: bool) -> AsyncGenerator[str, None]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        head |= {"usage": None} if with_usage else {}
        try:
            async with contextlib.aclosing(self.deltas(stream=True)) as steps:
                async for choices in steps:
                    yield "".join(_event(head | {"choices": [choice]}) for choice in choices)
            usage = self.usage()
            if with_usage:
                yield _event(head | {"choices": [], "usage": usage})
        except Exception as error:  # the status has been sent
            yield _event(refusal_of(error).body)
        yield "data: [DONE]\n\n"

    async def deltas(self, stream: bool) -> AsyncGenerator[list[Json], None]:
        """Those of one step together, so that they take one write. Without ``stream`` they all come at the end."""
        requests, best, timed = self._parsed.requests, self._parsed.best, not stream
        indexes = range(len(requests) * best)
        if self._chat:
            yield [self._chunk(index, {"role": "assistant", "content": ""}) for index in indexes]
        elif self._parsed.echoes:
            yield [self._chunk(index, {"content": self._echo(index // best)}) for index in indexes]
        sent, running = [Deltas() for _ in indexes], list(range(len(requests)))

        def news(index: int, parts: Parts) -> list[Json]:
            return [self._chunk(index, delta) for delta in sent[index].since_last(parts)]

        async with contextlib.aclosing(self._loop.progress(requests, stream=stream)) as progress:
            async for handles in progress:
                deltas = []
                for at in list(running):
                    if handles[at].outcome is not None:
                        running.remove(at)
                        for parts, choice in await self._choices(at, handles[at]):
                            deltas += [*news(choice["index"], parts), self._chunk(choice["index"], {}) | choice]
                    elif so_far := handles[at].stream:
                        deltas += news(at * best, so_far.parts)
                if deltas and not timed:
                    self._metrics.first_text.observe(time.monotonic() - self._began)
                    timed = True
                if deltas:
                    yield deltas

    def _chunk(self, index: int, delta: Json) -> Json:
        own: Json = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        return {"index": index, **own, "logprobs": None, "finish_reason": None}

    def _echo(self, at: int) -> str:
        return self._parsed.echoes[at // self._parsed.samples] if self._parsed.echoes else ""

    async def _choices(self, at: int, handle: RequestHandle) -> list[tuple[Parts, Json]]:
        """The parts and the other fields of each choice of a request that has ended."""
        parsed, found, choices = self._parsed, handle.result().nbest, []
        if not at % parsed.samples:  # a prompt counts once
            task = handle.request.tasks[0]
            self._prompt_tokens += len(task.source or task.prompt)
            self._cached_tokens += handle.cached_tokens or 0
        self._details["accepted_prediction_tokens"] += handle.accepted
        self._details["rejected_prediction_tokens"] += handle.predicted - handle.accepted
        for place in range(parsed.best):
            result = found[min(place, len(found) - 1)]  # the constraints may allow fewer texts
            choice = {name: value for name, value in record(result).items() if name in REPORTED}
            choice |= {"index": at * parsed.best + place, "logprobs": None}
            if parsed.likeliest is not None:
                tokens = await logprobs.scored_tokens(self._loop, handle.request, result, parsed.likeliest)
                if parsed.echoes:
                    tokens = await logprobs.prompt_tokens(self._loop, handle.request, parsed.likeliest) + tokens
                choice["logprobs"] = logprobs.for_chat(tokens) if self._chat else logprobs.for_text(tokens)
            self._written_tokens += len(result.token_ids)
            self._details["reasoning_tokens"] += result.reasoning_tokens
            self._metrics.choices.labels(str(result.satisfied).lower()).inc()
            if not self._chat and result.reasoning is not None:
                choice["reasoning_content"] = result.reasoning
            choices.append((parts_of(result), choice))
        return choices

    def usage(self) -> Json:
        prompt, cached, written = self._prompt_tokens, self._cached_tokens, self._written_tokens
        for kind, tokens in (("prompt", prompt), ("cached", cached), ("completion", written)):
            self._metrics.tokens.labels(kind).inc(tokens)
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        details = {"completion_tokens_details": self._details}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}} | details


def _message(parts: Parts) -> Json:
    message: Json = {"role": "assistant", "content": parts.text, "refusal": None}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if parts.calls:
        message |= {"content": parts.text or None, "tool_calls": [call.as_json() for call in parts.calls]}
    return message


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    """Its events are closed wherever it is cancelled, and not only when they are collected."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is nginx's
        super().__init__(events, headers=unbuffered, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await self.stream_response(send)
