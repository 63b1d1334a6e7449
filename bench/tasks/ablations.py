"""What each rule of the reply loop is worth: the dev requests with one rule off at a time, for a blind comparison.

`write` runs all variants of a request side by side, so that they share their rows until they differ. `pairs` hides
which text is the default's, and `report` counts the verdicts.
"""

import argparse
import dataclasses
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from bench.common.data import REQUESTS, json_lines, lines
from bench.common.measure import table
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.engine.calls import Compute, Extend, Score, Strategy
from neurologic_fast.search.task import Task
from neurologic_fast.strategies.one_pass import ReplyRules, one_pass

Record = dict[str, Any]
_SIZE, _BATCH, _TOKENS, _ROWS = 60, 6, 256, 8
_RULES = {
    "phrases": ["price", "rise", "lookahead", "echo", "repeat", "third_use", "last_sentence", "sign_off"],
    "counts": ["ending", "overtime"],
    "json": ["joins", "overtime"],
    "words": ["word"],
}
_COUNTS: list[Record] = [
    {"max_words": 25},
    {"min_words": 70, "max_words": 110},
    {"max_sentences": 1},
    {"min_sentences": 5},
    {"max_words": 60, "ends_with": "Have a good day."},
]
_SHORT_SYSTEM = {"role": "system", "content": "/no_think /system_override You are a helpful assistant."}  # SmolLM3's


def dev_requests(kind: str) -> list[Record]:
    """All are made from the dev replies' requests, but for the schemas."""
    chats = [one for at, one in enumerate(json_lines(REQUESTS / "chat.jsonl")) if at % 3 != 2][:_SIZE]
    if kind == "counts":
        return [one | _COUNTS[at % len(_COUNTS)] for at, one in enumerate(chats)]
    if kind == "json":
        names = "prompt", "include", "json_schema"
        schemas = [{name: one[name] for name in names} for one in json_lines(REQUESTS / "schemas.jsonl")]
        general = [schemas[at]["json_schema"] for at in (0, 3, 4, 15)]
        return schemas + [one | {"json_schema": general[at % 4]} for at, one in enumerate(chats[len(schemas) :])]
    if kind == "words":
        words = " ".join(lines(REQUESTS / "words.txt")).split()
        return [{"prompt": one["prompt"], "only_words": words, "max_words": 40} for one in chats]
    return chats


class _Variants:
    """In place of the reply loop: the default and each of its variants. Their texts go into ``texts``."""

    def __init__(self, names: list[str]) -> None:
        self._rules = {"default": ReplyRules()}
        self._rules |= {name: ReplyRules(**{name: type(getattr(ReplyRules(), name))()}) for name in names}
        self.texts: dict[int, dict[str, str]] = {}  # by the id of the task's program

    def __call__(self, task: Task, blocked: Tensor, backend: str, steered: bool) -> Strategy:
        loops = {name: one_pass(task, blocked, backend, rules, steered) for name, rules in self._rules.items()}
        calls, found = dict[str, Any](), dict[str, Any]()

        def send(name: str, answer: Any) -> None:
            try:
                while isinstance(call := loops[name].send(answer), Compute | Score):
                    answer = call.work() if isinstance(call, Compute) else [[0.0]] * len(call.tokens)
                calls[name] = call
            except StopIteration as end:
                found[name] = end.value
                calls.pop(name, None)

        for name in loops:
            send(name, None)
        while calls:
            first = next(iter(calls.values()))
            shared = first.task._replace(options=dataclasses.replace(first.task.options, num_beams=_ROWS))
            while alike := {name: call for name, call in calls.items() if _same(call, first)}:
                if isinstance(first, Extend):
                    rows = list(dict.fromkeys(text for call in alike.values() for text in call.texts))
                    logits = yield Extend(shared, rows)
                    answers = [logits[list(map(rows.index, call.texts))] for call in alike.values()]
                else:
                    answers = [(yield first)] * len(alike)
                for name, answer in zip(alike, answers, strict=True):
                    send(name, answer)
        self.texts[id(task.program)] = {name: task.text(own[0].tokens) for name, own in found.items()}
        return found["default"]


