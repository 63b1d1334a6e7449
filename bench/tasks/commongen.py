"""Unsupervised CommonGen as the paper's authors ran it: a stock gpt2-large, their openers and their banned tokens.

The settings are from commongen_unsupervised/decode.sh in GXimingLu/a_star_neurologic, and from zero_shot/ in
GXimingLu/neurologic_decoding.
"""

import argparse
import ast
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, GenerationConfig

from bench.common.data import Item, commongen, folder, json_lines
from bench.common.journal import Journal
from bench.common.measure import environment, measured, table
from bench.common.quality import Records, bleu, caption_metrics, resamples, shown
from bench.common.systems import COMMON, STOP, option
from neurologic_fast import Decoder
from support.judge import covered

_OPENERS = [
    *(f"The {noun}" for noun in ("man", "woman", "boy", "girl", "person", "people", "child", "kids", "men", "boys")),
    *(f"A {noun}" for noun in ("man", "woman", "boy", "girl", "person")),
]
_MAX_OPENERS = 20
_COLLECTIVE = ("people", "crowd", "congregation", "audience", "child")  # which get no "A", like a plural
_BANNED = [":", " :", "'", "'s", "-", "_", "@", "\n", " who"]
_MIN_NEW_TOKENS = 3  # their lengths of 5 to 32 count the opener's two tokens
_BATCH = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the data folder")
    add("--split", default="dev", help="another needs the same four files under its name")
    add("--model", default="openai-community/gpt2-large")
    add("--quantize", choices=["int8", "int4"])
    add("--half", choices=["tuning", "held"], help="the even sets, on which the defaults were chosen, or the odd")
    add("--sets", type=int, help="only so many, from a fixed shuffle")
    add("--subjects", type=Path, metavar="FILE", help="the authors' init_beam.py; by default the data folder's")
    add("--prompt", help="continue this, with no openers, banned tokens or minimum length")
    add("--option", type=option, action="append", default=[], metavar="NAME=VALUE")
    add("--resume", type=Path, help="keep each text in this file, and skip those in it")
    add("--seconds", type=float, default=float("inf"), help="begin no batch after so long")
    add("--against", type=Path, metavar="FILE", help="another run's --resume file, for paired differences")


