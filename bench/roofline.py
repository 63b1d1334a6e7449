"""The rates at which the native pass reads weights and computes, against the best that this machine shows."""

import time
from collections.abc import Callable
from typing import Any

import torch

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_kernels.linear import FloatWeights, linear

_TURNS = 9


def _fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TURNS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def peaks() -> tuple[float, float]:
    """GB/s and float32 GFLOP/s, each the better of torch's and ours on a task that has no other limit."""
    large, square = torch.ones(1 << 17, 1024), torch.randn(960, 960)
    reads = _fastest(large.sum), _fastest(lambda: linear(large[:1], FloatWeights((large,), (None,))))
    matmuls = _fastest(lambda: square @ square), _fastest(lambda: linear(square, FloatWeights((square,), (None,))))
    return large.nbytes / min(reads) / 1e9, 2 * 960**3 / min(matmuls) / 1e9


def rates(decoder: Decoder, records: list[dict[str, Any]]) -> dict[str, str]:
    """Over the time inside the model, with the weights read once in each step. int8 can pass the float32 peak."""
    family = session_of(decoder).model
    size = count = 0
    for layer in {*family.body.modules(), family.head} & family.matmuls.keys():
        weights = [weight for matmul in family.matmuls[layer] for weight in matmul.weights]
        size += sum(weight.nbytes for weight in weights)
        count += sum(weight.shape.numel() for weight in weights)
    seconds = sum(record["phases"]["forward"] for record in records)
    steps, rows = (sum(record[name] for record in records) for name in ("steps", "rows"))
    achieved = size * steps / seconds / 1e9, 2 * count * rows / seconds / 1e9
    return {
        unit: f"{ours:.0f} of {peak:.0f}"
        for unit, ours, peak in zip(("GB/s", "GFLOP/s"), achieved, peaks(), strict=True)
    }