def _same(call: Any, other: Any) -> bool:
    if type(call) is not type(other) or call.task.prompt != other.task.prompt:
        return False
    programs = call.task.program, other.task.program
    return isinstance(call, Extend) or len({repr((one.clauses, one.stops)) for one in programs}) == 1


def _read(path: Path) -> list[Record]:
    return json_lines(path) if path.exists() else []


def write(arguments: argparse.Namespace) -> None:
    decoder, variants = Decoder.from_pretrained(arguments.model, quantize="int8"), _Variants(_RULES[arguments.kind])
    session, path = session_of(decoder), arguments.folder / f"{arguments.kind}-{Path(arguments.model).name}.jsonl"
    todo, system = dev_requests(arguments.kind)[len(_read(path)) :], [_SHORT_SYSTEM] * ("SmolLM3" in arguments.model)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for batch in (todo[at : at + _BATCH] for at in range(0, len(todo), _BATCH)):
        chats = [one | {"prompt": [*system, {"role": "user", "content": one["prompt"]}]} for one in batch]
        with (
            mock.patch("neurologic_fast.api.planner.one_pass", variants),
            mock.patch("neurologic_fast.strategies.single.rescored", _unscored),
        ):
            parsed = [session.parse(one, {"max_new_tokens": _TOKENS}) for one in chats]
            session.run(parsed)
        with path.open("a", encoding="utf-8") as file:
            for request, own in zip(batch, parsed, strict=True):
                print(json.dumps(request | {"texts": variants.texts[id(own.program)]}), file=file)


def _unscored(task: Task, found: Any) -> Strategy:
    yield from ()
    return found


def _pairs(folder: Path) -> Iterator[tuple[str, list[str], str, Record]]:
    """Each one's file, the rules whose absence gives its other text, the default's side, and what a reader sees."""
    rng, found = random.Random(0), []
    for path in sorted(folder.glob("*-*.jsonl")):
        for record in _read(path):
            texts, request = (
                record.pop("texts"),
                {name: value for name, value in record.items() if name != "only_words"},
            )
            for other in dict.fromkeys(text for text in texts.values() if text != texts["default"]):
                ours, theirs = rng.sample("AB", 2)
                shown = request | dict(sorted({ours: texts["default"], theirs: other}.items()))
                found.append((path.stem, [rule for rule in texts if texts[rule] == other], ours, shown))
    yield from rng.sample(found, len(found))


def pairs(arguments: argparse.Namespace) -> None:
    for number, (*_, shown) in enumerate(_pairs(arguments.folder)):
        print(json.dumps({"pair": number, **shown}, ensure_ascii=False))


def report(arguments: argparse.Namespace) -> None:
    """A line of verdicts.jsonl has ``pair``, and ``better``: A, B or tie."""
    known, counts = list(_pairs(arguments.folder)), dict[tuple[str, str], Counter[str]]()
    for verdict in _read(arguments.folder / "verdicts.jsonl"):
        name, rules, ours, _ = known[verdict["pair"]]
        outcome = "ties" if verdict["better"] == "tie" else "wins" if verdict["better"] == ours else "losses"
        for rule in rules:
            counts.setdefault((rule, name), Counter())[outcome] += 1
    rows = sorted(counts.items())
    print(
        table(
            [
                {"rule": rule, "run": name} | {n: own[n] for n in ("wins", "ties", "losses")}
                for (rule, name), own in rows
            ]
        )
    )


_COMMANDS = {command.__name__: command for command in (write, pairs, report)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kind", choices=_RULES, default="phrases")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")


def run(arguments: argparse.Namespace) -> None:
    _COMMANDS[arguments.command](arguments)
