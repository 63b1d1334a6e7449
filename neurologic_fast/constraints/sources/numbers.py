"""``numbers_from``: an automaton that dies at the first digit after which a number cannot be one of the source's."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..counts import CountState, Faults
from ..interface import Status
from ..lazy.base import DEAD, LazyAutomaton, LazyState
from ..vocabulary import Vocabulary
from .numerals import Numerals

_ITEM = re.compile(r"[1-9]\d{0,5}")
_LINE_MARKUP, _BEFORE_POINT = " \t#*>-(", "([$€£"


class _Number(NamedTuple):
    written: str = ""  # with a point or a comma that may turn out to be the sentence's
    opens_line: bool = True  # only markup stands before it
    items: int = 0  # the highest number that an item of a list has had
    may_point: bool = True  # a point here would begin a number, as in .5


class SourceNumbers(LazyAutomaton):
    can_die = True

    def __init__(self, numerals: Numerals) -> None:
        self._numerals = numerals
        super().__init__(_Number())

    def start(self, before: str) -> LazyState:
        return self.root if before in ("", "\n") else self.node(_Number(opens_line=False))

    def kind(self, char: str) -> Hashable:
        return char if char.isdecimal() or char in ".,)\n" + _LINE_MARKUP + _BEFORE_POINT else char.isspace()

    def moves(self, node: LazyState) -> Iterable[str]:
        rests = self._numerals.rests(node.key.written)
        return [*rests, ". ", " "] if self._is_numbering(node.key, node.key.written.removesuffix(".")) else rests

    def is_narrow(self, node: LazyState) -> bool:
        return bool(node.at_end) and self._numerals.is_ascii

    def may_begin(self, node: LazyState, carry: bytes) -> bool:
        return False

    def _step(self, key: _Number, char: str) -> tuple[Hashable, int]:
        written = key.written
        if char.isdecimal() or (char in ".," and written[-1:].isdecimal()):
            written = ("0." if written == "." else written) + (char if char in ".," else str(int(char)))
            viable = self._numerals.has(written.rstrip(".,")) or bool(self._numerals.rests(written))
            viable = viable or self._is_numbering(key, written.removesuffix("."))
            return (key._replace(written=written), 0) if viable else (key, DEAD)
        item = written if char == ")" else written[:-1] if written.endswith(".") and char in " *" else ""
        if self._is_numbering(key, item):
            return _Number("", False, max(key.items, int(item)), char == " "), 0
        if self._at_end(key):
            return key, DEAD
        if char == "." and key.may_point and not written:
            return _Number(".", False, key.items, False), 0
        opens_line = char == "\n" or (key.opens_line and not written and char in _LINE_MARKUP)
        return _Number("", opens_line, key.items, char.isspace() or char in _BEFORE_POINT), 0

    def _at_end(self, key: _Number) -> int:
        return bool(number := key.written.rstrip(".,")) and not self._numerals.has(number)

    def _is_numbering(self, key: _Number, digits: str) -> bool:
        """A list counts up from 1, or the 2500 of "2500. That is the price" would pass."""
        return key.opens_line and bool(_ITEM.fullmatch(digits)) and int(digits) <= key.items + 1


class NumbersFrom(Faults):
    def __init__(self, vocabulary: Vocabulary, numerals: Numerals) -> None:
        super().__init__(vocabulary, SourceNumbers(numerals))
        self._numerals = numerals

    def status(self, state: CountState) -> Status:
        return Status(self._can_end(state), numerals=(self._numerals,))
