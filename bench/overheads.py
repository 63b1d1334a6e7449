"""What the parts cost on the host: the logits processor, a bitmask, a request's preparation and a large glossary."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from bench.data import PROMPT, Item
from bench.sweep import Sweep
from bench.systems import COMMON, STOP, Bench, add_arguments, plain
from neurologic_fast import BitmaskMatcher, ConstraintProcessor, Constraints, Glossary
from neurologic_fast.api.decoder import session_of

Row = dict[str, Any]
_TOKENS = 20
_TEXT = '{"caption": "The man flew a red kite on the beach, and the dog ran after it."}'


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def processor(bench: Bench) -> list[Row]:
    return [_processor(bench, bans) for bans in ([], ["police", "arrested"])]


def _processor(bench: Bench, bans: list[str]) -> Row:
    """Beam 20 for a fixed number of tokens. Each request compiles its own constraints, and that counts."""
    model, tokenizer = bench.stock_model(), bench.decoder.tokenizer
    lengths, spent = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _TOKENS), list[float]()

    def constrained(item: Item) -> Row:
        start, width = time.perf_counter(), len(tokenizer(PROMPT)["input_ids"])
        constraints = Constraints(tokenizer, item.include, bans)
        own = ConstraintProcessor(constraints, prompt_length=width, max_new_tokens=_TOKENS)
        spent[:] = [compiling := time.perf_counter() - start]

        def timed(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            start, out = time.perf_counter(), own(ids, scores)
            spent.append(time.perf_counter() - start)
            return out

        figures = plain(model, tokenizer, 20, logits_processor=[timed], **lengths)(item)
        return figures | {"seconds": figures["seconds"] + compiling, "inside": sum(spent)}

    results = bench.run({f"plain {bans}": plain(model, tokenizer, 20, **lengths), f"processor {bans}": constrained})
    base, whole = (sum(record["seconds"] for record in records) for records in results.values())
    inside = sum(record["inside"] for record in results[f"processor {bans}"])
    covered = statistics.mean(all(record["covered"]) for record in results[f"processor {bans}"])
    steps = _TOKENS * len(bench.items)
    row = {
        "part": f"processor, a step, {len(bans)} bans",
        "ms": 1000 * inside / steps,
        "% added": 100 * inside / (whole - inside),
    }
    return row | {"x plain": whole / base, "coverage %": 100.0 * covered}


def bitmask(bench: Bench) -> list[Row]:
    """Along one text. The two do different work: ours holds phrases and bans, and xgrammar's a JSON schema."""
    import xgrammar

    tokenizer, rows = bench.decoder.tokenizer, []
    tokens, mask = tokenizer(_TEXT)["input_ids"], xgrammar.allocate_token_bitmask(1, len(tokenizer))
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer), cache_enabled=False)
    schema = {"type": "object", "properties": {"caption": {"type": "string"}}, "required": ["caption"]}
    makers: dict[str, Callable[[], Any]] = {
        "ours": lambda: BitmaskMatcher(Constraints(tokenizer, ["kite", "beach"], ["police"]), max_new_tokens=64),
        "xgrammar": lambda: xgrammar.GrammarMatcher(compiler.compile_json_schema(schema)),
    }
    for name, make in makers.items():
        make()
        rows.append({"part": f"{name}: compile", "ms": milliseconds(make)})
        matcher = make()
        for visit in ("first request", "later requests"):
            times = [
                (milliseconds(matcher.fill_next_token_bitmask, mask), milliseconds(matcher.accept_token, token))
                for token in tokens
            ]
            matcher.reset()
            fill, accept = map(statistics.mean, zip(*times, strict=True))
            rows.append({"part": f"{name}: fill, {visit}", "ms": fill})
        rows.append({"part": f"{name}: accept", "ms": accept})
    return rows


def request(bench: Bench) -> list[Row]:
    session, times = session_of(bench.decoder), []
    for item in bench.items:
        fields = {"prompt": PROMPT, "include": item.include, "stop": STOP}
        times.append(milliseconds(session.parse, fields, COMMON | {"preset": "fast"}))
    return [{"part": "compile a request", "ms": statistics.median(times)}]


def glossary(bench: Bench) -> list[Row]:
    rng, words = random.Random(0), Sweep(bench.decoder).words
    terms = Glossary((" ".join(rng.choices(words, k=1 + at % 3)), "Ziel") for at in range(58_000))
    sentences, rows = [" ".join(rng.choices(words, k=25)) for _ in range(200)], []
    for inflect in (False, True):
        times = [milliseconds(lambda text: terms.terms(text, inflect=inflect), text) for text in sentences]  # noqa: B023
        rows.append({"part": f"{len(terms):,} terms, 25 words, inflect={inflect}", "ms": statistics.median(times)})
    return rows


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (processor, bitmask, request, glossary)}
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    arguments = parser.parse_args(argv)
    bench = Bench(arguments)
    bench.report([row for name in arguments.only for row in parts[name](bench)])


if __name__ == "__main__":
    main()
