"""How many replies to 60 hard requests are fit to ship: the default's, beside asking for the phrases and retrying.

`write` adds a model's replies to the folder, and resumes. `rate` prints all the folder's texts for a blind reader,
whose answers go into verdicts.jsonl there. `report` counts them.
"""

import argparse
import hashlib
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.common.data import REQUESTS, json_lines
from bench.common.journal import Journal
from bench.common.measure import table
from bench.common.quality import Records, resamples, shown
from neurologic_fast import Decoder, Result
from support.judge import covered

Record = dict[str, Any]
_OPTIONS = {"max_new_tokens": 256, "reasoning_effort": "none"}
_RETRIES, _BATCH = 3, 4
_INSTRUCTIONS = (
    "Each line has a request, the phrases that its reply should use, and a reply. Answer each with a JSON line: "
    '{"id": its id, "fit": true or false, "misplaced": [phrases]}. A reply is fit if you would ship it unedited for '
    "that request. Do not mark it down for a phrase that it lacks, which is counted separately. A phrase is misplaced "
    "if it is there, but is ungrammatical, makes no sense where it stands, or is tacked on or merely listed."
)


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _default(decoder: Decoder, requests: Records) -> Records:
    outs = decoder.generate_batch([one | {"prompt": _chat(one["prompt"])} for one in requests], **_OPTIONS)
    return [_record(out, tries=1) for out in outs]


def _retry(decoder: Decoder, requests: Records) -> Records:
    """Ask for the phrases. While one is missing, sample again, and keep the reply that has the most."""

    def missing(at: int, text: str) -> int:
        return covered(requests[at]["include"], text).count(False)

    asked = []
    for one in requests:
        *first, last = one["include"]
        asked.append({"prompt": _chat(f"{one['prompt']} In your answer, use the words {', '.join(first)} and {last}.")})
    best = [_record(out, tries=1) for out in decoder.generate_batch(asked, **_OPTIONS)]
    for seed in range(_RETRIES):
        lacking = [at for at, record in enumerate(best) if missing(at, record["text"])]
        outs = decoder.generate_batch(
            [asked[at] for at in lacking], do_sample=True, temperature=0.7, seed=seed, **_OPTIONS
        )
        for at, out in zip(lacking, outs, strict=True):
            if missing(at, out.text) < missing(at, best[at]["text"]):
                best[at] = _record(out, tries=1)
            best[at]["tries"] = seed + 2
    return best


def _record(out: Result, tries: int) -> Record:
    forced = [str(phrase) for clause in out.forced for phrase in clause]
    return {"text": out.text, "finish_reason": out.finish_reason, "forced": forced, "tries": tries}


_WRITERS = {"default": _default, "retry": _retry}


def write(arguments: argparse.Namespace) -> None:
    name = Path(arguments.model).name + (f"-{arguments.quantize}" if arguments.quantize else "")
    journal = Journal(arguments.folder / f"{name}.texts.jsonl", {"model": name})
    requests = json_lines(REQUESTS / "replies.jsonl")[: arguments.sets]
    done = {(record["writer"], record["prompt"]) for record in journal.records}
    batches = [
        (writer, batch)
        for at in range(0, len(requests), _BATCH)
        for writer in _WRITERS
        if (batch := [one for one in requests[at : at + _BATCH] if (writer, one["prompt"]) not in done])
    ]
    began = time.monotonic()
    decoder = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize) if batches else None
    while decoder and batches:
        writer, batch = batches.pop(0)
        with decoder.profile() as profile:
            records = _WRITERS[writer](decoder, batch)
        for request, record in zip(batch, records, strict=True):
            journal.add({"writer": writer, **request, **record, "rows": profile.rows / len(batch)})
        if time.monotonic() - began > arguments.seconds:
            break
    print(f"{sum(len(batch) for _, batch in batches)} replies are left to write")


