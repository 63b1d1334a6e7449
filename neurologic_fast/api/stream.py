"""A request's text in pieces."""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from typing import Any

from ..engine.request import RequestHandle
from .result import Result


class Stream(Generator[str, None, Result | None]):
    """Each piece comes as soon as it can no longer change. Dropping the stream ends its search."""

    def __init__(self, pieces: Generator[str, None, Result | None], stop: Callable[[], None]) -> None:
        self._pieces, self._stop, self._reading = pieces, stop, threading.RLock()
        self._closed = False
        self.result: Result | None = None  # once the text has ended

    def send(self, value: None) -> str:
        with self._reading:
            if self._closed:
                raise StopIteration
            try:
                return next(self._pieces)
            except StopIteration as end:
                self.result = self.result or end.value
                raise

    def throw(self, *error: Any) -> str:  # type: ignore[override]
        with self._reading:
            return self._pieces.throw(*error)

    def close(self) -> None:
        """From any thread, without waiting. The search stops within a step, and its reader gets no more."""
        self._closed = True
        self._stop()


class AsyncStream(AsyncIterator[str]):
    """``Stream``, for ``async for``. Closing it, dropping it or cancelling its reader ends its search."""

    def __init__(self, progress: AsyncGenerator[RequestHandle, None]) -> None:
        self._progress, self._sent = progress, 0
        self.result: Result | None = None  # once the text has ended

    async def __anext__(self) -> str:
        async for handle in self._progress:
            if handle.outcome is not None:
                await self.aclose()
                self.result = handle.result()
            if piece := handle.text[self._sent :]:
                self._sent += len(piece)
                return piece
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._progress.aclose()
