"""span_of, quotes_from and numbers_from: their cost, answers to HotpotQA, and pairs of replies for a blind reader."""

import argparse
import json
import random
import re
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from bench.common.data import REQUESTS, Item, folder, json_lines
from bench.common.quality import interval, resamples
from bench.common.systems import Bench, System, add_common_arguments, profiled
from neurologic_fast import Constraints
from neurologic_fast.api.hints import hint_for
from neurologic_fast.constraints.tracker import Tracker
from support import source_judge

_RULES, _PLAIN = ("span_of", "quotes_from", "numbers_from"), {"hint": False, "speculative": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=["speed", "answers", "replies"])
    add_common_arguments(parser)
    parser.add_argument("--pairs", type=Path, help="replies: write those that differ here, and the key beside it")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")


def run(arguments: argparse.Namespace) -> None:
    if arguments.part == "replies":
        return _replies(arguments)
    rows = json_lines(folder(arguments.data, "qa") / "hotpotqa.dev_subsampled.jsonl")
    if arguments.part == "speed":
        return _speed(arguments, rows)
    return _answers(arguments, rows[arguments.first :: arguments.every])


def _system(bench: Bench, tokens: int, asks: bool = False, /, **rules: Any) -> System:
    """If it ``asks``, the prompt has the words of the hint in place of the rules."""
    options = {"max_new_tokens": tokens, **dict(bench.arguments.option)}

    def system(item: Item) -> dict[str, Any]:
        own: dict[str, Any] = {name: item.references[1:] if value is None else value for name, value in rules.items()}
        chat = [{"role": "user", "content": item.name.strip()}]
        if asks:
            chat[0]["content"] += " " + hint_for(chat, Constraints(bench.decoder.tokenizer, **own).__wrapped__)
        return profiled(bench.decoder, chat, **options, **({} if asks else own))

    return system


def _speed(arguments: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    paragraphs = [one["paragraph_text"] for row in rows for one in row["contexts"]]
    items = [Item(f"Repeat this text exactly.\n\n{' '.join(one.split()[:50])}", [], []) for one in paragraphs[:30:5]]
    bench, text, table = Bench(arguments, items), "\n".join(paragraphs), list[dict[str, Any]]()

    def cut(rule: str, size: int) -> dict[str, Any]:
        return {rule: text[:size]}

    def ready(rule: str, size: int) -> float:
        start = time.process_time()
        tracker = Tracker(Constraints(bench.decoder.tokenizer, **cut(rule, size)).__wrapped__, [], 64, [])
        tracker.completion(tracker.first)
        return time.process_time() - start

    systems = {rule: _system(bench, 64, **cut(rule, 100_000), **_PLAIN) for rule in _RULES}
    results = bench.run({"fills the prefix cache": _system(bench, 1), "none": _system(bench, 64, **_PLAIN)} | systems)
    seconds = {
        name: sum(one["cpu_seconds"] for one in records) / sum(len(one["token_ids"]) for one in records)
        for name, records in results.items()
    }
    for rule in _RULES:
        small, large = (statistics.median(ready(rule, size) for _ in range(7)) for size in (100_000, 1_000_000))
        same = sum(a["text"] == b["text"] for a, b in zip(results[rule], results["none"], strict=True))
        table.append({"rule": rule, "s for 100,000": small, "x for 1,000,000": large / small, "same text": same})
        table[-1] |= {"ms/token": 1000 * seconds[rule], "x unconstrained": seconds[rule] / seconds["none"]}
    bench.report(table)


def _answers(arguments: argparse.Namespace, rows: list[dict[str, Any]]) -> None:
    items = []  # the references are the answer, and then the source
    for row in rows:
        texts = [f"{one['title']}: {one['paragraph_text']}" for one in row["contexts"] if one["is_supporting"]]
        prompt = "\n\n".join([*texts, f"Question: {row['question_text']}\nAnswer in a few words."])
        items.append(Item(prompt, [], [row["answers_objects"][0]["spans"][0], *texts, "yes", "no"]))
    bench = Bench(arguments, items)
    systems = {"alone": _system(bench, 24), "asked": _system(bench, 24, True, span_of=None)}
    results, table = bench.run(systems | {"span_of": _system(bench, 24, span_of=None)}, warm_up=False), []
    pairs = {name: list(zip(records, bench.items, strict=True)) for name, records in results.items()}
    f1 = {name: np.array([100 * _f1(one["text"], item.references[0]) for one, item in pairs[name]]) for name in pairs}
    for name, own in pairs.items():
        spans = sum(source_judge.is_run(one["text"], item.references[1:]) for one, item in own)
        behind = resamples(len(own)) @ (f1["span_of"] - f1[name]) / len(own)
        table.append(
            {"system": name, "spans": spans, "F1": f"{f1[name].mean():.1f}", "span_of gains": interval(behind)}
        )
    bench.report(table)


def _f1(text: str, answer: str) -> float:
    """SQuAD's: of the words in lower case, without punctuation and articles."""
    found, wanted = (
        re.sub(r"\b(a|an|the)\b", " ", re.sub(r"[^\w\s]", "", one.lower())).split() for one in (text, answer)
    )
    return 2 * (Counter(found) & Counter(wanted)).total() / max(1, len(found) + len(wanted))


def _replies(arguments: argparse.Namespace) -> None:
    requests = [one["request"] for one in json_lines(REQUESTS / "sourced.jsonl")]
    bench, rules = Bench(arguments, [Item(one, [], ["", one]) for one in requests]), dict.fromkeys(_RULES[1:])
    systems = {"asked": _system(bench, 160, True, **rules), "constrained": _system(bench, 160, **rules)}
    results, table = bench.run(systems, warm_up=False), []
    for name, records in results.items():
        table.append({"system": name, "rows": sum(one["rows"] for one in records)})
        for what, invented in (("quote", source_judge.invented_quotes), ("number", source_judge.invented_numbers)):
            found = (list(invented(one["text"], [request])) for one, request in zip(records, requests, strict=False))
            table[-1][f"replies with an invented {what}"] = sum(map(bool, found))
    bench.report(table)
    rng, pairs, key = random.Random(0), [], {}
    for number, request in enumerate(requests[: len(bench.items)], 1):
        key[number] = dict(zip("ab", rng.sample(sorted(results), 2), strict=True))
        texts = {side: results[name][number - 1]["text"] for side, name in key[number].items()}
        pairs += [{"id": number, "request": request, **texts}] if texts["a"] != texts["b"] else []
    if arguments.pairs:
        arguments.pairs.write_text("".join(json.dumps(one) + "\n" for one in rng.sample(pairs, len(pairs))))
        arguments.pairs.with_suffix(".key.json").write_text(json.dumps(key))
