"""The machine's limits: its peak rates of reading and computing, and the time of the matmuls alone."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.common.measure import measured
from bench.common.quality import phases
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.matmuls import weight_of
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


def matmuls_floor(decoder: Decoder, rows: Sequence[int]) -> float:
    """Seconds for the linear layers alone, as the decoder runs them, in passes of so many rows. On a GPU, as graphs."""
    family, seconds = session_of(decoder).model, {}
    layers = [*family.body.modules(), family.module.get_output_embeddings()]
    layers = [one for one in dict.fromkeys(layers) if type(one).__name__ in ("Linear", "Conv1D")]
    for count in set(rows):
        widths = {weight_of(layer).shape[1] for layer in layers}
        inputs = {width: torch.randn(count, width, device=family.device, dtype=family.dtype) for width in widths}
        calls = [(layer.forward, inputs[weight_of(layer).shape[1]]) for layer in layers]

        @torch.inference_mode()
        def matmuls(calls: Any = calls) -> None:
            for forward, x in calls:
                forward(x)

        matmuls()
        if family.device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                matmuls()
        times = []
        for _ in range(3):
            with measured(family.device) as figures:
                graph.replay() if family.device.type == "cuda" else matmuls()
            times.append(figures["seconds"])
        seconds[count] = statistics.median(times)
    return sum(seconds[count] for count in rows)


def inside_the_model(decoder: Decoder, records: list[dict[str, Any]]) -> dict[str, Any]:
    """Compiling a request and starting it are no part of a step."""
    shares = phases(records)
    in_steps = sum(share for phase, share in shares.items() if phase not in ("compile", "prepare"))
    outside = {"% of a step outside the model": 100 * (1 - shares["forward"] / in_steps)}
    return outside | (rates(decoder, records) if decoder.backend == "native" else {})
