"""JSON with phrases and bans, its time for each token, and placeholders through a translation."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch

from bench.common.data import REQUESTS, json_lines, lines
from bench.common.measure import environment, table
from neurologic_fast import Decoder
from support import format_judge

Row = dict[str, Any]
_CHAT, _TRANSLATOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
_LIMITS = (32, 40, 48, 64, 160)


def _requests() -> list[Row]:
    requests = json_lines(REQUESTS / "schemas.jsonl")
    return [one | {"prompt": [{"role": "user", "content": one["prompt"]}]} for one in requests]


def schemas(model: str | None, texts: list[Row]) -> list[Row]:
    """Each schema at five token limits, greedy and sampled."""
    decoder, requests, rows = Decoder.from_pretrained(model or _CHAT), _requests(), []
    for limit in _LIMITS:
        outs = [out for how in (False, True) for out in decoder.generate_batch(requests, **_options(limit, how))]
        broken = [format_judge.broken(request, out.text) for request, out in zip(requests * 2, outs, strict=True)]
        texts += [{"limit": limit, "text": out.text, "broken": own} for out, own in zip(outs, broken, strict=True)]
        rows.append(
            {"max_new_tokens": limit, "outputs": len(outs), "valid": sum("json_schema" not in own for own in broken)}
            | {"with the phrase, without the ban": broken.count([]), "satisfied": sum(out.satisfied for out in outs)}
        )
    return rows


def _options(limit: int, sampled: bool) -> Row:
    return {"max_new_tokens": limit} | ({"do_sample": True, "temperature": 0.7, "seed": limit} if sampled else {})


def speed(model: str | None, texts: list[Row]) -> list[Row]:
    """One request at a time, compiling and prefill included. The model alone gets the same hint, and as many tokens."""
    decoder, seconds, tokens = Decoder.from_pretrained(model or _CHAT), [0.0, 0.0], 0
    decoder.generate("Warm up", ["a"], regex="[a ]+", max_new_tokens=2)
    for request in _requests():
        start, out = time.perf_counter(), decoder.generate(**request, max_new_tokens=_LIMITS[-1])
        seconds[0], n = seconds[0] + time.perf_counter() - start, len(out.token_ids)
        # Its words come first, or the prefix cache would spare it the prompt.
        hint = f"Use the word {request['include'][0]}. Answer as JSON with this schema: "
        asked = f"{hint}{json.dumps(request['json_schema'])} {request['prompt'][0]['content']}"
        start = time.perf_counter()
        decoder.generate([{"role": "user", "content": asked}], min_new_tokens=n, max_new_tokens=n)
        seconds[1], tokens = seconds[1] + time.perf_counter() - start, tokens + n
    names = "a schema, a phrase and a ban", "unconstrained"
    return [
        {"request": name, "ms a token": 1000 * own / tokens, "ratio": own / seconds[1]}
        for name, own in zip(names, seconds, strict=True)
    ]


def keep(model: str | None, texts: list[Row]) -> list[Row]:
    decoder = Decoder.from_pretrained(model or _TRANSLATOR)
    sources = lines(REQUESTS / "interface_strings.txt")
    requests = [{"prompt": "translate English to German: " + source} for source in sources]
    plain, kept = ([out.text for out in decoder.generate_batch(requests, keep=on)] for on in (False, True))
    texts += [{"source": s, "plain": p, "keep": k} for s, p, k in zip(sources, plain, kept, strict=True)]
    return [
        {"keep": on, "strings": len(sources), "with every span": sum(map(format_judge.keeps_spans, sources, outs))}
        for on, outs in ((False, plain), (True, kept))
    ]


_PARTS = {part.__name__: part for part in (schemas, speed, keep)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=_PARTS)
    parser.add_argument("--model")
    parser.add_argument("--texts", type=Path, help="write the outputs here, as JSON lines")


def run(arguments: argparse.Namespace) -> None:
    texts: list[Row] = []
    print(table(_PARTS[arguments.part](arguments.model, texts)), environment(torch.device("cpu")), sep="\n")
    if arguments.texts:
        arguments.texts.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in texts), "utf-8")
