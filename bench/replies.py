"""Replies to requests that no tuning saw, for a blind comparison in shuffled pairs.

`write` runs one system, and can run in another checkout. `pairs` hides which is which, and `report` counts.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import judge
from bench.measure import table
from neurologic_fast import Decoder, Result

Record = dict[str, Any]
_REQUESTS = Path(__file__).parent / "natural_dev" / "replies.jsonl"
_RETRIES, _BATCH, _TOKENS = 3, 10, 400
_OURS, _OTHERS = "default", ("release", "retry")
_FAULTS = ("loop", "list", "ungrammatical")


def _read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _retried(decoder: Decoder, requests: list[Record]) -> list[Result]:
    """Ask for the phrases. While one is missing, sample again; the reply that has the most is kept."""

    def found(at: int, out: Result) -> int:
        return sum(judge.has(phrase, out.text) for phrase in requests[at]["include"])

    words = [f"{', '.join(one['include'][:-1])} and {one['include'][-1]}" for one in requests]
    prompts = [
        f"{one['prompt']} In your answer, use the words {own}." for one, own in zip(requests, words, strict=True)
    ]
    asked = [{"prompt": _chat(prompt)} for prompt in prompts]
    best = decoder.generate_batch(asked, max_new_tokens=_TOKENS)
    for seed in range(_RETRIES):
        lacking = [at for at, out in enumerate(best) if found(at, out) < len(requests[at]["include"])]
        options = {"do_sample": True, "temperature": 0.7, "seed": seed, "max_new_tokens": _TOKENS}
        for at, out in zip(lacking, decoder.generate_batch([asked[at] for at in lacking], **options), strict=True):
            best[at] = max(best[at], out, key=lambda one: found(at, one))
    return best


def write(arguments: argparse.Namespace) -> None:
    decoder, path = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize), arguments.folder
    path.mkdir(parents=True, exist_ok=True)
    path /= f"{arguments.system}.jsonl"
    requests = _read(_REQUESTS)[len(_read(path)) :]
    for batch in (requests[at : at + _BATCH] for at in range(0, len(requests), _BATCH)):
        with decoder.profile() as profile:
            if arguments.system == "retry":
                outs = _retried(decoder, batch)
            else:
                chats = [one | {"prompt": _chat(one["prompt"])} for one in batch]
                outs = decoder.generate_batch(chats, max_new_tokens=_TOKENS)
        with path.open("a", encoding="utf-8") as file:
            for request, out in zip(batch, outs, strict=True):
                figures = {"finish_reason": out.finish_reason, "tokens": len(out.token_ids)}
                record = request | {"text": out.text, **figures, "rows": profile.rows / len(batch)}
                print(json.dumps(record, ensure_ascii=False), file=file)


def _shuffled(folder: Path) -> list[tuple[int, str, str]]:
    """A request's number, and the systems that stand as A and as B."""
    rng, ours = random.Random(0), _read(folder / f"{_OURS}.jsonl")
    pairs = [(at, other) for other in _OTHERS for at in range(min(len(ours), len(_read(folder / f"{other}.jsonl"))))]
    rng.shuffle(pairs)
    return [(at, _OURS, other) if rng.random() < 0.5 else (at, other, _OURS) for at, other in pairs]


def pairs(arguments: argparse.Namespace) -> None:
    texts = {system: _read(arguments.folder / f"{system}.jsonl") for system in (_OURS, *_OTHERS)}
    for number, (at, a, b) in enumerate(_shuffled(arguments.folder)):
        request = {name: texts[a][at][name] for name in ("prompt", "include")}
        print(json.dumps({"pair": number, **request, "A": texts[a][at]["text"], "B": texts[b][at]["text"]}))


def report(arguments: argparse.Namespace) -> None:
    """A line of verdicts.jsonl has ``pair``, ``better`` (A, B or tie), and under A and B the faults of each."""
    order, outcomes, faults = _shuffled(arguments.folder), Counter[tuple[str, str]](), set[tuple[str, int, str]]()
    for verdict in _read(arguments.folder / "verdicts.jsonl"):
        at, a, b = order[verdict["pair"]]
        winner = {"A": a, "B": b, "tie": None}[verdict["better"]]
        outcomes[b if a == _OURS else a, "ties" if not winner else "wins" if winner == _OURS else "losses"] += 1
        faults |= {(system, at, fault) for side, system in (("A", a), ("B", b)) for fault in verdict[side]}
    rows = []
    for system in (_OURS, *_OTHERS):
        if records := _read(arguments.folder / f"{system}.jsonl"):
            row = {"system": system, "requests": len(records)}
            row["all phrases"] = sum(all(judge.covered(one["include"], one["text"])) for one in records)
            row["ended"] = sum(one["finish_reason"] == "stop" for one in records)
            row |= {fault: sum(one[::2] == (system, fault) for one in faults) for fault in _FAULTS}
            row["rows a token"] = sum(one["rows"] for one in records) / sum(one["tokens"] for one in records)
            rows.append(row | {f"our {n}": outcomes[system, n] for n in ("wins", "ties", "losses") if system != _OURS})
    print(table(rows))


def main(argv: list[str] | None = None) -> None:
    commands = {command.__name__: command for command in (write, pairs, report)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", type=Path, help="one for each model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--system", choices=[_OURS, *_OTHERS], default=_OURS, help="the second is the default too")
    arguments = parser.parse_args(argv)
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
