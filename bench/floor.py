"""A calculated floor for one step of GPT-2-large in bf16 on an H100. Nothing here is measured."""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.measure import table

LAYERS, WIDTH, VOCAB, POSITIONS = 36, 1280, 50_257, 1024
OPERATIONS_PER_SECOND, BYTES_PER_SECOND = 989e12, 3.35e12  # assumed peaks of an H100 SXM: dense bf16, and HBM3
CONTEXT = 16  # keys that a row reads: the mean over a 30-token sentence
GUIDES = 16  # tokens of wanted phrases offered to each beam
# In a layer: two norms, four products, the activation, two residual sums, and our two attention kernels.
LAUNCHES_PER_PASS = 11 * LAYERS + 6


def weights() -> int:
    return 12 * LAYERS * WIDTH**2 + (VOCAB + POSITIONS) * WIDTH


def step(name: str, passes: list[int]) -> dict[str, Any]:
    """``passes`` lists the rows of each forward pass. A pass takes as long as its operations or its bytes do."""
    multiplied = weights() - POSITIONS * WIDTH
    operations = [rows * (2 * multiplied + 4 * LAYERS * WIDTH * CONTEXT) for rows in passes]
    # The weights once; for each row its own new keys and values, and its logits written and read. Ancestors are
    # shared among rows, and are taken to come from the L2 cache.
    moved = [2 * multiplied + rows * (4 * LAYERS * WIDTH + 4 * VOCAB) for rows in passes]
    seconds = sum(max(o / OPERATIONS_PER_SECOND, b / BYTES_PER_SECOND) for o, b in zip(operations, moved, strict=True))
    return {
        "step": name,
        "rows": sum(passes),
        "GFLOP": sum(operations) / 1e9,
        "GB": sum(moved) / 1e9,
        "model kernels": LAUNCHES_PER_PASS * len(passes),
        "floor, ms": 1000 * seconds,
    }


if __name__ == "__main__":
    paper = [20] + [20 * (20 + GUIDES)] * 5
    print(table([step("plain, beam 20", [20]), step("fast, beam 48", [48]), step("paper, beam 20", paper)]))
