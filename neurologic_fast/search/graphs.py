"""Run the parts of a step as CUDA graphs."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..profiling import Meter
from ..tensors import Tree, assign, each


class Eager:
    def run(self, name: Hashable, part: Callable[[], Tree]) -> Tree:
        return part()


class CudaRecorder:
    """The calls into CUDA, apart so that tests can stand in for them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # graphs keep nothing in it between replays, so they can share it

    def warm_up(self, part: Callable[[], None]) -> None:
        """On the stream that will capture, since cuBLAS sets up a workspace for each."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            part()
        self._stream.synchronize()

    def capture(self, part: Callable[[], None]) -> Callable[[], None]:
        """Record ``part`` without running it."""
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the caller's stream even if a failed capture skips the inner one's exit.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            part()
        return graph.replay


class Graphs(Eager):
    """A part runs eagerly the first time, which compiles its kernels, is captured the second, and then replayed.

    A part may read only tensors that outlive it: the search's state and what other parts have returned. Its own
    results are copied into tensors that stay, and these are what ``run`` returns.
    """

    def __init__(self, recorder: CudaRecorder, meter: Meter, on_failure: Callable[[Exception], None]) -> None:
        self._recorder, self._meter, self._on_failure = recorder, meter, on_failure
        self._results: dict[Hashable, Any] = {}
        self._replays: dict[Hashable, tuple[Callable[[], None], int]] = {}
        self._failed = False

    def run(self, name: Hashable, part: Callable[[], Tree]) -> Tree:
        def first() -> None:
            self._results[name] = each(lambda x: x.clone(memory_format=torch.contiguous_format), part())

        def again() -> None:
            assign(self._results[name], part())

        if name not in self._results:
            self._recorder.warm_up(first)
            return self._results[name]
        if name not in self._replays and not self._failed:
            self._capture(name, again)
        replay, rows = self._replays.get(name, (again, 0))
        replay()
        self._meter.profile.rows += rows
        return self._results[name]

    def _capture(self, name: Hashable, part: Callable[[], None]) -> None:
        profile, before = self._meter.profile, self._meter.profile.rows
        try:
            self._replays[name] = self._recorder.capture(part), profile.rows - before
        except RuntimeError as error:
            self._failed = True
            self._on_failure(error)
            warnings.warn(f"CUDA graph capture failed, so steps run without graphs: {error}", stacklevel=2)
        finally:
            profile.rows = before
