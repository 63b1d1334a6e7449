"""The model's forward pass as CUDA graphs, one for each phase and bucket of rows."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .cuda import CudaQueue

# Up to 128 rows the pass waits for the weights, and from 256 on its time grows with the rows.
_DECODE_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, *range(160, 512, 32), *range(512, 1025, 64))
_PREFILL_BUCKETS = (4, 16, 64, 128, 256, 512, 1024)
MOST_ROWS = _DECODE_BUCKETS[-1]
_capturing = threading.Lock()  # CUDA allows a process one capture at a time


class Inputs(NamedTuple):
    """Of one forward pass."""

    vectors: Tensor  # [rows, dim]
    spans: Tensor  # [4, rows]: the first slot and the length of the prefix, and of the source
    path: Tensor  # [rows, any width]
    length: Tensor  # [rows]; 0 for padding


def bucket(rows: int, head: bool = True) -> int:
    return next((size for size in (_DECODE_BUCKETS if head else _PREFILL_BUCKETS) if size >= rows), rows)


class ModelGraphs:
    """Every graph reads the same input buffers and writes the same logits. They hold the addresses of a KV storage."""

    def __init__(self, queue: CudaQueue, depth: int) -> None:
        self._queue, self._depth = queue, depth
        self._inputs: Inputs | None = None
        self._logits: Tensor | None = None
        self.captured: dict[tuple[str, int], Any] = {}
        self.failed = False

    def run(self, forward: Callable[[Inputs, bool], Tensor], inputs: Inputs, head: bool) -> Tensor:
        """Logits, which hold until the next call. Without ``head`` the result means nothing."""
        rows, size = len(inputs.length), bucket(len(inputs.length), head)
        padded, key = self._fill(inputs, size), ("decode" if head else "prefill", size)

        def work() -> None:
            out = forward(padded, head)
            if head:
                if self._logits is None:
                    self._logits = out.new_empty(MOST_ROWS, out.shape[1])
                self._logits[:size] = out

        if key in self.captured:
            self.captured[key].replay()
        elif self.failed:
            work()
        else:
            self._queue.warm_up(work)  # which compiles the kernels, and gives this call its result
            self._capture(key, work)
        return inputs.vectors if self._logits is None or not head else self._logits[:rows]

    def _fill(self, inputs: Inputs, size: int) -> Inputs:
        if self._inputs is None:
            vectors, zeros = inputs.vectors.new_zeros(MOST_ROWS, inputs.vectors.shape[1]), inputs.length.new_zeros
            self._inputs = Inputs(vectors, zeros(4, MOST_ROWS), zeros(MOST_ROWS, self._depth), zeros(MOST_ROWS))
        (vectors, spans, path, length), rows = self._inputs, len(inputs.length)
        vectors[:rows], spans[:, :rows], length[:rows] = inputs.vectors, inputs.spans, inputs.length
        path[:rows, : inputs.path.shape[1]] = inputs.path
        if rows < size:
            spans[:, rows:size].zero_()
            length[rows:size].zero_()
        return Inputs(vectors[:size], spans[:, :size], path[:size], length[:size])

    def _capture(self, key: tuple[str, int], work: Callable[[], None]) -> None:
        try:
            with _capturing, _no_garbage_collection():
                self.captured[key] = self._queue.capture(work, next(iter(self.captured.values()), None))
        except RuntimeError as error:
            self.failed = True
            warnings.warn(f"CUDA graph capture failed, so steps run without graphs: {error}", stacklevel=2)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy another graph, which voids the capture (pytorch/pytorch#161037)."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
