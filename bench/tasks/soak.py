"""Mixed requests from many clients at once, on a tiny model. A third disconnect or are malformed. Then costly ones."""

import argparse
import asyncio
import tempfile
import time
from typing import Any

import httpx

from bench.common.measure import table
from neurologic_fast import Decoder
from support.http_client import TEXT, metric, posted, served
from support.soak import COSTLY, save_tiny_chat_model, soak

_SHORT = {"prompt": "a dog", "max_tokens": 4}
_SOCKETS, _BODY = 150, 2_000_000


def _waits(port: int, seconds: float) -> dict[str, Any]:
    """The longest that a short request and /health take, asked in turns for so long."""
    longest, end = {"short request, s": 0.0, "/health, s": 0.0}, time.monotonic() + seconds
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
        while time.monotonic() < end:
            for name, reply in zip(longest, (client.post(TEXT, json=_SHORT), client.get("/health")), strict=True):
                longest[name] = max(longest[name], reply.raise_for_status().elapsed.total_seconds())
            time.sleep(0.05)
    return longest


async def beside_costly_requests(port: int, seconds: float = 8) -> list[dict[str, Any]]:
    rows = [{"beside": "nothing"} | _waits(port, 1)]
    for name, fields in COSTLY.items():
        for stream in (False, True):
            async with posted(port, TEXT, {"prompt": "a", "stream": stream} | fields):
                rows.append({"beside": name + ", streamed" * stream} | await asyncio.to_thread(_waits, port, seconds))
    start = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {_BODY}\r\n\r\n".encode()
    start += b" " * (_BODY - 1)
    waits = asyncio.create_task(asyncio.to_thread(_waits, port, seconds))
    writers = [(await asyncio.open_connection("127.0.0.1", port))[1] for _ in range(_SOCKETS)]
    for writer in writers:
        writer.write(start)
    rows.append({"beside": f"{_SOCKETS} bodies that never end"} | await waits)
    for writer in writers:
        writer.close()
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)


def run(arguments: argparse.Namespace) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_chat_model(folder)
        decoder, part = Decoder.from_pretrained(folder), -(-arguments.requests // 5)
        with served(folder) as (port, _, log):
            for start in range(0, arguments.requests, part):
                seeds = range(start, min(arguments.requests, start + part))
                row: dict[str, Any] = {"requests": seeds.stop}
                row |= sorted(asyncio.run(soak(port, decoder, seeds, arguments.clients)).items())
                time.sleep(0.2)
                row["resident MiB"] = metric(port, "process_resident_memory_bytes") / 2**20
                gauges = ("prefix_cache_tokens", "requests_open", "tasks_running")
                rows.append(row | {name: int(metric(port, f"neurologic_{name}")) for name in gauges})
            print(table(rows), table(asyncio.run(beside_costly_requests(port))), log.read_text(), sep="\n")
