"""The calls into CUDA, apart so that tests can stand in for them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..common.tensors import Tree, tree_map

Read = Callable[[Tree], Tree]  # copies tensors to the host


def to_host(tree: Tree) -> Tree:
    """It waits for all the work that the device has queued."""
    return tree_map(Tensor.cpu, tree)


class CudaQueue:
    """The stream that an engine queues its work on, and a second one for captures and late reads."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._main, self._side = torch.cuda.current_stream(device), torch.cuda.Stream(device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Any thread may run a step, and each may have another current stream."""
        callers = torch.cuda.current_stream(self._device)
        if callers != self._main:
            self._main.wait_stream(callers)
        with torch.cuda.stream(self._main):
            yield

    def warm_up(self, work: Callable[[], None]) -> None:
        """On the stream that will capture, since cuBLAS sets up a workspace for each."""
        self._side.wait_stream(self._main)
        try:
            with torch.cuda.stream(self._side):
                work()
        finally:
            self._side.synchronize()

    def capture(self, work: Callable[[], None], sibling: Any) -> Any:
        """Record ``work`` without running it. Graphs keep nothing between replays, so they share their memory."""
        graph, pool = torch.cuda.CUDAGraph(), sibling and sibling.pool()
        # The outer context restores the caller's stream even if a failed capture skips the inner one's exit.
        with (
            torch.cuda.stream(self._side),
            torch.cuda.graph(graph, pool=pool, stream=self._side, capture_error_mode="thread_local"),
        ):
            work()
        return graph

    def checkpoint(self) -> Read[Any]:
        """A way to read what has been computed so far, which does not wait for the work queued after this call."""
        event = self._main.record_event()

        def read(tree: Tree) -> Tree:
            with torch.cuda.stream(self._side):
                self._side.wait_event(event)
                copies = tree_map(lambda x: x.to("cpu", non_blocking=True), tree)  # into pinned memory
            self._side.synchronize()
            return copies

        return read
