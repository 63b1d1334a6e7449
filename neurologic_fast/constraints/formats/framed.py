"""A value inside a longer text, such as a call's arguments. The model's tokens need not end where the value does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..combinators import Wrapper
from ..interface import Constraint, Leeway, State, Status


class FramedState(NamedTuple):
    inner: State
    fresh: bool = False  # a space may come before the value
    left: bool = False  # a text that follows the value has begun


class Framed(Wrapper):
    """It stops with the first token that goes on into one of the ``following`` texts."""

    def __init__(self, inner: Constraint, following: Sequence[str]) -> None:
        super().__init__(inner)
        self._following = [text.encode() for text in following]

    def start(self, before: str) -> FramedState:
        return FramedState(self.inner.start(before), fresh=True)

    def advance(
        self, state: FramedState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> FramedState | None:
        if state.left:
            return None
        if state.fresh and data.startswith(b" "):
            data, token = data[1:], None
        if (inner := self.inner.advance(state.inner, data, token, leeway) if data else state.inner) is not None:
            return FramedState(inner)
        for cut in range(len(data)):
            if any(text.startswith(data[cut:]) for text in self._following):
                inner = self.inner.advance(state.inner, data[:cut]) if cut else state.inner
                if inner is not None and self.inner.status(inner).satisfied:
                    return FramedState(inner, left=True)
        return None

    def status(self, state: FramedState) -> Status:
        status = self.inner.status(state.inner)
        return status._replace(stopped=True) if state.left else status

    def mask(self, state: FramedState) -> np.ndarray:
        """It lacks the tokens that cross an end of the value."""
        mask = self.inner.mask(state.inner) & (not state.left)
        if not state.left and self.inner.status(state.inner).satisfied:
            starts = (
                self.vocabulary.spell_bytes(text[:size]) for text in self._following for size in range(1, len(text) + 1)
            )
            mask[[tokens[0] for tokens in starts if tokens and len(tokens) == 1]] = True
        return mask

    def suggest(self, state: FramedState, thorough: bool) -> Iterable[bytes]:
        return () if state.left else self.inner.suggest(state.inner, thorough)
