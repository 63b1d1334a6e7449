"""A peer has a process of its own, since two pools of OpenMP threads in one make both wait for each other."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def in_process() -> Callable[..., Any]:
    """Calls a function in one new process, and waits for it."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return lambda function, *args, **options: process.submit(function, *args, **options).result()
