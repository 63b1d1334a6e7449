"""The routes."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ... import __version__
from ...api.decoder import Decoder, session_of
from ...api.glossary import Glossary
from ...api.loop import Loop
from ...common.pacing import Pacer
from ...constraints.banlist import BanList
from ...errors import InputError
from .bodies import ChatBody, TextBody
from .errors import Refusal, invalid_body, json_response
from .gate import Gate
from .metrics import Metrics
from .reader import Reader
from .reply import EventStream, Reply
from .response import ModelResponse
from .response_body import ResponseBody, chat_of

_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "As in OpenAI's API", "content": {"text/event-stream": {}}},
    "4XX": {"description": "An error, as in OpenAI's API", "content": {"application/json": {}}},
}


@dataclass
class ServerSettings:
    """The flags of ``serve`` say what these are."""

    name: str
    max_body: int
    max_queue: int
    max_compile_seconds: float
    max_beams: int
    api_key: str | Sequence[str] | None = None
    bans: BanList = field(default_factory=lambda: BanList([]))
    glossary: Glossary | None = None


def create_app(decoder: Decoder, settings: ServerSettings) -> FastAPI:
    """It warms ``decoder`` up, and takes it over: nothing else may change its model or its tokenizer from then on."""
    session = session_of(decoder)
    if session.model.is_speech_model:
        raise InputError("the server takes text. For Whisper, pass the audio to Decoder.generate in Python")
    decoder.warm_up()
    # An encoder-decoder's tokenizer has a second language to switch to. A compile lets go of this lock while it rests.
    session.parsing, parsing = contextlib.nullcontext(), threading.Lock() if session.model.encoder_decoder else None
    loop, metrics = Loop.of(session), Metrics(session.engine)
    pacer = Pacer(settings.max_compile_seconds, lambda: session.engine.busy)
    reader = Reader(session, settings.bans, settings.glossary, settings.max_beams, pacer)
    keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key or []
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "neurologic-fast"}
    card["max_model_len"] = session.model.context_length

    app = FastAPI(title="neurologic-fast", version=__version__, redoc_url=None, redirect_slashes=False)
    app.add_middleware(
        Gate, metrics=metrics, keys=list(filter(None, keys)), max_bytes=settings.max_body, max_open=settings.max_queue
    )

    def check_name(name: str | None) -> None:
        if name not in (None, settings.name):
            message = f"the model {name!r:.80} is not served here, only {settings.name!r}"
            raise Refusal(message, "model", 404, "model_not_found")

    async def reply_to(body: ChatBody | TextBody, request: Request) -> Reply:
        began = time.monotonic()
        check_name(body.model)
        work = pacer.start(functools.partial(reader.read, body, request.state.key), holding=parsing)
        compiled = asyncio.wrap_future(work.future)
        compiled.add_done_callback(asyncio.Future.exception)  # or asyncio would log that of a client which has left
        try:
            asked = await asyncio.shield(compiled)
        finally:
            work.stop()
        return Reply(loop, metrics, settings.name, isinstance(body, ChatBody), asked, began)

    async def complete(body: ChatBody | TextBody, request: Request) -> Response:
        reply = await reply_to(body, request)
        if body.stream:
            return EventStream(reply.events(body.stream_options.include_usage))
        return json_response(await reply.whole())

    @app.post("/v1/chat/completions", responses=_RESPONSES)
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await complete(body, request)

    @app.post("/v1/completions", responses=_RESPONSES)
    async def completions(body: TextBody, request: Request) -> Response:
        return await complete(body, request)

    @app.post("/v1/responses", responses=_RESPONSES)
    async def responses(body: ResponseBody, request: Request) -> Response:
        chat = chat_of(body)
        response = ModelResponse(await reply_to(chat, request), body, settings.name)
        return EventStream(response.events()) if chat.stream else json_response(await response.whole())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", responses={"4XX": _RESPONSES["4XX"]})
    async def model(name: str) -> Response:
        check_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        if loop.failure:
            return Refusal("the engine's last step failed", status=503).response()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        body = ChatBody if "chat" in request.scope["path"] else TextBody
        return invalid_body(error.errors(), list(body.model_fields)).response()

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}"
        return Refusal(message, status=error.status_code).response(error.headers)

    return app
