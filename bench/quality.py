"""Summaries of a run: speed, and quality with paired bootstrap intervals."""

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
        from sacrebleu.metrics import BLEU

        self._bleu, self._items = BLEU(effective_order=True), items
        draws = np.random.RandomState(0).multinomial(len(items), [1 / len(items)] * len(items), _RESAMPLES)
        self._weights = np.vstack([np.ones(len(items), dtype=int), draws])  # the first row is the sample itself

    def values(self, records: Records) -> dict[str, np.ndarray]:
        counts = []
        for item, record in zip(self._items, records, strict=True):
            one = self._bleu.sentence_score(PROMPT + record["text"], item.references)
            counts.append([*one.counts, *one.totals, one.sys_len, one.ref_len])
        sums = (self._weights @ np.array(counts)).tolist()
        bleu = [self._bleu.compute_bleu(s[:4], s[4:8], s[8], s[9], smooth_method="exp").score for s in sums]
        scores = self._weights @ np.array([record["score"] for record in records]) / len(records)
        return {"BLEU-4": np.array(bleu), "score": scores}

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


def interval(values: np.ndarray) -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"[{low:.1f}, {high:.1f}]"
