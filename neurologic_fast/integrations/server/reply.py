"""One reply, whole or as server-sent events."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ...api.loop import Loop
from ...engine.request import RequestHandle
from ..jobs.worker import record
from . import logprobs
from .errors import refusal_of
from .metrics import Metrics
from .reader import ParsedBody

_REPORTED = ("finish_reason", "satisfied", "unmet", "matches", "forced", "strategy", "terms", "opener")
Json = dict[str, Any]


class Reply:
    def __init__(self, loop: Loop, metrics: Metrics, model: str, chat: bool, parsed: ParsedBody, began: float) -> None:
        self._loop, self._metrics, self._chat, self._parsed, self._began = loop, metrics, chat, parsed, began
        name = ("chatcmpl-" if chat else "cmpl-") + uuid.uuid4().hex
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._prompt_tokens = self._cached_tokens = self._written_tokens = 0

    async def whole(self) -> Json:
        async with contextlib.aclosing(self._loop.progress(self._parsed.requests, stream=False)) as progress:
            async for handles in progress:
                for handle in (handle for handle in handles if handle.outcome is not None):
                    handle.result()  # the first error ends them all
        choices = []
        for at, handle in enumerate(handles):
            for text, choice in await self._choices(at, handle):
                message = {"role": "assistant", "content": text, "refusal": None}
                choices.append(choice | ({"message": message} if self._chat else {"text": text}))
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def events(self, with_usage: bool) -> AsyncGenerator[str, None]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        head |= {"usage": None} if with_usage else {}
        try:
            async with contextlib.aclosing(self._deltas()) as steps:
                async for choices in steps:
                    yield "".join(_event(head | {"choices": [choice]}) for choice in choices)
            usage = self._usage()
            if with_usage:
                yield _event(head | {"choices": [], "usage": usage})
        except Exception as error:  # the status has been sent
            yield _event(refusal_of(error).body)
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncGenerator[list[Json], None]:
        """Those of one step together, so that they take one write."""
        requests, best, timed = self._parsed.requests, self._parsed.best, False
        if self._chat:
            opening = {"delta": {"role": "assistant", "content": ""}}
            yield [self._delta(index, "") | opening for index in range(len(requests) * best)]
        sent = dict.fromkeys(range(len(requests)), 0)  # characters, of the requests that have not ended
        async with contextlib.aclosing(self._loop.progress(requests, stream=True)) as progress:
            async for handles in progress:
                deltas = []
                for at, known in list(sent.items()):
                    if handles[at].outcome is not None:
                        del sent[at]
                        for place, (text, choice) in enumerate(await self._choices(at, handles[at])):
                            rest = text if place else text[known:]
                            deltas += [self._delta(choice["index"], rest)] * bool(rest)
                            deltas.append(self._delta(choice["index"], "") | choice)
                    elif piece := handles[at].text[known:]:
                        sent[at] += len(piece)
                        deltas.append(self._delta(at * best, piece))
                if deltas and not timed:
                    self._metrics.first_text.observe(time.monotonic() - self._began)
                    timed = True
                if deltas:
                    yield deltas

    def _delta(self, index: int, text: str) -> Json:
        own: Json = {"delta": {"content": text} if text else {}} if self._chat else {"text": text}
        return {"index": index, **own, "logprobs": None, "finish_reason": None}

    async def _choices(self, at: int, handle: RequestHandle) -> list[tuple[str, Json]]:
        """The text and the other fields of each choice of a request that has ended."""
        parsed, found, choices = self._parsed, handle.result().nbest, []
        if not at % parsed.samples:  # a prompt counts once
            task = handle.request.tasks[0]
            self._prompt_tokens += len(task.source or task.prompt)
            self._cached_tokens += handle.cached_tokens or 0
        for place in range(parsed.best):
            result = found[min(place, len(found) - 1)]  # the constraints may allow fewer texts
            choice = {name: value for name, value in record(result).items() if name in _REPORTED}
            choice |= {"index": at * parsed.best + place, "logprobs": None}
            if parsed.likeliest is not None:
                tokens = await logprobs.scored_tokens(self._loop, handle.request, result, parsed.likeliest)
                choice["logprobs"] = logprobs.for_chat(tokens) if self._chat else logprobs.for_text(tokens)
            self._written_tokens += len(result.token_ids)
            self._metrics.choices.labels(str(result.satisfied).lower()).inc()
            choices.append((result.text, choice))
        return choices

    def _usage(self) -> Json:
        prompt, cached, written = self._prompt_tokens, self._cached_tokens, self._written_tokens
        for kind, tokens in (("prompt", prompt), ("cached", cached), ("completion", written)):
            self._metrics.tokens.labels(kind).inc(tokens)
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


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
