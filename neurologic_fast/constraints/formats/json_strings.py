"""Phrases, bans and counts inside JSON, where they are about the values of strings."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..combinators import merged
from ..interface import BREAK, Aim, Constraint, Leeway, Likeliest, State, Status
from .grammar import GrammarState
from .json_scanner import JsonPlace, escaped
from .json_text import JsonText


class JsonState(NamedTuple):
    text: GrammarState
    values: State


class InJsonStrings(Constraint):
    """``values`` reads the strings' values, one after another. ``keys`` reads each key of the model's own."""

    def __init__(self, text: JsonText, values: Constraint, keys: Constraint | None) -> None:
        self._text, self._values, self._keys, self.vocabulary = text, values, keys, text.vocabulary

    def start(self, before: str) -> JsonState:
        return JsonState(self._text.start(""), self._values.start(""))

    def advance(
        self, state: JsonState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> JsonState | None:
        if not (scanned := self._text.scanned(state.text, data, leeway)):
            return None
        text, scan = scanned
        if self._keys and not (all(map(self._is_legal_key, scan.keys)) and self._is_legal_key(scan.place.name, leeway)):
            return None
        values = self._values.advance(state.values, scan.values, token if scan.values == data else None, leeway)
        if values is None or escape_endings(scan.place, self._values, values) == []:
            return None
        return JsonState(text, values)

    def status(self, state: JsonState) -> Status:
        values = self._values.status(state.values)
        if state.text.place.key or not state.text.place.inside:
            values = values._replace(copying=(), numerals=())
        return merged([self._text.status(state.text), values])

    def mask(self, state: JsonState) -> np.ndarray:
        place, mask = state.text.place, self._text.mask(state.text)
        # The inner constraints would not read these tokens as they stand.
        doubtful = mask & self.vocabulary.matching(r'["\\]')
        if place.in_value:
            mask &= self._values.mask(state.values)
        elif place.inside and place.held:
            doubtful = mask.copy()
        elif place.inside and self._keys:
            key = self._keys.advance(self._keys.start(""), place.name, None, Leeway.PENDING)
            doubtful |= mask if key is None else mask & ~self._keys.mask(key)
        return self.tried(state, mask, doubtful)

    def suggest(self, state: JsonState, thorough: bool) -> Iterable[bytes]:
        place, status = state.text.place, self._values.status(state.values)
        yield from escape_endings(place, self._values, state.values) or ()
        if place.in_value:
            yield from map(escaped, self._values.suggest(state.values, thorough))
        elif thorough or status.missing:
            yield self._text.way_to_text(state.text)
        yield from self._text.suggest(state.text, thorough)

    def distance(self, state: JsonState, aim: Aim) -> int:
        inner = self._values.distance(state.values, aim)
        return self._text.distance(state.text, aim) + inner + 4 * (inner > 0 and not state.text.place.in_value)

    def expected(self, state: JsonState) -> bytes:
        if state.text.place.in_value:
            return escaped(self._values.expected(state.values))
        return self._text.expected(state.text)

    def candidates(self, state: JsonState, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        return self._values.candidates(state.values, likeliest) if state.text.place.in_value else ((), ())

    def blame(self, state: JsonState, pieces: Sequence[bytes]) -> int | None:
        if not self._text.advance(state.text, pieces[-1]):
            return self._text.blame(state.text, pieces)
        if state.text.place.in_value:
            return self._values.blame(state.values, pieces)
        return None if self.advance(state, pieces[-1]) else 0

    def _is_legal_key(self, name: bytes, leeway: Leeway | None = None) -> bool:
        """With a ``leeway``, it is the start of one."""
        assert self._keys
        whole, named = leeway is None, self._text.schema.named_keys
        if name in named or not name:
            return True
        if self._keys.advance(self._keys.start(""), name + BREAK * whole, None, leeway or Leeway.NONE) is not None:
            return True
        return not whole and any(key.startswith(name) for key in named)


def escape_endings(place: JsonPlace, values: Constraint, state: State) -> list[bytes] | None:
    """Inside an escape in a span or a quote: the ways to end it as a character that may follow. Elsewhere None."""
    copying = values.status(state).copying if place.inside and place.held and not place.key else ()
    if not copying:
        return None
    chars, held = copying[0].automaton.next_characters(copying[0].node), place.held.lower()
    forms = (form for char in chars for form in _escapes(char))
    return [form[len(held) :] for form in forms if form.startswith(held)]


def _escapes(char: str) -> list[bytes]:
    units = char.encode("utf-16-be").hex(" ", 2).split()
    return [b"\\/" if char == "/" else escaped(char.encode()), "".join(f"\\u{unit}" for unit in units).encode()]
