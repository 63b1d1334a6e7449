"""The model's forward pass as CUDA graphs, one for each phase and bucket of rows."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from neurologic_kernels.forward import PATH

from .cuda import CudaQueue
from .families import Family
from .rows import Rows

# Up to 128 rows the pass waits for the weights, and from 256 on its time grows with the rows.
_DECODE_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, *range(160, 512, 32), *range(512, 1025, 64))
_PREFILL_BUCKETS = (4, 16, 64, 128, 256, 512, 1024)
MAX_ROWS = _DECODE_BUCKETS[-1]
_BUDGET_SHARE = 4  # the graphs may take one part in so many of the memory budget
# From above, for one row of a pass: its activations in hidden sizes, and the copies of its logits.
_ACTIVATIONS, _LOGITS = 48, 3
_capturing = threading.Lock()  # CUDA allows a process one capture at a time


class Phase(NamedTuple):
    """What makes one forward pass other work than another of as many rows. The defaults are those of a prefill."""

    head: bool = False  # it gives logits
    independent: bool = False  # these two are as in Context
    shares: bool = False
    soft: bool = False  # it takes embeddings


def bucket(rows: int, decode: bool = True) -> int:
    return next((size for size in (_DECODE_BUCKETS if decode else _PREFILL_BUCKETS) if size >= rows), rows)


def _row_bytes(model: Family, depth: int) -> int:
    values = _ACTIVATIONS * model.embedding.weight.shape[1] + _LOGITS * model.vocab
    return values * model.dtype.itemsize + 8 * (PATH + depth)


class ModelGraphs:
    """Every graph reads the same input buffers and writes the same logits. They hold the addresses of a KV storage.

    ``nbytes`` estimates their memory. A small ``budget`` leaves the larger buckets without a graph.
    """

    def __init__(self, queue: CudaQueue, depth: int, model: Family, budget: int) -> None:
        self._queue, self._depth, self._model = queue, depth, model
        each = _row_bytes(model, depth)
        self._max_rows = max((size for size in _DECODE_BUCKETS if size * each * _BUDGET_SHARE <= budget), default=0)
        self.nbytes = self._max_rows * each
        self._table: Tensor | None = None
        self._vectors: Tensor | None = None
        self._logits: Tensor | None = None
        self.captured: dict[tuple[Phase, int], Any] = {}
        self.failed = False

    def serves(self, rows: int, phase: Phase, columns: int = 0) -> bool:
        """Whether such a pass goes through ``run``. The table of a prompt that is scored may have too many columns."""
        fits = bucket(rows, phase.independent) <= self._max_rows and columns <= PATH + self._depth
        return fits and not self.failed and self._model.capturable()

    def missing(self, phase: Phase) -> list[int]:
        """The buckets without a graph yet. The largest comes first, so that the others can use its memory."""
        sizes = reversed(_DECODE_BUCKETS if phase.independent else _PREFILL_BUCKETS)
        return [size for size in sizes if self.serves(size, phase) and (phase, size) not in self.captured]

    def run(self, forward: Callable[[Tensor, Tensor | None, Phase], Tensor], rows: Rows, phase: Phase) -> Tensor:
        """Logits, which hold until the next call. Without a head the result means nothing."""
        size = bucket(len(rows.places), phase.independent)
        (table, vectors), key = self._fill(rows, size), (phase, size)

        def work() -> None:
            out = forward(table, vectors, phase)
            if phase.head:
                if self._logits is None:  # with rows that start at a multiple of 64, for wide loads
                    self._logits = out.new_empty(self._max_rows, -(-out.shape[1] // 64) * 64)[:, : out.shape[1]]
                self._logits[:size] = out

        if key in self.captured:
            self.captured[key].replay()
        else:
            self._queue.warm_up(work)  # which compiles the kernels, and gives this call its result
            self._capture(key, work)
        return table if self._logits is None or not phase.head else self._logits[: len(rows.places)]

    def _fill(self, rows: Rows, size: int) -> tuple[Tensor, Tensor | None]:
        count, width = rows.table.shape
        if self._table is None:
            self._table = rows.table.new_zeros(self._max_rows, PATH + self._depth)
        self._table[:count, :width] = rows.table
        if count < size:
            self._table[count:size, :PATH].zero_()
        if rows.vectors is None:
            return self._table[:size], None
        if self._vectors is None:
            self._vectors = rows.vectors.new_zeros(self._max_rows, rows.vectors.shape[1])
        self._vectors[:count] = rows.vectors
        return self._table[:size], self._vectors[:size]

    def _capture(self, key: tuple[Phase, int], work: Callable[[], None]) -> None:
        try:
            with _capturing, _no_garbage_collection():
                self.captured[key] = self._queue.capture(work, next(iter(self.captured.values()), None))
        except RuntimeError as error:
            # Destroying one graph frees the cuBLAS workspace that its siblings point to (pytorch/pytorch#193402).
            self.captured.clear()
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
