"""A server in a process of its own, and a client so light that it takes little from the server's cores."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


class Served(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]
    log: Path


class Answer(NamedTuple):
    status: int
    texts: list[str]  # of its choices
    usage: dict[str, Any]
    times: list[float]  # seconds from the request to each piece of text


@contextlib.contextmanager
def served(model: str, *flags: str, **process: Any) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as file:
        command = [sys.executable, "-m", "neurologic_fast", "serve", "--model", model, "--port", "0", *flags]
        with subprocess.Popen(command, stdout=file, stderr=file, **process) as server:
            try:
                while not (found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
                    if server.poll() is not None:
                        raise RuntimeError(log.read_text())
                    time.sleep(0.05)
                yield Served(int(found[1]), server, log)
            finally:
                server.kill()


def metric(port: int, name: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        return float(re.findall(rf"^{re.escape(name)} (.*)", page.read().decode(), re.MULTILINE)[0])


@contextlib.asynccontextmanager
async def posted(port: int, route: str, body: dict[str, Any] | bytes) -> AsyncIterator[asyncio.StreamReader]:
    """Leaving the block closes the connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    try:
        yield reader
    finally:
        writer.close()


async def ask(port: int, route: str, body: dict[str, Any] | bytes) -> Answer:
    began, texts, usage, times = time.perf_counter(), dict[int, str](), dict[str, Any](), []
    async with posted(port, route, body) as reader:
        status = int((await reader.readline()).split()[1])
        async for line in reader:
            if line.startswith((b"{", b"data: {")):  # a chunk of HTTP holds whole events
                data = json.loads(line.removeprefix(b"data: "))
                status, usage = 500 if "error" in data and status == 200 else status, data.get("usage") or usage
                for choice in data.get("choices", ()):
                    text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content", "")
                    texts[choice["index"]] = texts.get(choice["index"], "") + text
                    times += [time.perf_counter() - began] * bool(text)
    return Answer(status, [texts[index] for index in sorted(texts)], usage, times)
