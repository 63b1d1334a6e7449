"""The engine's own thread, which runs the steps that asyncio callers wait for."""

import asyncio
import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common.threads import restarted_after_fork
from ..engine.request import Request, RequestHandle
from .session import Session

_loops: "weakref.WeakValueDictionary[int, Loop]" = weakref.WeakValueDictionary()  # by the id of their session
_finding = threading.Lock()


@dataclass(eq=False)
class _Caller:
    handles: list[RequestHandle]
    event_loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    told: tuple[int, int] = (0, 0)
    left: bool = False

    def progress(self) -> tuple[int, int]:
        """The outcomes and the characters so far."""
        ended = [handle.outcome is not None for handle in self.handles]
        return sum(ended), sum(handle.stream.parts.size for handle in self.handles if handle.stream)

    @property
    def served(self) -> bool:
        return self.left or self.told[0] == len(self.handles)


class Loop:
    """It runs while there are callers, and takes turns at the steps with the threads that call the decoder."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.after_fork()
        restarted_after_fork.add(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._callers: list[_Caller] = []
        self._running = False
        self.failure: Exception | None = None  # of the last step, if no request was at fault

    @staticmethod
    def of(session: Session) -> "Loop":
        with _finding:
            return _loops.setdefault(id(session), Loop(session))

    async def progress(self, requests: Sequence[Request], stream: bool) -> AsyncGenerator[list[RequestHandle], None]:
        """The handles, whenever one has more text or its outcome, and last when all have one.

        Closing or cancelling it aborts them, and the next step frees their rows.
        """
        engine = self._session.engine
        caller = _Caller(engine.add_all(requests, stream=stream, interactive=True))
        try:
            with self._lock:
                self._callers.append(caller)
                if not self._running:
                    self._session.thread.submit(self._run)
                    self._running = True
            ended = False
            while not ended:
                await caller.woken.wait()
                caller.woken.clear()
                ended = all(handle.outcome is not None for handle in caller.handles)
                yield caller.handles
        finally:
            self._drop(caller)

    async def run(self, requests: Sequence[Request]) -> list[Any]:
        """Their results. The first error is raised, and the other requests are aborted."""
        async with contextlib.aclosing(self.progress(requests, stream=False)) as progress:
            async for handles in progress:
                results = [handle.result() for handle in handles if handle.outcome is not None]
        return results

    def _drop(self, caller: _Caller) -> None:
        for handle in caller.handles:
            self._session.engine.abort(handle.id)
        caller.left = True

    def _run(self) -> None:
        while True:
            with self._lock:
                self._running = bool(self._callers)
                if not self._running:
                    return
            try:
                self._session.step_until(lambda: any(one.left or one.progress() != one.told for one in self._callers))
                self.failure = None
            except Exception as error:  # such as a lost device
                self._fail(error)
            self._wake()
            if served := {caller for caller in self._callers if caller.served}:
                with self._lock:
                    self._callers = [caller for caller in self._callers if caller not in served]
                try:
                    self._session.release()
                except Exception as error:
                    self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        for handle in [handle for caller in self._callers for handle in caller.handles if handle.outcome is None]:
            self._session.engine.abort(handle.id)
            handle.outcome = error

    def _wake(self) -> None:
        """One call for each event loop, since every call hands over the GIL."""
        woken = defaultdict[asyncio.AbstractEventLoop, list[_Caller]](list)
        for caller in list(self._callers):
            if (progress := caller.progress()) != caller.told:
                caller.told = progress
                woken[caller.event_loop].append(caller)
        for event_loop, callers in woken.items():
            try:
                event_loop.call_soon_threadsafe(_set_all, callers)
            except RuntimeError:  # it has been closed
                for caller in callers:
                    self._drop(caller)


def _set_all(callers: list[_Caller]) -> None:
    for caller in callers:
        caller.woken.set()
