"""Requests are compiled beside the engine's steps, each within a time limit."""

import asyncio
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ...common.threads import in_thread
from .errors import Refusal

Value = TypeVar("Value")
_AT_ONCE = 4  # so that a slow one holds up no other. With more, the engine would wait for the GIL behind all of them.


class _Overdue(BaseException):
    """Like KeyboardInterrupt, it passes the handlers of errors on its way out."""


class Compiler:
    """``lock`` is held for each, and the wait for it does not count."""

    def __init__(self, seconds: float, lock: contextlib.AbstractContextManager[Any]) -> None:
        self._seconds, self._lock, self._threads = seconds, lock, asyncio.Semaphore(_AT_ONCE)

    async def run(self, work: Callable[[], Value]) -> Value:
        await self._threads.acquire()
        future = asyncio.wrap_future(in_thread(functools.partial(self._limited, work)))
        future.add_done_callback(self._ended)
        return await asyncio.shield(future)  # the thread counts until it ends, even if its client has left

    def _ended(self, future: asyncio.Future[Any]) -> None:
        self._threads.release()
        future.exception()  # or asyncio would log the error of a client that has left

    def _limited(self, work: Callable[[], Value]) -> Value:
        """The thread is interrupted, since one that went on would slow every step for as long as it ran."""
        thread, running, switch = ctypes.c_ulong(threading.get_ident()), [True], threading.Lock()

        def interrupt() -> None:
            with switch:
                if running:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Overdue))

        timer = threading.Timer(self._seconds, interrupt)
        with self._lock, contextlib.suppress(_Overdue):
            try:
                timer.start()
                return work()
            finally:
                with switch:
                    running.clear()
                timer.cancel()
        message = f"the request took over {self._seconds:g} seconds to compile. Give fewer phrases or simpler patterns"
        raise Refusal(message, code="compile_timeout")
