"""HotpotQA and StrategyQA, as questions with their gold evidence."""

import json
import random
from pathlib import Path
from typing import NamedTuple

from neurologic_fast.common import limits

from .data import folder, lines

SHARES = {"train": (0.0, 0.5), "dev": (0.5, 0.6), "test": (0.6, 1.0)}


class Question(NamedTuple):
    name: str
    question: str
    evidence: list[str]
    answer: str


def hotpotqa(data: Path) -> list[Question]:
    return [
        Question(
            row["question_id"],
            row["question_text"],
            [context["paragraph_text"] for context in row["contexts"] if context["is_supporting"]][: limits.PASSAGES],
            row["answers_objects"][0]["spans"][0],
        )
        for row in map(json.loads, lines(folder(data, "qa") / "hotpotqa.dev_subsampled.jsonl"))
    ]


def strategyqa(data: Path) -> list[Question]:
    rows = json.loads("\n".join(lines(folder(data, "qa") / "strategyqa.dev.json")))
    return [
        Question(row["qid"], row["question"], row["facts"][: limits.PASSAGES], "yes" if row["answer"] else "no")
        for row in rows
    ]


SETS = {"hotpotqa": hotpotqa, "strategyqa": strategyqa}


def split(questions: list[Question], part: str) -> list[Question]:
    """Both samples are public dev sets, so a fixed shuffle parts them into train, dev and test."""
    start, end = (round(share * len(questions)) for share in SHARES[part])
    return random.Random(0).sample(questions, len(questions))[start:end]
