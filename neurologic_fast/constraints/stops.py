"""The outermost constraint of a program with host rules: what is about the output's tokens, and about no one rule."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .combinators import Wrapper
from .interface import Constraint, Leeway, State, Status


class OutputState(NamedTuple):
    inner: State
    fresh: bool  # the next token's leading space is no part of the text
    tail: bytes = b""  # as much as a stop string could have begun in
    stopped: bool = False


class Stops(Wrapper):
    """A stop string waits until ``inner`` is satisfied. Like ``junk``, it is legal before that inside a wanted phrase.

    It suggests the ``wanted_words`` while something is missing, and ``any_words`` to a thorough completion.
    """

    def __init__(
        self, inner: Constraint, stops: Sequence[str], junk: str | None, wanted_words: list[str], any_words: list[str]
    ) -> None:
        super().__init__(inner)
        self._stops = [stop.encode() for stop in stops]
        self._longest = max(map(len, self._stops), default=0)
        self._junk = junk and re.compile(junk)
        self._wanted_words, self._any_words = wanted_words, any_words

    def start(self, before: str) -> OutputState:
        return OutputState(self.inner.start(before), self.vocabulary.drops_first_space and not before)

    def advance(
        self, state: OutputState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> OutputState | None:
        data = data.removeprefix(b" ") if state.fresh else data
        if (inner := self.inner.advance(state.inner, data, token, leeway)) is None:
            return None
        if not leeway and self._junk and self._is_junk(data) and not self.inner.status(inner).guided:
            return None
        if not self._stops:
            return OutputState(inner, False)
        text, stopped = state.tail + data, False
        if any(stop in text[-(len(data) + len(stop) - 1) :] for stop in self._stops):
            status = self.inner.status(inner)
            stopped = status.satisfied
            if not (stopped or status.guided or leeway is Leeway.FORCED):
                return None
        return OutputState(inner, False, text[-self._longest :], stopped)

    def status(self, state: OutputState) -> Status:
        status = self.inner.status(state.inner)
        return status._replace(stopped=True) if state.stopped else status

    def mask(self, state: OutputState) -> np.ndarray:
        vocabulary, mask = self.vocabulary, self.inner.mask(state.inner)
        doubtful = np.zeros_like(mask)
        if self._junk:
            doubtful |= vocabulary.matching(self._junk.pattern)
        for stop in self._stops:
            doubtful[vocabulary.holding(stop)] = True
            for rest in (stop[at:] for at in range(1, len(stop)) if state.tail.endswith(stop[:at])):
                doubtful[vocabulary.starting(rest)] = True
        doubtful &= mask
        if state.fresh:
            doubtful |= vocabulary.matching("^ ")
        return self.tried(state, mask, doubtful)

    def suggest(self, state: OutputState, thorough: bool) -> Iterable[bytes]:
        yield from self.inner.suggest(state.inner, thorough)
        words = self._wanted_words if self._wanted_words and self.status(state).missing else []
        for word in words + self._any_words if thorough else words:
            yield from (b" " + word.encode(), word.encode())

    def dense(self) -> Constraint | None:
        return self.inner.dense()

    def _is_junk(self, data: bytes) -> bool:
        return bool(self._junk and self._junk.search(data.decode(errors="ignore")))
