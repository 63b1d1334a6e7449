"""The metrics of a task, each on bootstrap resamples that all methods share."""

import re
from typing import Any

import numpy as np

from ..judge import covered, find
from ..quality import Records, bleu, resamples, shown
from .examples import Example
from .rules import AuxiliaryEarly
from .settings import Task

Values = dict[str, np.ndarray]  # [1 + resamples]; the first is the sample's own
_DIGITS = {"perplexity": 2, "score": 2}


def measure(task: Task, examples: list[Example], records: Records) -> Values:
    weights, texts = resamples(len(examples)), [record["text"].strip() for record in records]

    def ratio(above: Any, below: Any = None) -> np.ndarray:
        return weights @ np.array(above) / np.maximum(1, weights @ np.array(below or [1] * len(examples)))

    values = {}
    references = [example.references for example in examples]
    if all(references):
        values["BLEU"] = bleu(texts, references, weights)
        values |= {name: ratio(scores) for name, scores in caption_metrics(texts, references).items()}
    if any(example.include for example in examples):
        found = [covered(example.include, text) for example, text in zip(examples, texts, strict=True)]
        values[task.coverage] = 100 * ratio(list(map(sum, found)), list(map(len, found)))
    if task.matcher is AuxiliaryEarly:
        values["rule kept"] = 100 * ratio([auxiliary_early(e.include, t) for e, t in zip(examples, texts, strict=True)])
    values["perplexity"] = np.exp(-ratio([r["logprob"] for r in records], [r["tokens"] for r in records]))
    values["score"] = ratio([r["logprob"] / max(1, r["tokens"]) ** task.length_penalty for r in records])
    return values


def caption_metrics(texts: list[str], references: list[list[str]]) -> dict[str, np.ndarray]:
    """Of each text, on the paper's scales. CIDEr weighs n-grams by the references of the sample."""
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    wanted = {index: [" ".join(words(text)) for text in several] for index, several in enumerate(references)}
    written = {index: [" ".join(words(text))] for index, text in enumerate(texts)}
    return {
        "ROUGE-L": 100 * Rouge().compute_score(wanted, written)[1],
        "CIDEr": 10 * Cider().compute_score(wanted, written)[1],
    }


def words(text: str) -> list[str]:
    """Lower case and without punctuation, like the package's own tokenizer, which needs Java."""
    return re.findall(r"\w+(?:['-]\w+)*", text.lower())


def distinct(texts: list[str], n: int) -> float:
    """Per cent of all n-grams. It has no interval, since a resample repeats texts."""
    grams = [tuple(some[at : at + n]) for some in map(words, texts) for at in range(len(some) - n + 1)]
    return 100 * len(set(grams)) / max(1, len(grams))


def auxiliary_early(include: list[list[str]], text: str) -> bool:
    """Whether a form of the first clause comes before any second keyword."""
    never = len(text) + 1
    first, *others = (min(find(form, text) or never for form in clause) for clause in include)
    return first < never and sum(end < first for end in others) <= 1


def summary(values: Values, records: Records) -> dict[str, Any]:
    row: dict[str, Any] = {name: shown(value, _DIGITS.get(name, 1)) for name, value in values.items()}
    texts = [record["text"] for record in records]
    row["distinct 2/3/4"] = "/".join(f"{distinct(texts, n):.0f}" for n in (2, 3, 4))
    return row | {name: float(np.mean([record[name] for record in records])) for name in ("rows", "seconds")}


def difference(values: Values, others: Values) -> dict[str, str]:
    return {name: shown(values[name] - others[name], _DIGITS.get(name, 1), "+") for name in values}
