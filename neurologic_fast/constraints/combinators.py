"""Constraints made of others."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .interface import Aim, Constraint, Leeway, Likeliest, State, Status

_STEERED = 4  # parts whose candidates are offered at one time
_SUGGESTING = 8  # and whose suggestions are, or a completion would cost the square of the parts
_COMBINERS: list[tuple[Callable[..., Any], str]] = [
    (all, "can_end closed has_ending in_text"),
    (any, "stopped guided"),
    (sum, "missing letters need bias"),
    (max, "forced partial prospect spent"),
    (b"".join, "met"),
    (lambda column: sum(column, ()), "copying numerals"),
]
_COMBINED = {field: combine for combine, fields in _COMBINERS for field in fields.split()}


class AllOf(Constraint):
    """Its state is a tuple of its parts' states."""

    def __init__(self, parts: Sequence[Constraint]) -> None:
        self.parts, self.vocabulary = parts, parts[0].vocabulary

    def start(self, before: str) -> State:
        return tuple(part.start(before) for part in self.parts)

    def advance(self, state: State, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> State:
        states = []
        for part, own in zip(self.parts, state, strict=True):
            if (after := part.advance(own, data, token, leeway)) is None:
                return None
            states.append(after)
        return tuple(states)

    def status(self, state: State) -> Status:
        return merged([part.status(own) for part, own in zip(self.parts, state, strict=True)])

    def mask(self, state: State) -> np.ndarray:
        masks = (part.mask(own) for part, own in zip(self.parts, state, strict=True))
        return functools.reduce(np.logical_and, masks)

    def suggest(self, state: State, thorough: bool) -> Iterable[bytes]:
        lists = (list(part.suggest(own, thorough)) for part, own in zip(self.parts, state, strict=True))
        return itertools.chain(*itertools.islice(filter(None, lists), _SUGGESTING))

    def distance(self, state: State, aim: Aim) -> int:
        return sum(part.distance(own, aim) for part, own in zip(self.parts, state, strict=True))

    def expected(self, state: State) -> bytes:
        return max((part.expected(own) for part, own in zip(self.parts, state, strict=True)), key=len, default=b"")

    def candidates(self, state: State, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        pairs = (part.candidates(own, likeliest) for part, own in zip(self.parts, state, strict=True))
        offered = list(itertools.islice(filter(any, pairs), _STEERED))
        return [token for starts, _ in offered for token in starts], [token for _, more in offered for token in more]

    def blame(self, state: State, pieces: Sequence[bytes]) -> int | None:
        blamed = (part.blame(own, pieces) for part, own in zip(self.parts, state, strict=True))
        return max((count for count in blamed if count is not None), default=None)

    def dense(self) -> Constraint | None:
        return next(filter(None, (part.dense() for part in self.parts)), None)


def all_of(parts: Sequence[Constraint]) -> Constraint:
    return parts[0] if len(parts) == 1 else AllOf(parts)


def merged(statuses: Sequence[Status]) -> Status:
    columns = zip(Status._fields, zip(*statuses, strict=True), strict=True)
    return Status._make([_COMBINED[name](column) for name, column in columns])


class AnyOf(AllOf):
    """A clause with a negation. A part that is broken for good has the state None."""

    def advance(self, state: State, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> State:
        if not any(part.advance(own, data, token, leeway) for part, own in self._alive(state)):
            return None
        parts = zip(self.parts, state, strict=True)
        return tuple(own and part.advance(own, data, token, Leeway.PENDING) for part, own in parts)

    def status(self, state: State) -> Status:
        statuses = [part.status(own) for part, own in self._alive(state)]
        holds = any(status.satisfied for status in statuses)
        return Status(any(status.can_end for status in statuses), missing=int(not holds))

    def mask(self, state: State) -> np.ndarray:
        return functools.reduce(np.logical_or, (part.mask(own) for part, own in self._alive(state)))

    def suggest(self, state: State, thorough: bool) -> Iterable[bytes]:
        return [text for part, own in self._alive(state) for text in part.suggest(own, thorough)]

    def distance(self, state: State, aim: Aim) -> int:
        return min(part.distance(own, aim) for part, own in self._alive(state))

    def candidates(self, state: State, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        return (), ()

    def blame(self, state: State, pieces: Sequence[bytes]) -> int | None:
        part, own = self._alive(state)[0]
        return None if self.advance(state, pieces[-1]) else part.blame(own, pieces)

    def _alive(self, state: State) -> list[tuple[Constraint, State]]:
        return [(part, own) for part, own in zip(self.parts, state, strict=True) if own]


class InOrder(AllOf):
    """Clauses that are to be met in their order. Each is a part, and for the tensors' part one of its goals."""

    def __init__(self, parts: Sequence[Constraint], clauses: Sequence[tuple[int, int | None]]) -> None:
        super().__init__(parts)
        self._clauses = clauses

    def advance(self, state: State, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> State:
        if (after := super().advance(state, data, token, leeway)) is None:
            return None
        was, now = self._met(state), self._met(after)
        early = any(now[at] and not was[at] and not (was[at - 1] and now[at - 1]) for at in range(1, len(now)))
        return None if early else after

    def mask(self, state: State) -> np.ndarray:
        mask = super().mask(state)
        return mask if all(self._met(state)) else self.tried(state, mask, mask.copy())

    def _met(self, state: State) -> list[bool]:
        statuses = ((self.parts[at].status(state[at]), goal) for at, goal in self._clauses)
        return [not status.missing if goal is None else bool(status.met[goal]) for status, goal in statuses]


class Wrapper(Constraint):
    """It passes all on to ``inner``. A subclass changes what that reads, and may keep more in its state."""

    def __init__(self, inner: Constraint) -> None:
        self.inner, self.vocabulary = inner, inner.vocabulary

    def inner_state(self, state: State) -> State:
        return state.inner

    def status(self, state: State) -> Status:
        return self.inner.status(self.inner_state(state))

    def suggest(self, state: State, thorough: bool) -> Iterable[bytes]:
        return self.inner.suggest(self.inner_state(state), thorough)

    def distance(self, state: State, aim: Aim) -> int:
        return self.inner.distance(self.inner_state(state), aim)

    def expected(self, state: State) -> bytes:
        return self.inner.expected(self.inner_state(state))

    def candidates(self, state: State, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        return self.inner.candidates(self.inner_state(state), likeliest)

    def blame(self, state: State, pieces: Sequence[bytes]) -> int | None:
        return self.inner.blame(self.inner_state(state), pieces)


class Recased(Wrapper):
    """Where the bans leave one case, the model still reads and writes its usual case, and the output gets the other.

    A small model that reads its own capitals soon loses its way. Its mask has only tokens that need no change.
    """

    def __init__(self, inner: Constraint, case: Callable[[str], str]) -> None:
        super().__init__(inner)
        self._case, self._respelled = case, dict[int, tuple[int, ...]]()

    def respell(self, token: int) -> tuple[int, ...]:
        if token not in self._respelled:
            piece = self.vocabulary.pieces[token] if token < len(self.vocabulary) else b""
            changed = self._recased(piece)
            self._respelled[token] = (changed != piece and self.vocabulary.spell_bytes(changed)) or (token,)
        return self._respelled[token]

    def inner_state(self, state: State) -> State:
        return state

    def start(self, before: str) -> State:
        return self.inner.start(before)

    def advance(self, state: State, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> State:
        if token is None:
            return self.inner.advance(state, self._recased(data), None, leeway)
        *firsts, last = self.respell(token)
        for own in firsts:
            if (state := self.inner.advance(state, self.vocabulary.pieces[own], own, Leeway.PENDING)) is None:
                return None
        return self.inner.advance(state, self.vocabulary.pieces[last], last, leeway)

    def mask(self, state: State) -> np.ndarray:
        return self.inner.mask(state)

    def blame(self, state: State, pieces: Sequence[bytes]) -> int | None:
        return self.inner.blame(state, list(map(self._recased, pieces)))

    def _recased(self, data: bytes) -> bytes:
        return self._case(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
