"""Host work for one of many clients. It runs beside the engine's steps, gives way to them, and has a deadline.

A loop that may run for long calls ``checkpoint``. Outside such work that does nothing.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..errors import DeadlineError
from .threads import in_thread

_FREE = 0.02  # seconds before a piece of work counts as long
_SLICE, _REST = 0.005, 0.02  # that long work then runs at a time, and rests for if the model has others to serve
_LONGEST_REST = 0.2
_FIRST_PIECE = 8  # items, which most tokens' bytes fit in


class _Stopped(BaseException):
    """Like KeyboardInterrupt, it passes the handlers of errors on its way out."""


class Pacer:
    """Each piece of work may take ``seconds`` of its thread's processor time. ``busy`` says whether the model runs."""

    def __init__(self, seconds: float, busy: Callable[[], bool]) -> None:
        self.seconds, self.busy = seconds, busy
        self.turn = threading.Lock()  # so that all long work together takes one core at most

    def start(self, work: Callable[[], Any], holding: "threading.Lock | None" = None) -> "PacedWork":
        """The lock that it is ``holding`` is free while it rests."""
        return PacedWork(self, work, holding)


class PacedWork:
    def __init__(self, pacer: Pacer, work: Callable[[], Any], holding: "threading.Lock | None") -> None:
        self._pacer, self._holding, self._stopped, self._has_turn = pacer, holding, False, False
        self.next_rest = 0.0
        self.future: Future[Any] = in_thread(functools.partial(self._run, work))

    def stop(self) -> None:
        """At its next checkpoint, since no one waits for it any more."""
        self._stopped, self.next_rest = True, 0.0

    def rest(self) -> None:
        pacer, overrun = self._pacer, time.perf_counter() - self.next_rest
        self._end_turn()
        if self._stopped or time.thread_time() > pacer.seconds:
            raise _Stopped
        if self._holding:
            self._holding.release()
        time.sleep(0)  # a lock goes to whoever asks first, and that would be this thread again
        self._has_turn = pacer.turn.acquire()
        if overrun > _REST:  # a native call may have held the GIL for so long, and kept a request from the model
            time.sleep(min(overrun, _LONGEST_REST))
        elif pacer.busy():
            time.sleep(_REST)
        if self._holding:
            self._holding.acquire()
        self.next_rest = time.perf_counter() + _SLICE

    def _run(self, work: Callable[[], Any]) -> Any:
        with self._holding or contextlib.nullcontext():
            _current.work, self.next_rest = self, time.perf_counter() + _FREE
            try:
                return work()
            except _Stopped:
                raise DeadlineError(
                    f"the constraints took over {self._pacer.seconds:g} seconds to compile, or to follow for one "
                    "token. Give fewer phrases, or simpler patterns or a simpler grammar"
                ) from None
            finally:
                self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._pacer.turn.release()


class _Current(threading.local):
    work: PacedWork | None = None


_current = _Current()


def checkpoint() -> None:
    if (work := _current.work) and time.perf_counter() > work.next_rest:
        work.rest()


def in_pieces(items: list[int]) -> Iterator[list[int]]:
    """For a native call that holds the GIL. The pieces grow while their caller is quick with them."""
    start, size = 0, _FIRST_PIECE
    while start < len(items):
        began = time.perf_counter()
        yield items[start : start + size]
        start += size
        size = 2 * size if time.perf_counter() - began < _SLICE / 4 else max(1, size // 4)
