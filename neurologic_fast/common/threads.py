"""Work beside the engine's steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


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
