"""Work beside the engine's steps."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

Value = TypeVar("Value")
_OMP_PAUSE_HARD = 2


class HasThreads(Protocol):
    def after_fork(self) -> None:
        """In the child, which has none of the parent's other threads, and so must not wait for them."""


restarted_after_fork: "weakref.WeakSet[HasThreads]" = weakref.WeakSet()


def _before_fork() -> None:
    """The child would wait for ever for this thread's OpenMP team. Without one, each process starts its own."""
    if restarted_after_fork and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_HARD)


def _after_fork() -> None:
    for owner in list(restarted_after_fork):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def in_thread(work: Callable[[], Value], daemon: bool = False) -> Future[Value]:
    """On a thread that ends with it.

    A thread that has run a torch op keeps a team of OpenMP threads. While those outnumber the cores, the engine's
    team sleeps at each barrier of a pass, where it would have spun. So no pool of threads is kept.
    """
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="neurologic-work", daemon=daemon).start()
    return future
