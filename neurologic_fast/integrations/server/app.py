"""The routes."""

import contextlib
import functools
import time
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
from ...constraints.banlist import BanList
from ...errors import InputError
from .bodies import ChatBody, TextBody
from .compiler import Compiler
from .errors import Refusal, invalid_body, json_response
from .gate import Gate
from .metrics import Metrics
from .reader import Reader
from .reply import EventStream, Reply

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
    api_key: str | None = None
    bans: BanList = field(default_factory=lambda: BanList([]))
    glossary: Glossary | None = None


def create_app(decoder: Decoder, settings: ServerSettings) -> FastAPI:
    """It warms ``decoder`` up, and takes it over: nothing else may change its model or its tokenizer from then on."""
    session = session_of(decoder)
    if session.model.is_speech_model:
        raise InputError("the server takes text. For Whisper, pass the audio to Decoder.generate in Python")
    decoder.warm_up()
    if not session.model.encoder_decoder:  # its tokenizer has no second language to switch to
        session.parsing = contextlib.nullcontext()
    loop, metrics = Loop.of(session), Metrics(session.engine)
    reader = Reader(session, settings.bans, settings.glossary, settings.max_beams)
    compiler = Compiler(settings.max_compile_seconds, session.parsing)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "neurologic-fast"}
    card["max_model_len"] = session.model.context_length

    app = FastAPI(title="neurologic-fast", version=__version__, redoc_url=None, redirect_slashes=False)
    app.add_middleware(
        Gate, metrics=metrics, key=settings.api_key, max_bytes=settings.max_body, max_open=settings.max_queue
    )

    def check_name(name: str | None) -> None:
        if name not in (None, settings.name):
            message = f"the model {name!r:.80} is not served here, only {settings.name!r}"
            raise Refusal(message, "model", 404, "model_not_found")

    async def complete(body: ChatBody | TextBody) -> Response:
        began = time.monotonic()
        check_name(body.model)
        asked = await compiler.run(functools.partial(reader.read, body))
        reply = Reply(loop, metrics, settings.name, isinstance(body, ChatBody), asked, began)
        if body.stream:
            return EventStream(reply.events(body.stream_options.include_usage))
        return json_response(await reply.whole())

    @app.post("/v1/chat/completions", responses=_RESPONSES)
    async def chat_completions(body: ChatBody) -> Response:
        return await complete(body)

    @app.post("/v1/completions", responses=_RESPONSES)
    async def completions(body: TextBody) -> Response:
        return await complete(body)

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
