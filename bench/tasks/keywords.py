"""The time of a keyword sentence, beside transformers and CTranslate2, which have no constraints, in turns."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from bench.common.arrivals import serve
from bench.common.data import PROMPT
from bench.common.measure import table
from bench.common.quality import Quality, phases, speed
from bench.common.systems import COMMON, STOP, Bench, add_common_arguments, ours, plain
from bench.peers.ctranslate import ctranslate2
from bench.peers.roofline import inside_the_model, matmuls_floor
from support import judge
from support.launches import launches_by_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--ctranslate2", action="store_true", help="run that too, in the same precision as ours")
    parser.add_argument("--floor", action="store_true", help="time the matrix products alone, and count launches")
    parser.add_argument("--stream", type=int, metavar="N", help="also serve the requests as a stream, N at a time")
    parser.add_argument("--quality-against", type=Path, metavar="FILE", help="another run's --resume file")
    parser.add_argument("--profile", nargs="?", type=Path, const=Path("trace.json"), metavar="TRACE")


def run(arguments: argparse.Namespace) -> None:
    bench = Bench(arguments)
    decoder, model, beams = bench.decoder, bench.stock_model(), arguments.num_beams or 20
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), arguments.tokens) if arguments.tokens else {}
    options = {
        "preset": arguments.preset,
        **({"num_beams": beams} if arguments.num_beams else {}),
        **dict(arguments.option),
    }
    name = " ".join(f"{key}={value}" for key, value in options.items())
    baseline = f"transformers, beam {beams}"
    systems = {} if arguments.no_baseline else {baseline: plain(model, decoder.tokenizer, beams, **lengths)}
    precision = arguments.quantize or str(model.dtype).removeprefix("torch.")
    peer, options = f"CTranslate2 {precision}, beam {beams}", options | lengths
    if arguments.ctranslate2:
        systems[peer] = ctranslate2(arguments.model, decoder.tokenizer, bench.device, precision, beams, **lengths)
    results = bench.run(systems | {name: ours(decoder, **options)})

    rows = [{"decoder": label, **speed(records, results.get(baseline))} for label, records in results.items()]
    seconds = {label: sum(record["seconds"] for record in records) for label, records in results.items()}
    requests = [{"prompt": PROMPT, "include": item.include, "stop": STOP} | COMMON | options for item in bench.items]
    if peer in seconds:
        rows[-1]["x CTranslate2"] = seconds[name] / seconds[peer]
    if arguments.floor:  # at each request's mean rows a step
        passes = [round(record["rows"] / record["steps"]) for record in results[name] for _ in range(record["steps"])]
        rows[-1]["x products"] = seconds[name] / matmuls_floor(decoder, passes)
        rows[-1]["launches/step"] = launches_by_step(decoder, requests[0], 3)[-1]
    rows[-1] |= inside_the_model(decoder, results[name])
    prompt = decoder.tokenizer(PROMPT)["input_ids"]
    errors = [abs(r["logprob"] - judge.rescore(model, prompt, r["token_ids"])) for r in results[name]]
    rows[-1] |= {"mean logprob error": f"{sum(errors) / len(errors):.1e}", "max logprob error": f"{max(errors):.1e}"}
    if arguments.data:
        rows[-1] |= Quality(bench.items).summary(results[name], _reference(arguments.quality_against, bench))
    shares = phases(results[name])
    stream = serve(decoder, requests, arguments.stream) if arguments.stream else None
    bench.report(rows, sets=len(bench.items), phases=shares, stream=stream)
    if stream:
        print("", table([stream]), sep="\n")
    if arguments.profile:
        print("", table([{"phase": phase, "% of time": share} for phase, share in shares.items()]), sep="\n")
        with torch.profiler.profile() as profiler:
            ours(decoder, **options)(bench.items[0])
        profiler.export_chrome_trace(str(arguments.profile))
        print(f"\nA Chrome trace of the first request is in {arguments.profile}")


def _reference(path: Path | None, bench: Bench) -> list[dict[str, Any]] | None:
    if path is None:
        return None
    records = [record for record in map(json.loads, path.read_text().splitlines()) if "score" in record]
    by_item = {record["item"]: record for record in records}
    if len({record["system"] for record in records}) != 1 or any(item.name not in by_item for item in bench.items):
        raise SystemExit(f"{path} must hold one of our decoders, run on all of these sets")
    return [by_item[item.name] for item in bench.items]
