"""The server: its speed beside a Decoder's, a chat's second turn, and a stream beside a heavy request."""

import argparse
import asyncio
import time
from typing import Any

import numpy as np

from bench.common.data import REQUESTS, json_lines
from bench.common.measure import environment, table
from neurologic_fast import Decoder
from support.http_client import CHAT, Answer, ask, served

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CLIENTS, SYSTEM_TOKENS = 8, 1000
DEV = json_lines(REQUESTS / "chat.jsonl")


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


async def from_clients(port: int, bodies: list[dict[str, Any]], clients: int) -> list[Answer]:
    """Each sends its next request when its last has ended."""
    waiting = iter(bodies)

    async def client() -> list[Answer]:
        return [await ask(port, CHAT, body | STREAM) for body in waiting]

    return [one for some in await asyncio.gather(*(client() for _ in range(clients))) for one in some]


def throughput(decoder: Decoder, port: int, constrained: bool, rounds: int, tokens: int) -> list[dict[str, Any]]:
    """The decoder and the lone client take turns on the same requests, so neither has seen a prompt before."""
    lines = iter([line for line in DEV if line.get("include")][constrained::2] * rounds)
    seconds, written = dict.fromkeys((0, 1, CLIENTS), 0.0), dict.fromkeys((0, 1, CLIENTS), 0)
    answers: dict[int, list[Answer]] = {1: [], CLIENTS: []}

    def body(number: int) -> dict[str, Any]:
        line = next(lines)
        words = {"include": line["include"]} if constrained else {}
        return {"messages": user(f"{number}. {line['prompt']}"), "max_new_tokens": tokens, **words}

    def timed(clients: int, bodies: list[dict[str, Any]]) -> None:
        began = time.perf_counter()
        if clients:
            answers[clients] += (new := asyncio.run(from_clients(port, bodies, clients)))
            written[clients] += sum(one.usage["completion_tokens"] for one in new)
        else:
            options = {name: value for name, value in bodies[0].items() if name != "messages"}
            written[0] += len(decoder.generate(bodies[0]["messages"], **options).token_ids)
        seconds[clients] += time.perf_counter() - began

    for number in range(rounds):
        bodies = [body(number) for _ in range(2 * CLIENTS)]
        for at, one in enumerate(bodies[:: CLIENTS // 2]):
            for clients in (at % 2, 1 - at % 2):
                timed(clients, [one])
        timed(CLIENTS, [one | {"messages": user("Now " + one["messages"][0]["content"])} for one in bodies])

    rows, speed = [], {clients: written[clients] / seconds[clients] for clients in seconds}
    for clients, beside in ((0, 0), (1, 0), (CLIENTS, 1)):
        row: dict[str, Any] = {"requests": "with phrases" if constrained else "plain", "clients": clients or "Decoder"}
        row |= {"tokens/s": speed[clients], "to the row above": speed[clients] / speed[beside] if clients else None}
        if clients:
            first = [one.times[0] for one in answers[clients]]
            gaps = np.concatenate([np.diff(one.times) for one in answers[clients]])
            for name, times in (("first token", first), ("between tokens", gaps)):
                row[f"{name}, ms: median"], row[f"{name}: p99"] = map(float, 1000 * np.percentile(times, [50, 99]))
        rows.append(row)
    return rows


def long_chat(decoder: Decoder, number: int) -> list[dict[str, str]]:
    """Those of two numbers have no start in common."""
    text = f"{number}. You answer the questions of visitors. Others have asked these. "
    ids = decoder.tokenizer(text + " ".join(line["prompt"] for line in DEV * 3))["input_ids"][:SYSTEM_TOKENS]
    return [{"role": "system", "content": decoder.tokenizer.decode(ids)}, *user(DEV[number]["prompt"])]


async def beside(port: int, name: str, heavy: dict[str, Any]) -> dict[str, Any]:
    """The gaps of a stream while another request is answered."""
    began = time.perf_counter()
    stream = asyncio.create_task(
        ask(port, CHAT, {"messages": user(name), "min_tokens": 128, "max_tokens": 128, **STREAM})
    )
    await asyncio.sleep(0.3)
    start, other = time.perf_counter() - began, await ask(port, CHAT, heavy | {"max_tokens": 1})
    end, times = time.perf_counter() - began, np.array((await stream).times)
    gaps = 1000 * np.diff(times)[(times[1:] > start) & (times[:-1] < end)]
    row = {"a stream beside": name, "its status": other.status, "its ms": 1000 * (end - start)}
    return row | {"between tokens, ms: median": float(np.median(gaps)), "most": float(gaps.max())}


async def two_turns(port: int, messages: list[dict[str, str]]) -> dict[str, Any]:
    first = await ask(port, CHAT, {"messages": messages, "max_tokens": 32, **STREAM})
    messages += [
        {"role": "assistant", "content": first.texts[0]},
        *user("Thank you. Can you make that shorter, and a little more formal?"),
    ]
    second = await ask(port, CHAT, {"messages": messages, "max_tokens": 4, **STREAM})
    return {
        "first turn, ms": 1000 * first.times[0],
        "second turn, ms": 1000 * second.times[0],
        "ratio": second.times[0] / first.times[0],
        "prompt tokens": second.usage["prompt_tokens"],
        "cached": second.usage["prompt_tokens_details"]["cached_tokens"],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="the most of a reply")


def run(arguments: argparse.Namespace) -> None:
    decoder = Decoder.from_pretrained(arguments.model)
    print(environment(decoder.model.device))
    with served(arguments.model) as (port, _, _):
        decoder.generate(user("Hello"), "kite", max_new_tokens=8)
        asyncio.run(ask(port, CHAT, {"messages": user("Hello"), "include": "kite", "max_tokens": 8}))
        rows = [throughput(decoder, port, kind, arguments.rounds, arguments.tokens) for kind in (False, True)]
        print(table([*rows[0], *rows[1]]), end="\n\n")
        print(table([asyncio.run(two_turns(port, long_chat(decoder, number))) for number in range(3)]), end="\n\n")
        heavy: dict[str, dict[str, Any]] = {
            "a long prompt": {"messages": long_chat(decoder, 3)},
            "20,000 bans": {"messages": user("Hello"), "exclude": [f"word {at}" for at in range(20_000)]},
        }
        print(table([asyncio.run(beside(port, name, body)) for name, body in heavy.items()]))
