"""What stands before every route: the key, the limits on bodies and open requests, and the watch for a disconnect."""

import asyncio
import hmac
import time

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal, refusal_of
from .metrics import Metrics

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")  # those that have a label of their own
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LEFT = 499  # nginx's status for a client that has gone


class Gate:
    def __init__(self, app: ASGIApp, metrics: Metrics, key: str | None, max_bytes: int, max_open: int) -> None:
        self._app, self._metrics, self._key = app, metrics, key
        self._max_bytes, self._max_open, self._open = max_bytes, max_open, 0
        metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["path"], scope["method"]) == ("/health", "GET"):
            return await self._app(scope, receive, send)
        request, began, status, started = Request(scope, receive), time.monotonic(), _LEFT, 0

        async def watched(message: Message) -> None:
            nonlocal status, started
            started = started or message["status"]
            if message["type"] == "http.response.body" and not message.get("more_body"):
                status = started
            await send(message)

        try:
            self._check_key(request)
            if request.method != "POST":
                await self._app(scope, receive, watched)
                return
            body = await self._body(request)
            if self._open >= self._max_open:
                raise Refusal(f"{self._open:,} requests are open. Try again soon", status=429, code="queue_full")
            self._open += 1
            work = asyncio.ensure_future(self._app(scope, _replay(body), watched))
            # After the body, all that can come is the end of the connection, or of the reply.
            gone = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                if work.done() or status != _LEFT:
                    await work
            finally:
                self._open -= 1
                work.cancel()
                gone.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_of(error)
            if not started:
                await refusal.response(_HEADERS.get(refusal.status))(scope, receive, watched)
        finally:
            if scope["path"] != "/metrics" or status != 200:
                self._metrics.requests.labels(scope["path"] if scope["path"] in _ROUTES else "other", status).inc()
            if status == 200 and request.method == "POST":
                self._metrics.duration.observe(time.monotonic() - began)

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            message = "the API key is missing or wrong. Send it as Authorization: Bearer KEY"
            raise Refusal(message, status=401, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        """A body in chunks does not say its length."""
        body, size = bytearray(), int(request.headers.get("content-length", 0))
        if size <= self._max_bytes:
            async for chunk in request.stream():
                body += chunk
                if (size := len(body)) > self._max_bytes:
                    break
        if size > self._max_bytes:
            raise Refusal(f"the body is above the limit of {self._max_bytes:,} bytes", status=413, code="too_large")
        return bytes(body)


def _replay(body: bytes) -> Receive:
    waiting: asyncio.Queue[Message] = asyncio.Queue()
    waiting.put_nowait({"type": "http.request", "body": body, "more_body": False})
    return waiting.get
