"""A stream of different requests: one joins as soon as another ends."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of


def serve(decoder: Decoder, requests: Sequence[dict[str, Any]], at_once: int) -> dict[str, Any]:
    session, waiting, start = session_of(decoder), list(reversed(requests)), time.perf_counter()
    began: dict[int, float] = {}
    first: dict[int, float] = {}
    tokens = 0
    while waiting or began:
        while waiting and len(began) < at_once:
            now = time.perf_counter()
            began[session.engine.add(session.parse({}, waiting.pop()), stream=True).id] = now
        for handle in session.engine.step():
            first.setdefault(handle.id, time.perf_counter() - began[handle.id])
            if handle.outcome is not None:
                tokens += len(handle.result().token_ids)
                del began[handle.id]
    seconds = time.perf_counter() - start
    return {
        "at once": at_once,
        "requests/s": len(requests) / seconds,
        "tokens/s": tokens / seconds,
        "median s to first text": statistics.median(first.values()),
        "most s to first text": max(first.values()),
    }
