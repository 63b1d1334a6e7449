"""Train a small verifier from (question, evidence, answer) triples.

It learns to accept every start of the right answer and the whole of it. The wrong answers are made up: other spans of
the evidence, the right answer cut short or run on, and "no" for "yes".
"""

import argparse
import json
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from neurologic_fast import InputError
from neurologic_fast.common.text import TextFile
from neurologic_fast.plugins.verifier import Classifier, claim, passages
from scripts import training

_NAMES = re.compile(r"[A-Z\d][\w'-]*(?: (?:of |the |and )?[A-Z\d][\w'-]*)*")
_OPPOSITE = {"yes": "no", "no": "yes"}


class Triple(NamedTuple):
    question: str
    evidence: str
    answer: str


class Case(NamedTuple):
    claim: str
    evidence: str
    right: bool


def read_triples(path: Path) -> list[Triple]:
    file, triples = TextFile(path), []
    for line in (line for line in file.lines() if line.text.strip() or line.fault):
        try:
            if line.fault:
                raise InputError(line.fault)
            row = json.loads(line.text)
            for name in ("question", "answer"):
                if not isinstance(row, dict) or not isinstance(row.get(name), str) or not row[name].strip():
                    raise InputError(f"it must be an object whose {name} is text")
            triples.append(Triple(row["question"], " ".join(passages(row.get("evidence"))), row["answer"].strip()))
        except ValueError as error:
            raise file.error(line.number, str(error)) from None
    return triples


def cases(triple: Triple, chance: random.Random) -> list[Case]:
    """A whole answer and a start of one, each once right and once wrong."""
    question, evidence, answer = triple
    right = answer.split()
    if answer.lower() in _OPPOSITE:
        wrong = whole = [_OPPOSITE[answer.lower()]]
    else:
        words = evidence.split()
        at = chance.randrange(len(words))
        spans = [span.split() for span in _NAMES.findall(evidence)] + [words[at : at + len(right)], ["yes"], ["no"]]
        wrong = whole = chance.choice([span for span in spans if span[0].lower() != right[0].lower()])
        if chance.random() < 0.3:  # right as far as it goes, or up to where it should have ended
            after = evidence.partition(answer)[2].lstrip(",. ").split()[: chance.randint(1, 4)]
            whole = chance.choice([way for way in (right[:-1], right + after, wrong) if way and way != right])

    def start(words: list[str]) -> list[str]:
        return words[: chance.randint(1, len(words))]

    made = (right, True, True), (start(right), False, True), (whole, True, False), (start(wrong), False, False)
    return [Case(claim(question, " ".join(words), complete), evidence, good) for words, complete, good in made]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triples", type=Path, help="JSON lines with question, evidence (up to five passages), answer")
    parser.add_argument("--epochs", type=int, default=2, help="passes over the triples, each with new wrong answers")
    training.add_arguments(parser, "cross-encoder/ms-marco-MiniLM-L6-v2")
    arguments = parser.parse_args(argv)
    training.start(arguments)
    try:
        triples = read_triples(arguments.triples)
        classifies = "ForSequenceClassification" in str(AutoConfig.from_pretrained(arguments.model).architectures)
        head = {} if classifies else {"num_labels": 1}  # a bare encoder gets a new one
        model = AutoModelForSequenceClassification.from_pretrained(arguments.model, dtype=torch.float32, **head)
        classifier = Classifier(model.to(arguments.device), AutoTokenizer.from_pretrained(arguments.model))
        for triple in triples:
            classifier.room([claim(triple.question, triple.answer, True)])
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    chance = random.Random(arguments.seed)

    def loss(lot: list[Triple]) -> Tensor:
        claims, evidence, right = zip(*(case for triple in lot for case in cases(triple, chance)), strict=True)
        yes = classifier.logprobs(list(claims), list(evidence))
        no = torch.log(-torch.expm1(yes.clamp(max=-1e-6)))
        return -torch.where(torch.tensor(right, device=yes.device), yes, no).mean()

    lots = training.batches(triples, 2, lambda triple: len(triple.evidence), arguments.seed)
    training.train(model, lots, loss, arguments.steps or arguments.epochs * -(-len(triples) // 2), 1e-4)
    model.save_pretrained(arguments.output)
    classifier.tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
