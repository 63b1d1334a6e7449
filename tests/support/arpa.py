"""Write an n-gram model with random weights, for tests and benchmarks that need one of any order."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path


def write_random_arpa(path: Path, words: Sequence[str], order: int, seed: int = 0, maximum: int = 20_000) -> Path:
    """About half of the n-grams that could be listed are, up to ``maximum`` of each order; the others back off."""
    chance = random.Random(seed)
    levels: list[list[tuple[str, ...]]] = [[(word,) for word in ("<unk>", "<s>", "</s>", *words)]]
    for _ in range(order - 1):
        known = set(levels[-1])
        heads = [gram for gram in levels[-1] if gram[-1] not in ("</s>", "<unk>")]
        longer = [
            (*head, word) for head, word in itertools.product(heads, (*words, "</s>")) if (*head[1:], word) in known
        ]
        levels.append(chance.sample(longer, min(maximum, (len(longer) + 1) // 2)))
    text = ["\\data\\", *(f"ngram {n}={len(grams)}" for n, grams in enumerate(levels, 1))]
    for n, grams in enumerate(levels, 1):
        text += ["", f"\\{n}-grams:"]
        for gram in grams:
            backoff = f"\t{chance.uniform(-1, 0):.4f}" if n < order and gram[-1] != "</s>" else ""
            text.append(f"{chance.uniform(-3, -0.1):.4f}\t{' '.join(gram)}{backoff}")
    path.write_text("\n".join([*text, "", "\\end\\", ""]), encoding="utf-8")
    return path
