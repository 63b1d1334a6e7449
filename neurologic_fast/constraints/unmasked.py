"""Rules about the returned text, where the model writes masks such as [1] in place of kept spans."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .combinators import Wrapper
from .interface import Constraint, Leeway, State, Status
from .spans import Span, restored

_OPEN_MASK = re.compile(rb"\[\d*\Z")


class UnmaskedState(NamedTuple):
    inner: State
    written: bytes = b""
    read: int = 0  # the bytes of the returned text that ``inner`` has had


class Unmasked(Wrapper):
    """``inner`` reads each span in place of its mask."""

    def __init__(self, inner: Constraint, spans: Sequence[Span]) -> None:
        super().__init__(inner)
        self._spans = spans

    def start(self, before: str) -> UnmaskedState:
        return UnmaskedState(self.inner.start(before))

    def advance(
        self, state: UnmaskedState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> UnmaskedState | None:
        written = state.written + data
        text = restored(written.decode(errors="surrogateescape"), self._spans, final=False)
        new = text.encode(errors="surrogateescape")[state.read :]
        inner = self.inner.advance(state.inner, new, token if new == data else None, leeway)
        return None if inner is None else UnmaskedState(inner, written, state.read + len(new))

    def status(self, state: UnmaskedState) -> Status:
        status = self.inner.status(state.inner)
        return status._replace(can_end=False) if _OPEN_MASK.search(state.written[-8:]) else status
