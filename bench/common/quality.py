"""Summaries of a run: speed, and quality with paired bootstrap intervals."""

import re
from collections import Counter
from typing import Any

import numpy as np

from .data import PROMPT, Item

Records = list[dict[str, Any]]
_RESAMPLES = 1000


def speed(records: Records, baseline: Records | None, clock: str = "seconds") -> dict[str, Any]:
    seconds = np.array([record[clock] for record in records])
    peaks = [record["peak_bytes"] for record in records if record["peak_bytes"] is not None]
    row = {
        "median s": float(np.median(seconds)),
        "p95 s": float(np.percentile(seconds, 95)),
        "ms/step": 1000 * float(seconds.sum()) / sum(record["steps"] for record in records),
        "steps": float(np.mean([record["steps"] for record in records])),
        "rows": float(np.mean([record["rows"] for record in records])),
        "peak MiB": max(peaks) / 2**20 if peaks else None,
        "coverage %": 100 * float(np.mean([np.mean(record["covered"]) for record in records])),
    }
    if baseline:
        row["x plain"] = float(seconds.sum()) / sum(record[clock] for record in baseline)
    return row


def phases(records: Records) -> dict[str, float]:
    """Per cent of the whole time in each phase. What no phase claims counts as "other"."""
    spent: Counter[str] = Counter()
    for record in records:
        spent.update(record["phases"])
    total = sum(record["seconds"] for record in records)
    shares = {name: 100 * seconds / total for name, seconds in spent.most_common() if name != "other"}
    return shares | {"other": 100 - sum(shares.values())}


class Quality:
    """BLEU-4 of prompt plus output against all references, and the mean final score, on resamples shared by all."""

    def __init__(self, items: list[Item]) -> None:
        self._references, self._weights = [item.references for item in items], resamples(len(items))

    def values(self, records: Records) -> dict[str, np.ndarray]:
        texts = [PROMPT + record["text"] for record in records]
        scores = self._weights @ np.array([record["score"] for record in records]) / len(records)
        return {"BLEU-4": bleu(texts, self._references, self._weights), "score": scores}

    def summary(self, records: Records, reference: Records | None = None) -> dict[str, Any]:
        values = self.values(records)
        row: dict[str, Any] = {name: float(value[0]) for name, value in values.items()}
        for name, value in values.items():
            if reference is None or reference is records:
                row[f"{name} 95%"] = interval(value)
            else:
                difference = value - self.values(reference)[name]
                row[f"{name} vs reference"] = f"{difference[0]:+.1f} {interval(difference)}"
        return row


def resamples(size: int) -> np.ndarray:
    """[1 + resamples, size]: how often each item is drawn. The first row is the sample itself."""
    draws = np.random.RandomState(0).multinomial(size, [1 / size] * size, _RESAMPLES)
    return np.vstack([np.ones(size, dtype=int), draws])


def bleu(texts: list[str], references: list[list[str]], weights: np.ndarray) -> np.ndarray:
    """sacrebleu's corpus BLEU-4 of each resample."""
    from sacrebleu.metrics import BLEU

    metric = BLEU(effective_order=True)
    each = map(metric.sentence_score, texts, references)
    sums = weights @ np.array([[*one.counts, *one.totals, one.sys_len, one.ref_len] for one in each])
    return np.array([metric.compute_bleu(s[:4], s[4:8], s[8], s[9], smooth_method="exp").score for s in sums.tolist()])


def caption_metrics(texts: list[str], references: list[list[str]]) -> dict[str, np.ndarray]:
    """pycocoevalcap's, for each text and on the paper's scales. CIDEr weighs n-grams by the sample's references."""
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    def words(text: str) -> str:  # like the package's own tokenizer, which needs Java
        return " ".join(re.findall(r"\w+(?:['-]\w+)*", text.lower()))

    wanted = {at: list(map(words, several)) for at, several in enumerate(references)}
    written = {at: [words(text)] for at, text in enumerate(texts)}
    return {
        "ROUGE-L": 100 * Rouge().compute_score(wanted, written)[1],
        "CIDEr": 10 * Cider().compute_score(wanted, written)[1],
    }


def interval(values: np.ndarray, digits: int = 1) -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"[{low:.{digits}f}, {high:.{digits}f}]"


def shown(values: np.ndarray, digits: int = 1, sign: str = "") -> str:
    """The sample's own value, and its interval unless all resamples agree."""
    figure = f"{values[0]:{sign}.{digits}f}"
    return f"{figure} {interval(values, digits)}" if np.ptp(values) > 1e-9 else figure
