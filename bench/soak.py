"""Mixed requests from many clients at once, on a tiny model. A third disconnect or are malformed. Then costly ones."""

import argparse
import asyncio
import collections
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.http_client import CHAT, TEXT, ask, metric, posted, served
from bench.measure import table
from bench.synthetic import WORDS, byte_level_tokenizer, tiny_model
from neurologic_fast import Decoder

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SYSTEMS = [" ".join(random.Random(seed).choices(WORDS, k=20 + 30 * seed)) for seed in range(4)]
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"exclude": ["the", "a"]},
    {"include": ["red wine", ["dog", "cat"]]},
    {"include": ["park"], "stop": ["."]},
    {"include": ["river"], "preset": "fast", "num_beams": 3},
    {"include": ["old stone", "bridge", "🦊"], "preset": "fast", "num_beams": 2, "max_new_tokens": 3},  # a repair
    {"do_sample": True, "top_k": 50, "temperature": 0.8, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 50, "exclude": ["man"], "bias": {"ball": 3}},
]
_MALFORMED: list[dict[str, Any]] = [
    {"include": ["dog"], "exclude": ["dog"]},
    {"num_beams": 0},
    {"tools": [{"type": "function"}]},
    {"max_new_tokens": 10_000},
    {"include": [[[{}]]]},
    {"glossary": "terms.csv"},
]
COSTLY: dict[str, dict[str, Any]] = {
    "an ambiguous grammar": {"grammar": "start: s\ns: s s | s s s | /[a-z ]/", "min_tokens": 60, "max_tokens": 60},
    "20 large bans": {"exclude": [{"regex": f"(?:.?){{4000}}zq{number}"} for number in range(20)], "max_tokens": 60},
}
_SHORT = {"prompt": "a dog", "max_tokens": 4}
_SOCKETS, _BODY = 150, 2_000_000


def save_tiny_chat_model(folder: str) -> None:
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = _TEMPLATE
    tiny_model("llama", len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _request(rng: random.Random) -> tuple[Any, dict[str, Any]]:
    prompt: Any = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    if rng.random() < 0.7:
        prompt = [{"role": "system", "content": rng.choice(_SYSTEMS)}, {"role": "user", "content": prompt}]
    return prompt, {"max_new_tokens": rng.randint(8, 20), "seed": rng.randrange(1000)} | rng.choice(_OPTIONS)


async def soak(port: int, decoder: Decoder, seeds: range, clients: int) -> collections.Counter[str]:
    """How many requests came to each end. ``decoder`` has the server's model, and runs each one alone afterwards."""
    ends, answered, waiting = collections.Counter[str](), [], iter(seeds)

    async def client() -> None:
        for seed in waiting:
            rng = random.Random(seed)
            prompt, options = _request(rng)
            route, name = (TEXT, "prompt") if isinstance(prompt, str) else (CHAT, "messages")
            body = {name: prompt, "stream": rng.random() < 0.5, **options}
            if seed % 6 == 0:
                async with posted(port, route, body | {"min_new_tokens": 40, "max_new_tokens": 2000}):
                    await asyncio.sleep(rng.random() ** 3)
                ends["left"] += 1
            elif seed % 6 == 1:
                bad = json.dumps(body).encode()[:-5] if rng.random() < 0.2 else body | rng.choice(_MALFORMED)
                ends["refused" if (await ask(port, route, bad)).status == 400 else "NOT REFUSED"] += 1
            else:
                answered.append((prompt, options, await ask(port, route, body)))

    await asyncio.gather(*(client() for _ in range(clients)))
    for prompt, options, answer in answered:
        alone = [one.text for one in decoder.generate(prompt, **options, include_stop=False).nbest]
        ends["as alone" if (answer.status, answer.texts) == (200, alone) else "NOT AS ALONE"] += 1
    return ends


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


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--requests", type=int, default=2000)
    flags.add_argument("--clients", type=int, default=64)
    arguments, rows = flags.parse_args(), []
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


if __name__ == "__main__":
    main()
