"""Make a dev set for tuning translation, since the 414 terminology sentences are all test data.

A second model translates Wikipedia sentences from HotpotQA. A term is a noun of its output: one that the model under
test does not write by itself, where there is one. That output is a poor reference, so compare scores, not BLEU.
"""

import argparse
import json
import random
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.judge import has
from bench.paper.examples import TRANSLATE
from bench.qa_data import hotpotqa
from neurologic_fast import Decoder


def translate(model: str, sources: list[str]) -> list[str]:
    requests = [{"prompt": TRANSLATE + source} for source in sources]
    return [out.text for out in Decoder.from_pretrained(model).generate_batch(requests, num_beams=1)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder, for bench/tasks.py --data")
    parser.add_argument("--size", type=int, default=60)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--second-model", default="google/flan-t5-base")
    arguments = parser.parse_args(argv)
    if arguments.output.exists():
        raise SystemExit(f"{arguments.output} exists. Name a new folder")
    chance = random.Random(0)
    sentences = [s.strip() for item in hotpotqa(arguments.data) for text in item.evidence for s in text.split("  ")[1:]]
    # Sentences that are mostly names would only be copied.
    plain = [s for s in sentences if s.isascii() and 12 <= len(s.split()) <= 28 and sum(map(str.isupper, s)) <= 2]
    sources = chance.sample(plain, min(arguments.size, len(plain)))
    rows = []
    translations = translate(arguments.second_model, sources), translate(arguments.model, sources)
    for source, reference, own in zip(sources, *translations, strict=True):
        nouns = [noun for noun in re.findall(r"(?<=\w )[A-ZÄÖÜ]\w{3,}(?![-\w])", reference) if not has(noun, source)]
        if nouns:
            term = chance.choice([noun for noun in nouns if not has(noun, own)] or nouns)
            rows.append((source, json.dumps([[term]]), reference))
    arguments.output.mkdir(parents=True)
    for column, end in enumerate(("terminology.tsv.en", "json", "terminology.tsv.de")):
        (arguments.output / f"iate.414.{end}").write_text("".join(row[column] + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
