"""Count what a step launches outside the model: Triton kernels, and torch ops that are no views."""

import contextlib
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.engine.request import Request


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        aliases = any(value.alias_info and not value.alias_info.is_write for value in op._schema.returns)
        # Some ops, such as reshape, give a view where they can and a copy elsewhere.
        if not aliases or any(_memory(one) != _memory(args[0]) for one in (out if isinstance(out, list) else [out])):
            self.names.append(str(op))
        return out


def _memory(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()


def launches_by_step(decoder: Decoder, request: dict[str, Any] | Request, steps: int, streams: int = 0) -> list[int]:
    """For the first steps of a request, or of so many ``streams`` of it. Allocations count, and its preparation."""
    session, counter, counts = session_of(decoder), _Counter(), list[int]()

    def uncounted(work: Any, name: str | None = None) -> Any:
        def run(*args: Any, **options: Any) -> Any:
            with _disable_current_modes():
                known = len(counter.names)
                out = work(*args, **options)
                counter.names[known:] = [name] if name else []
                return out

        return run

    patches: list[Any] = [mock.patch.object(session.model, "run", uncounted(session.model.run))]
    if session.backend == "triton":
        from neurologic_kernels._triton import common

        patches.append(mock.patch.object(common, "run", uncounted(common.run, "kernel")))
    parsed = session.parse({}, request) if isinstance(request, dict) else request
    handles = [session.engine.add(parsed, stream=bool(streams)) for _ in range(streams or 1)]
    with contextlib.ExitStack() as stack:
        for context in (*patches, counter):
            stack.enter_context(context)
        while len(counts) < steps and all(handle.outcome is None for handle in handles):
            counter.names.clear()
            session.engine.step()
            counts.append(len(counter.names))
    for handle in handles:
        session.engine.abort(handle.id)
        if handle.outcome:
            handle.result()
    session.engine.release()
    return counts
