"""Our decoder beside transformers, CTranslate2 and llama.cpp, which have no constraints, in turns within one run."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as `python bench/run.py`

import torch

from bench import gguf_file, judge, long_text
from bench.arrivals import serve
from bench.data import PROMPT
from bench.launches import launches_by_step
from bench.measure import table
from bench.peers import ctranslate2, matmuls_floor
from bench.quality import Quality, phases, speed
from bench.roofline import rates
from bench.systems import COMMON, STOP, Bench, System, add_arguments, ours, plain
from neurologic_fast import Decoder
from neurologic_fast.search.options import PRESETS


def option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, None if value == "none" else value


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--task", default="keywords", choices=["keywords", *long_text.ITEMS, "gguf"])
    parser.add_argument("--original", metavar="NAME", help="for gguf: its checkpoint, to run in int4 and int8 too")
    parser.add_argument(
        "--phrases", action="store_true", help="a reply has phrases for bans; a translation, a glossary"
    )
    parser.add_argument("--repeats", type=int, default=1, help="run the requests so many times")
    parser.add_argument("--preset", default="auto", choices=PRESETS)
    parser.add_argument("--num-beams", type=int, help="ours and the baseline's; by default the preset's, and 20")
    parser.add_argument("--option", type=option, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--tokens", type=int, help="every decoder writes exactly so many; a reply at most")
    parser.add_argument("--ctranslate2", action="store_true", help="run that too, in the same precision as ours")
    parser.add_argument("--llama-cpp", action="store_true", help="for a reply: in f16, or beside int8 in q8_0")
    parser.add_argument("--floor", action="store_true", help="time the matrix products alone, and count launches")
    parser.add_argument("--stream", type=int, metavar="N", help="also serve the requests as a stream, N at a time")
    parser.add_argument("--quality-against", type=Path, metavar="FILE", help="another run's --resume file")
    parser.add_argument("--profile", nargs="?", type=Path, const=Path("trace.json"), metavar="TRACE")
    arguments = parser.parse_args(argv)

    if arguments.task == "gguf":
        torch.set_num_threads(arguments.threads or torch.get_num_threads())
        gguf_file.run(arguments)
        return
    if arguments.llama_cpp and arguments.task != "reply":
        parser.error("--llama-cpp goes with --task reply or gguf")
    if arguments.ctranslate2 and arguments.task == "reply":
        parser.error("--ctranslate2 goes with --task keywords or translation")
    bench = Bench(arguments)
    bench.items = long_text.ITEMS.get(arguments.task, bench.items)[: arguments.sets]
    # Each turn has another name, since a journal skips what it has seen.
    bench.items += [
        item._replace(name=item.name + " " * n) for n in range(1, arguments.repeats) for item in bench.items
    ]
    _keywords(bench, arguments) if arguments.task == "keywords" else _long_text(bench, arguments)


def _long_text(bench: Bench, arguments: argparse.Namespace) -> None:
    decoder, options, systems = (
        bench.decoder,
        {"preset": arguments.preset, **dict(arguments.option)},
        dict[str, System](),
    )
    if arguments.task == "reply":
        tokens, precision = arguments.tokens or 48, "q8_0" if arguments.quantize else "f16"
        if arguments.llama_cpp:
            systems[f"llama.cpp {precision}"] = long_text.llama_cpp_reply(
                bench.stock_model(), decoder, precision, tokens
            )
        systems["ours"] = long_text.our_reply(decoder, arguments.phrases, max_new_tokens=tokens, **options)
    else:
        beams, precision = arguments.num_beams or 5, arguments.quantize or "float32"
        if arguments.ctranslate2:
            peer = long_text.ctranslate2_translation(arguments.model, decoder, precision, beams)
            systems[f"CTranslate2 {precision}, beam {beams}"] = peer
        elif arguments.phrases:
            systems["ours, unconstrained"] = long_text.our_translation(decoder, num_beams=beams, **options)
        options |= {"glossary": long_text.GLOSSARY} if arguments.phrases else {}
        systems["ours"] = long_text.our_translation(decoder, num_beams=beams, **options)
    results, rows = bench.run(systems), list[dict[str, Any]]()
    for name, records in results.items():
        seconds, model_rows = (sum(record[figure] for record in records) for figure in ("seconds", "rows"))
        tokens = sum(len(record["token_ids"]) for record in records)
        rows.append({"decoder": name, "seconds": seconds, "tokens": tokens, "ms/token": 1000 * seconds / tokens})
        rows[-1] |= {"rows/token": model_rows / tokens}
    if len(rows) > 1:
        rows[1] |= {f"x {figure}": rows[1][figure] / rows[0][figure] for figure in ("seconds", "ms/token")}
        rows[1] |= {"same text": sum(a["token_ids"] == b["token_ids"] for a, b in zip(*results.values(), strict=True))}
    rows[-1] |= _inside(decoder, results["ours"])
    bench.report(rows, phases=phases(results["ours"]))


def _inside(decoder: Decoder, records: list[dict[str, Any]]) -> dict[str, Any]:
    """Compiling a request and starting it are no part of a step."""
    shares = phases(records)
    in_steps = sum(share for phase, share in shares.items() if phase not in ("compile", "prepare"))
    outside = {"% of a step outside the model": 100 * (1 - shares["forward"] / in_steps)}
    return outside | (rates(decoder, records) if decoder.backend == "native" else {})


def _keywords(bench: Bench, arguments: argparse.Namespace) -> None:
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
    rows[-1] |= _inside(decoder, results[name])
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


if __name__ == "__main__":
    main()
