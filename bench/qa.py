"""Exact match and time of greedy, beam and verifier-guided decoding, on HotpotQA and StrategyQA."""

import argparse
import json
import re
import string
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

from bench.journal import Journal
from bench.measure import environment, measured, steady_seconds, table
from bench.qa_data import SETS, SHARES, Question, split
from bench.quality import Records, resamples, shown
from neurologic_fast import Decoder, Verifier

COMMON = {"preset": "fast", "max_new_tokens": 16, "length_penalty": 0.0}
BEAM = {"num_beams": 4}


def exact_match(text: str, answer: str) -> bool:
    """After dropping case, punctuation and articles, as SQuAD and HotpotQA do."""

    def plain(text: str) -> list[str]:
        return re.sub(
            r"\b(a|an|the)\b", " ", text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
        ).split()

    return plain(text) == plain(answer)


def prompt(item: Question, name: str, closed_book: bool) -> str:
    ask = "Answer yes or no." if name == "strategyqa" else "Give a short answer."
    context = "" if closed_book else " ".join(item.evidence) + "\n\n"
    return f"{context}{ask} {item.question}\nAnswer:"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--write-triples", type=Path, metavar="FILE", help="write the training part for scripts/train_verifier.py")
    add("--model", default="google/flan-t5-small")
    add("--verifier", help="a name or folder")
    add("--part", choices=[part for part in SHARES if part != "train"], default="test")
    add("--size", type=int, help="so many questions of each set")
    add("--alpha", type=float, nargs="+", default=[0.5])
    add("--every", type=int, nargs="+", default=[1, 4, 0], help="values of scorer_every")
    add("--margin", type=float, nargs="+", default=[], help="values of scorer_margin, each at scorer_every=0")
    add("--closed-book", action="store_true", help="only the verifier sees the evidence")
    add("--device")
    add("--threads", type=int)
    add("--resume", type=Path, help="keep each measurement in this file, and skip those in it")
    add("--json", type=Path, help="write the table here too")
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = parser().parse_args(argv)
    if arguments.write_triples:
        rows = [item._asdict() for read in SETS.values() for item in split(read(arguments.data), "train")]
        arguments.write_triples.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return
    if not arguments.verifier:
        raise SystemExit("give --verifier, or --write-triples to train one from")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    sets = {name: split(read(arguments.data), arguments.part)[: arguments.size] for name, read in SETS.items()}
    decoder = Decoder.from_pretrained(arguments.model, device=arguments.device)
    verifier = Verifier.from_pretrained(arguments.verifier, device=arguments.device)
    setting = {name: getattr(arguments, name) for name in ("model", "verifier", "closed_book")}
    setting |= environment(decoder.model.device)
    journal = Journal(arguments.resume, setting)
    done = {(record["method"], record["item"]): record for record in journal.records}
    methods: dict[str, dict[str, Any]] = {"greedy": {"num_beams": 1}, "beam": BEAM}
    for alpha in arguments.alpha:
        methods |= {f"alpha {alpha}, every {n}": BEAM | {"alpha": alpha, "scorer_every": n} for n in arguments.every}
        for margin in arguments.margin:
            options = {"alpha": alpha, "scorer_every": 0, "scorer_margin": margin}
            methods[f"alpha {alpha}, every 0, margin {margin}"] = BEAM | options

    def run(name: str, item: Question, options: dict[str, Any]) -> dict[str, Any]:
        with decoder.profile() as profile, measured(decoder.model.device) as figures:
            scorer = verifier.scorer(item.question, item.evidence) if "alpha" in options else None
            stop = None if decoder.model.config.is_encoder_decoder else "\n"
            out = decoder.generate(
                prompt(item, name, arguments.closed_book), scorer=scorer, stop=stop, **COMMON | options
            )
        seconds = steady_seconds(figures, decoder.model.device)
        return {
            "text": out.text,
            "right": exact_match(out.text, item.answer),
            "seconds": seconds,
            "steps": profile.steps,
        }

    run("", Question("warm-up", "Who came?", ["Ann came."], "Ann"), BEAM | {"alpha": 0.5})
    rows = []
    for name, items in sets.items():
        for item in items:
            for method, options in methods.items():
                if (method, item.name) not in done:
                    done[method, item.name] = journal.add(
                        {"method": method, "item": item.name, **run(name, item, options)}
                    )
        runs = {method: [done[method, item.name] for item in items] for method in methods}
        rows += [{"set": name, "n": len(items), "method": m, **summary(runs[m], runs["beam"])} for m in runs if items]
    print(table(rows), json.dumps(setting), sep="\n\n")
    if arguments.json:
        arguments.json.write_text(json.dumps({"setting": setting, "results": rows}, indent=1))


def summary(records: Records, beam: Records) -> dict[str, Any]:
    weights = resamples(len(records))

    def mean(some: Records, name: str) -> np.ndarray:
        return weights @ np.array([record[name] for record in some], dtype=float) / len(some)

    row: dict[str, Any] = {"exact match": shown(100 * mean(records, "right")), "s": float(mean(records, "seconds")[0])}
    if records is not beam:
        row["vs beam"] = shown(100 * (mean(records, "right") - mean(beam, "right")), sign="+")
        row["added time %"] = shown(100 * (mean(records, "seconds") / mean(beam, "seconds") - 1), 0, "+")
    return row


if __name__ == "__main__":
    main()