def run(arguments: argparse.Namespace) -> None:
    halves = {None: slice(None), "tuning": slice(0, None, 2), "held": slice(1, None, 2)}
    items = commongen(arguments.data, arguments.split)[halves[arguments.half]]
    items = random.Random(0).sample(items, len(items))[: arguments.sets]
    subjects = [] if arguments.prompt else _subjects(arguments)
    setting = {name: getattr(arguments, name) for name in ("model", "quantize", "prompt")}
    setting |= {"options": dict(arguments.option), "subjects": len(subjects)}
    setting |= environment(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    journal = Journal(arguments.resume, setting)
    done = {record["item"] for record in journal.records}
    if missing := [item for item in items if item.name not in done]:
        _write(arguments, missing, subjects, journal)
    records = {record["item"]: record for record in journal.records}
    if left := sum(item.name not in records for item in items):
        print(f"{left} sets are left to write")
        return
    others = arguments.against and {record["item"]: record for record in json_lines(arguments.against)}
    if arguments.against and any(item.name not in others for item in items):
        raise SystemExit(f"{arguments.against} lacks some of these sets")
    samples = {"all": items, "of 4 or 5 concepts": [item for item in items if len(item.include) > 3]}
    rows = [row for name, sample in samples.items() if sample for row in _rows(name, sample, records, others)]
    print(table(rows), json.dumps(setting), sep="\n\n")


def _subjects(arguments: argparse.Namespace) -> list[str]:
    """The concepts that the authors also try as a sentence's subject. Their file is parsed, and not run."""
    path = arguments.subjects or folder(arguments.data, "commongen") / "init_beam.py"
    if not arguments.subjects and not path.is_file():
        print(f"warning: {path} is missing, so every set has only the 15 common openers", file=sys.stderr)
        return []
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "character":
            return ast.literal_eval(node.value)
    raise SystemExit(f"{path} has no list named character")


def requests_for(item: Item, subjects: list[str]) -> Records:
    """The authors count a concept in the opener as met. So there is a request for each set of concepts so met."""
    include = [list(dict.fromkeys(form.lower() for form in forms)) for forms in item.include]
    own = []
    for noun in (form for forms in include for form in forms if form in subjects):
        own.append(f"The {noun}")
        if noun not in _COLLECTIVE and not noun.endswith("s"):
            own.append(f"An {noun}" if noun[0] in "aeiou" else f"A {noun}")
    groups: dict[tuple[bool, ...], list[str]] = {}
    for opener in list(dict.fromkeys(own + _OPENERS))[:_MAX_OPENERS]:
        groups.setdefault(tuple(covered(include, opener)), []).append(opener)
    return [
        {"prompt": "", "openers": openers, "include": [one for one, has in zip(include, met, strict=True) if not has]}
        for met, openers in groups.items()
    ]


def _write(arguments: argparse.Namespace, items: list[Item], subjects: list[str], journal: Journal) -> None:
    began, options = time.monotonic(), COMMON | {"stop": STOP}
    config = GenerationConfig.from_pretrained(arguments.model)
    if not arguments.prompt:
        spellings = AutoTokenizer.from_pretrained(arguments.model)(_BANNED, add_special_tokens=False)["input_ids"]
        config.suppress_tokens = [ids[0] for ids in spellings if len(ids) == 1]
        options |= {"min_new_tokens": _MIN_NEW_TOKENS}
    decoder = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize, generation_config=config)
    decoder.generate("The garden", "was", max_new_tokens=2)  # what only a first request pays for
    for at in range(0, len(items), _BATCH):
        batch = items[at : at + _BATCH]
        if arguments.prompt:
            requests = [[{"prompt": arguments.prompt, "include": item.include}] for item in batch]
        else:
            requests = [requests_for(item, subjects) for item in batch]
        with decoder.profile() as profile, measured(decoder.model.device) as figures:
            outs = iter(
                decoder.generate_batch([one for own in requests for one in own], **options | dict(arguments.option))
            )
        costs = {name: figures[name] / len(batch) for name in ("seconds", "cpu_seconds")}
        for item, own in zip(batch, requests, strict=True):
            best = max([next(outs) for _ in own], key=lambda out: (out.satisfied, out.score))
            text = (best.opener or arguments.prompt) + best.text
            journal.add({"item": item.name, "text": text, "rows": profile.rows / len(batch), **costs})
        if time.monotonic() - began > arguments.seconds:
            break


def _metrics(items: list[Item], records: dict[str, Any]) -> dict[str, np.ndarray]:
    """[1 + resamples] each."""
    weights, references = resamples(len(items)), [item.references for item in items]
    texts = [records[item.name]["text"] for item in items]
    each = caption_metrics(texts, references)
    each["coverage"] = np.array([100 * np.mean(covered(i.include, text)) for i, text in zip(items, texts, strict=True)])
    return {"BLEU-4": bleu(texts, references, weights)} | {
        name: weights @ own / len(items) for name, own in each.items()
    }


def _rows(name: str, items: list[Item], records: dict[str, Any], others: dict[str, Any] | None) -> Records:
    values = _metrics(items, records)
    row: dict[str, Any] = {"sets": f"{len(items)}, {name}"} | {metric: shown(one) for metric, one in values.items()}
    for cost in ("rows", "seconds", "cpu_seconds") if name == "all" else ():  # a batch's are shared out evenly
        row[cost] = float(np.mean([records[item.name][cost] for item in items]))
    if not others:
        return [row]
    theirs = _metrics(items, others)
    return [row, {"sets": "difference"} | {metric: shown(values[metric] - theirs[metric], 1, "+") for metric in values}]
