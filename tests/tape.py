"""Stand-ins for CUDA on a CPU: a guard against host reads, and a graph that replays recorded ops."""

import contextlib
import gc
import types
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from neurologic_fast.api.decoder import session_of
from neurologic_fast.common.tensors import leaves, tree_map
from neurologic_fast.runtime.runner import CHUNK_ROWS

aten = torch.ops.aten
# Each of these reads from the device, has a shape that depends on its data, or copies from the host.
FORBIDDEN = {
    aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten._unique2,
    aten.unique_consecutive, aten.unique_dim, aten.bincount, aten.lift_fresh,
}  # fmt: skip


class HostReadError(RuntimeError):
    pass


class Tape(TorchDispatchMode):
    """Runs and records tensor ops and kernel launches. Like a graph, it replays them with no Python in between."""

    def __init__(self, uploads=False):
        super().__init__()
        self.entries, self._forbidden = [], FORBIDDEN - {aten.lift_fresh} if uploads else FORBIDDEN

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        masked = op.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if (
            op.overloadpacket in self._forbidden
            or masked
            or op in (aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor)
        ):
            raise HostReadError(str(op))
        out = op(*args, **(kwargs or {}))
        self.entries.append((op, args, kwargs or {}, out))
        return out

    @contextlib.contextmanager
    def recording(self):
        from neurologic_kernels._triton import common

        run = common.run

        def recorded(*args, **constants):
            with _disable_current_modes():  # the interpreter's own work is on the host
                run(*args, **constants)
            self.entries.append((run, args, constants, None))

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(common, "run", recorded))
            for method in ("tolist", "numpy"):  # these never reach the dispatcher
                stack.enter_context(mock.patch.object(torch.Tensor, method, _guarded(getattr(torch.Tensor, method))))
            stack.enter_context(self)
            yield

    def replay(self):
        for op, args, kwargs, out in self.entries:
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _guarded(method):
    def guarded(tensor, *args, **kwargs):
        if torch._C._len_torch_dispatch_stack() and not isinstance(tensor, OnHost):
            raise HostReadError(method.__name__)
        return method(tensor, *args, **kwargs)

    return guarded


class OnHost(torch.Tensor):
    """What has been read back, and so may be looked at freely."""

    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        with _disable_current_modes():
            return super().__torch_function__(*args, **kwargs)


class Queue:
    """In place of CudaQueue. A graph is the Python that made it, so this serves the torch references too."""

    def __init__(self):
        self.captures = self.replays = self.late_reads = self.blocking_reads = self.copies = 0

    def active(self):
        return contextlib.nullcontext()

    def warm_up(self, work):
        work()

    def capture(self, work, sibling):
        assert not gc.isenabled()
        replay = self.record(work)
        self.captures += 1

        def counted():
            self.replays += 1
            replay()

        return types.SimpleNamespace(replay=counted)

    def record(self, work):
        return work

    def checkpoint(self):
        passes = self.captures + self.replays

        def read(tree):
            if self.captures + self.replays > passes:  # the device would have had work meanwhile
                self.late_reads += 1
            else:
                self.blocking_reads += 1
            self.copies += len(list(leaves(tree)))
            with _disable_current_modes():
                return tree_map(lambda x: x.cpu().as_subclass(OnHost), tree)

        return read


class TapeQueue(Queue):
    """A capture fails if it reads from the device, and replays wrongly whatever Python decided in it."""

    def record(self, work):
        tape = Tape()
        with tape.recording():
            work()
        return tape.replay


def queued(decoder, queue, capture_hooks=True):
    """The decoder, with graphs and late reads as on a GPU. The hook of ``wordy_model`` is safe to capture."""
    session = session_of(decoder)
    if capture_hooks:
        session.model.capturable = lambda: True
    session.engine = session.new_engine(queue)
    session.engine.runner.chunk_rows = CHUNK_ROWS["cuda"]
    return decoder
