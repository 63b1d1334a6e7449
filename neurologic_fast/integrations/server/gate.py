"""What stands before every route: the key, the limits on bodies and open requests, and the watch for a disconnect."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Iterator, Sequence

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal, refusal_of
from .metrics import Metrics

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models")  # with a label of their own
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_SILENCE, _BODY_SECONDS = 5.0, 30.0  # that a body may pause for, and take in all
_LEFT = 499  # nginx's status for a client that has gone


class Gate:
    def __init__(self, app: ASGIApp, metrics: Metrics, keys: Sequence[str], max_bytes: int, max_open: int) -> None:
        self._app, self._metrics, self._keys = app, metrics, [key.encode() for key in keys]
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
            request.state.key = self._key_number(request)
            if request.method != "POST":
                await self._app(scope, receive, watched)
                return
            if self._open >= self._max_open:
                raise Refusal(f"{self._open:,} requests are open. Try again soon", status=429, code="queue_full")
            with self._counted():  # from before its body, which takes memory too
                work = asyncio.ensure_future(self._app(scope, _replay(await self._body(request)), watched))
                # After the body, all that can come is the end of the connection, or of the reply.
                gone = asyncio.ensure_future(receive())
                try:
                    await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                    if work.done() or status != _LEFT:
                        await work
                finally:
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

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _key_number(self, request: Request) -> int:
        """0 on a server without keys."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key) for key in self._keys]
        if self._keys and not (scheme.lower() == "bearer" and any(matches)):
            message = "the API key is missing or wrong. Send it as Authorization: Bearer KEY"
            raise Refusal(message, status=401, code="invalid_api_key")
        return matches.index(True) if self._keys else 0

    async def _body(self, request: Request) -> bytes:
        """A body in chunks does not say its length."""
        body, size = bytearray(), int(request.headers.get("content-length", 0))
        chunks, deadline = request.stream(), time.monotonic() + _BODY_SECONDS
        try:
            while size <= self._max_bytes and (
                chunk := await asyncio.wait_for(anext(chunks, b""), min(_SILENCE, deadline - time.monotonic()))
            ):
                body += chunk
                size = len(body)
        except TimeoutError:
            message = f"the body paused for {_SILENCE:g} seconds, or took over {_BODY_SECONDS:g} in all"
            raise Refusal(message, status=408, code="body_timeout") from None
        if size > self._max_bytes:
            raise Refusal(f"the body is above the limit of {self._max_bytes:,} bytes", status=413, code="too_large")
        return bytes(body)


def _replay(body: bytes) -> Receive:
    waiting: asyncio.Queue[Message] = asyncio.Queue()
    waiting.put_nowait({"type": "http.request", "body": body, "more_body": False})
    return waiting.get