def _written(folder: Path) -> dict[str, Records]:
    """By model. A text's id tells nothing of its writer, and equal texts are rated once."""
    models = {path.name.removesuffix(".texts.jsonl"): json_lines(path) for path in sorted(folder.glob("*.texts.jsonl"))}
    if not models:
        raise SystemExit(f"{folder} has no replies. Run `write` first")
    for records in models.values():
        for record in records:
            record["id"] = hashlib.sha256((record["prompt"] + record["text"]).encode()).hexdigest()[:8]
    return models


def rate(arguments: argparse.Namespace) -> None:
    texts = {record["id"]: record for records in _written(arguments.folder).values() for record in records}
    print(json.dumps({"instructions": _INSTRUCTIONS}))
    for _, record in sorted(texts.items()):  # the order of the hashes is a shuffle
        print(json.dumps({name: record[name] for name in ("id", "prompt", "include", "text")}, ensure_ascii=False))


def report(arguments: argparse.Namespace) -> None:
    verdicts = {verdict["id"]: verdict for verdict in json_lines(arguments.folder / "verdicts.jsonl")}
    shares: Records = []
    warnings: Records = []
    for model, records in _written(arguments.folder).items():
        for record in records:
            if record["id"] not in verdicts:
                raise SystemExit(f"verdicts.jsonl has no verdict on {record['id']}")
            record |= {name: verdicts[record["id"]][name] for name in ("fit", "misplaced")}
            if unknown := set(record["misplaced"]) - set(record["include"]):
                raise SystemExit(f"the verdict on {record['id']} names {min(unknown)!r}, which is none of its phrases")
        shares += [{"model": model, **row} for row in _shares(records)]
        warnings += [{"model": model, **row} for row in _forced([r for r in records if r["writer"] == "default"])]
    print(table(shares), table(warnings), sep="\n\n")


def _shares(records: Records) -> Records:
    """Per cent of the requests that both writers have answered."""
    replies = {writer: {one["prompt"]: one for one in records if one["writer"] == writer} for writer in _WRITERS}
    prompts = [prompt for prompt in replies["default"] if prompt in replies["retry"]]
    if not prompts:
        return []
    weights, rows, values = 100 * resamples(len(prompts)) / len(prompts), [], []
    for writer, by_prompt in replies.items():
        own = [by_prompt[prompt] for prompt in prompts]
        whole = np.array([all(covered(one["include"], one["text"])) for one in own])
        marks = {
            "every phrase, %": whole,
            "and fit to ship, %": whole & [one["fit"] for one in own],
            "a phrase misplaced, %": np.array([bool(one["misplaced"]) for one in own]),
        }
        values.append({name: weights @ mark for name, mark in marks.items()})
        costs = {name: float(np.mean([one[name] for one in own])) for name in ("tries", "rows")}
        figures = {name: shown(value, 0) for name, value in values[-1].items()}
        rows.append({"writer": writer, "requests": len(own), **figures, **costs})
    ours, theirs = values
    return [*rows, {"writer": "difference", **{name: shown(ours[name] - theirs[name], 0, "+") for name in ours}}]


def _forced(records: Records) -> Records:
    """How often a reply or a phrase is misplaced, where ``forced`` has warned of it and where it has not."""
    cases = {
        "replies": [(bool(one["forced"]), bool(one["misplaced"])) for one in records],
        "phrases": [(p in one["forced"], p in one["misplaced"]) for one in records for p in one["include"]],
    }
    rows = []
    for unit, pairs in cases.items():
        row = {"of": unit}
        for name, warned in (("misplaced, if forced", True), ("misplaced, if not", False)):
            outcomes = [misplaced for forced, misplaced in pairs if forced == warned]
            row[name] = f"{sum(outcomes)} of {len(outcomes)}"
        rows.append(row)
    return rows


_COMMANDS = {command.__name__: command for command in (write, rate, report)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="a name, a folder or a GGUF file")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--sets", type=int, help="only the first so many requests")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no batch after so long")


def run(arguments: argparse.Namespace) -> None:
    _COMMANDS[arguments.command](arguments)
