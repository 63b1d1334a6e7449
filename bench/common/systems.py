"""The decoders under test, behind one call."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.search.options import PRESETS
from neurologic_kernels.backend import BACKENDS
from support.judge import covered

from .data import BUILT_IN, PROMPT, Item, commongen
from .journal import Journal
from .measure import environment, measured, table

COMMON = {"max_new_tokens": 30, "length_penalty": 0.2, "no_repeat_ngram_size": 3}
STOP = "."
System = Callable[[Item], dict[str, Any]]


def profiled(decoder: Decoder, *request: Any, **options: Any) -> dict[str, Any]:
    with decoder.profile() as profile, measured(decoder.model.device) as figures:
        out = decoder.generate(*request, **options)
    figures |= {"steps": profile.steps, "rows": profile.rows, "phases": dict(profile.seconds)}
    return figures | {"text": out.text, "token_ids": out.token_ids, "logprob": out.logprob, "score": out.score}


def ours(decoder: Decoder, **options: Any) -> System:
    def run(item: Item) -> dict[str, Any]:
        figures = profiled(decoder, PROMPT, item.include, **COMMON | {"stop": [STOP], "preset": "fast"} | options)
        return figures | {"covered": covered(item.include, figures["text"], PROMPT)}

    return run


def plain(model: Any, tokenizer: Any, beams: int, **options: Any) -> System:
    """transformers' beam search, without constraints. The full stop is an end id, which it handles fastest."""
    inputs = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    ends = [tokenizer.eos_token_id, tokenizer("a" + STOP)["input_ids"][-1]]
    settings = (
        COMMON | {"num_beams": beams, "do_sample": False, "eos_token_id": ends, "pad_token_id": ends[0]} | options
    )

    def run(item: Item) -> dict[str, Any]:
        rows: list[int] = []
        counter = model.register_forward_pre_hook(
            lambda _, __, kw: rows.append(kw["input_ids"].numel()), with_kwargs=True
        )
        with counter, measured(model.device) as figures:
            ids = model.generate(**inputs, **settings)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return figures | {"steps": len(rows), "rows": sum(rows), "text": text, "covered": covered(item.include, text)}

    return run


def option(text: str) -> tuple[str, Any]:
    """NAME=VALUE on the command line."""
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, None if value == "none" else value


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--data", type=Path, help="the CommonGen folder; without it, a few built-in requests")
    parser.add_argument("--first", type=int, default=0, help="the first set to take")
    parser.add_argument("--every", type=int, default=1, help="take every n-th set")
    parser.add_argument("--sets", type=int, help="take only so many")
    parser.add_argument("--repeats", type=int, default=1, help="run the requests so many times")
    parser.add_argument("--preset", default="auto", choices=PRESETS)
    parser.add_argument("--num-beams", type=int, help="of every decoder; by default ours has its preset's")
    parser.add_argument("--option", type=option, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--tokens", type=int, help="every decoder writes exactly so many; a reply at most")
    parser.add_argument("--no-baseline", action="store_true", help="leave out transformers' beam search")
    parser.add_argument("--resume", type=Path, help="keep each measurement in this file, and skip those in it")
    parser.add_argument("--json", type=Path, help="write the summary here too")


class Bench:
    """What the common arguments name."""

    def __init__(self, arguments: argparse.Namespace, items: list[Item] | None = None) -> None:
        if arguments.threads:
            torch.set_num_threads(arguments.threads)
        self.arguments = arguments
        items = items or (commongen(arguments.data) if arguments.data else BUILT_IN)[arguments.first :: arguments.every]
        # Each repeat has another name, since a journal skips what it has seen.
        self.items = [
            item._replace(name=item.name + " " * n)
            for n in range(arguments.repeats)
            for item in items[: arguments.sets]
        ]
        tuning = {name: value for name in ("quantize", "compile") if (value := getattr(arguments, name))}
        self.decoder = Decoder.from_pretrained(
            arguments.model, device=arguments.device, dtype=arguments.dtype, backend=arguments.backend, **tuning
        )
        self.device, self.dtype = self.decoder.model.device, session_of(self.decoder).model.dtype
        self.setting = {"model": arguments.model, "dtype": str(self.dtype), "backend": self.decoder.backend, **tuning}
        self.setting |= environment(self.device)

    def stock_model(self) -> Any:
        """A copy of its own for the baseline, exactly as transformers loads it."""
        return AutoModelForCausalLM.from_pretrained(self.arguments.model, dtype=self.dtype).to(self.device)

    def run(self, systems: dict[str, System], warm_up: bool = True) -> dict[str, list[dict[str, Any]]]:
        """Every system on every item, in turns, so that a slow spell of the machine falls on all alike."""
        journal, warm = Journal(self.arguments.resume, self.setting), set()
        done = {(record["system"], record["item"]): record for record in journal.records}
        for item in self.items:
            for name, system in systems.items():
                if (name, item.name) in done:
                    continue
                if warm_up and name not in warm:
                    warm.add(name)
                    system(Item("The garden", [["was"]], []))  # it has a term of the glossary too
                done[name, item.name] = journal.add({"system": name, "item": item.name, **system(item)})
        return {name: [done[name, item.name] for item in self.items] for name in systems}

    def report(self, rows: list[dict[str, Any]], **more: Any) -> None:
        print(table(rows), json.dumps(self.setting), sep="\n\n")
        if self.arguments.json:
            self.arguments.json.write_text(json.dumps({"setting": self.setting, "results": rows, **more}, indent=1))
