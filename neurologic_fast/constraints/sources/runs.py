"""``span_of`` and ``quotes_from``: automata that die where a text leaves the source."""

import functools
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from ..counts import CountState, Faults
from ..interface import Aim, Copying, Status
from ..lazy.base import DEAD, TEXT_BREAK, LazyAutomaton, LazyState
from ..vocabulary import Vocabulary
from .index import RunIndex, RunNode
from .marks import BEFORE_QUOTE, CLOSERS, OWN_MARKS, SINGLE, WEAK_OPENERS, nests

_MARKS = set("".join([*CLOSERS, *CLOSERS.values(), BEFORE_QUOTE, OWN_MARKS, "0123456789"]))
_OCCURRENCES, _STRETCHES = 3, (1, 4, 16, 64)  # that a completion tries, and the words that it copies in one move
_SURE, _EXPECTED = 16, 64  # characters: of a run that will probably go on, and of a guess
_REMEMBERED = 64
_CLAUSE = re.compile(rf"[^,.;:!?\"”{TEXT_BREAK}]*")


class RunState(NamedTuple):
    """As much of a run as is written."""

    nodes: tuple[RunNode, ...]  # two, if its first letter may have either case. None after the sentence's own mark.
    whole: bool = False
    gap: int = 0  # the white space at its end
    length: int = 0  # without that


class Runs(LazyAutomaton):
    """A text, or each string of JSON, is one run. Its key is a ``RunState``."""

    can_die = True

    def __init__(self, index: RunIndex, start: Hashable = None) -> None:
        self.index, self._empty = index, RunState((index.root,))
        self.next_characters = functools.lru_cache(_REMEMBERED)(self._next_characters)
        super().__init__(start or self._empty)

    def run(self, node: LazyState) -> RunState | None:
        """The one that is open."""
        return node.key

    def closers(self, node: LazyState) -> str:
        return ""

    def kind(self, char: str) -> Hashable:
        known = char in self.index.alphabet or char.swapcase() in self.index.alphabet or char in _MARKS
        return " " if char.isspace() else char if known else (char.isalpha(), char.isalnum())

    def moves(self, node: LazyState) -> Iterable[str]:
        """To the end of a word first. The others may lead to a phrase or a length that is asked for."""
        run = self.run(node)
        return dict.fromkeys(self._stretches(run)) if run else ()

    def _next_characters(self, node: LazyState) -> list[str]:
        """Those that may follow inside a run, with only the usual kinds of white space."""
        run = self.run(node)
        chars = "".join(char for one in (run.nodes if run else ()) for char in self.index.children(one))
        chars += chars.swapcase() + self.closers(node) + OWN_MARKS + " \n\t\r"
        return [char for char in dict.fromkeys(chars) if self.walk(node, char)[1] < DEAD]

    def is_narrow(self, node: LazyState) -> bool:
        return self.run(node) is not None

    def may_begin(self, node: LazyState, carry: bytes) -> bool:
        return any(char.encode().startswith(carry) for char in self.next_characters(node))

    def _step(self, key: RunState, char: str) -> tuple[Hashable, int]:
        after = self._extended(key, char, False)
        return (after, 0) if after else (key, DEAD)

    def _at_end(self, key: RunState) -> int:
        return not key.whole and key != self._empty

    def _extended(self, run: RunState, char: str, quoted: bool) -> RunState | None:
        children = self.index.children
        if char.isspace() and (run.gap or not run.length):
            return run._replace(gap=run.gap + 1) if run.gap < self.index.longest_gap else None
        forms = {" "} if char.isspace() else {char, char.swapcase()} if quoted and not run.length else {char}
        nodes = tuple(children(node)[form] for node in run.nodes for form in sorted(forms) if form in children(node))
        if char.isspace():
            return RunState(nodes, run.whole, 1, run.length) if nodes or run.whole else None
        marked = quoted and char in OWN_MARKS and any(node.ends_word for node in run.nodes)
        whole = marked or any(node.ends_word for node in nodes)
        return RunState(nodes, whole, 0, run.length + 1) if nodes or whole else None

    def _stretches(self, run: RunState) -> Iterator[str]:
        index = self.index
        places = [(node, end) for node in run.nodes for end in index.ends(node, _OCCURRENCES)]
        if not run.length:  # the start of each text has the most room after it
            places = [(index.root, start) for start in index.starts[: 4 * _OCCURRENCES]]
        if not run.whole:
            yield from sorted((index.rest_of_word(end, not node.has_word) for node, end in places), key=len)
        for words in _STRETCHES:
            stretch = re.compile(rf"(?: ?[^ {TEXT_BREAK}]{{1,{_EXPECTED}}}){{1,{words}}}")
            yield from (found[0] for _, end in places if (found := stretch.match(index.text, end)))


class _Quoting(NamedTuple):
    opener: str = ""  # of the quote that is open
    run: RunState | None = None
    nested: int = 0  # the quotes that are open inside it
    held: str = ""  # a mark that the next character shows to be a quotation mark, or something else
    last: str = " "  # " " after white space or its like, "0" after a digit, and else "a"


class Quotes(Runs):
    """Each quotation is a run. docs/sources.md says what opens and closes one."""

    def __init__(self, index: RunIndex) -> None:
        super().__init__(index, _Quoting())

    def run(self, node: LazyState) -> RunState | None:
        return node.key.run

    def closers(self, node: LazyState) -> str:
        return CLOSERS[node.key.opener] if node.key.run else ""

    def moves(self, node: LazyState) -> Iterable[str]:
        key, closer = node.key, self.closers(node)[:1]
        if not key.run:
            return ()
        ends = [*self.closers(node)] if key.run.whole or key.nested else []
        return [*ends, *(text + closer for text in self._stretches(key.run)), *self._stretches(key.run)]

    def _step(self, key: _Quoting, char: str) -> tuple[Hashable, int]:  # type: ignore[override]
        after = self._inside(key, char) if key.run else self._outside(key, char)
        return (after, 0) if after else (key, DEAD)

    def _at_end(self, key: _Quoting) -> int:  # type: ignore[override]
        return bool(key.run) and not (key.held and key.run and key.run.whole)

    def _outside(self, key: _Quoting, char: str) -> _Quoting | None:
        if key.held and char.isalpha():
            return self._inside(_Quoting(key.held, self._empty), char)
        if char in WEAK_OPENERS:
            return _Quoting(held=char if key.last == " " else "", last="a")
        if char in CLOSERS and not (key.last == "0" and char in '"”'):  # those are inches
            return _Quoting(char, self._empty, last="a") if self.index.starts else None
        return _Quoting(last=_kind_before(char))

    def _inside(self, key: _Quoting, char: str) -> _Quoting | None:
        assert key.run
        run: RunState | None = key.run
        nested = key.nested
        if key.held and not char.isalnum():
            return self._outside(_Quoting(last="a"), char) if key.run.whole else None
        if key.held:
            run = self._extended(key.run, key.held, True)
        elif key.opener in SINGLE and char in CLOSERS[key.opener]:
            return key._replace(held=char) if key.run.whole or self._extended(key.run, char, True) else None
        elif nests(key.opener, char, key.last == " "):
            nested += 1
        elif char in CLOSERS[key.opener] and not nested:
            return _Quoting(last="a") if key.run.whole else None
        elif char in CLOSERS[key.opener]:
            nested -= 1
        run = run and self._extended(run, char, True)
        return run and _Quoting(key.opener, run, nested, "", " " if char.isspace() or char == "(" else "a")


class Copied(Faults):
    """With ``required``, an empty text will not do."""

    automaton: Runs

    def __init__(self, vocabulary: Vocabulary, automaton: Runs, required: bool = False) -> None:
        super().__init__(vocabulary, automaton)
        self._required = required

    def status(self, state: CountState) -> Status:
        automaton, run = self.automaton, self.automaton.run(state.node)
        copying = (Copying(automaton, state.node, run.length),) if run else ()
        return Status(self._can_end(state), missing=int(self._required and not (run and run.length)), copying=copying)

    def suggest(self, state: CountState, thorough: bool) -> Iterable[bytes]:
        if state.carry or state.node.at_end:
            return super().suggest(state, thorough)
        return map(str.encode, self.automaton.moves(state.node))

    def distance(self, state: CountState, aim: Aim) -> int:
        return super().distance(state, aim) + 4 * self.status(state).missing

    def expected(self, state: CountState) -> bytes:
        """The rest of the source's clause."""
        index, run = self.automaton.index, self.automaton.run(state.node)
        ends = [end for node in run.nodes for end in index.ends(node, 2)] if run and run.length >= _SURE else []
        found = _CLAUSE.match(index.text, ends[0], ends[0] + _EXPECTED) if len(ends) == 1 else None
        text = (found[0].rpartition(" ")[0] if len(found[0]) == _EXPECTED else found[0]) if found else ""
        return text.encode().removeprefix(state.carry)


def _kind_before(char: str) -> str:
    return " " if char.isspace() or char in BEFORE_QUOTE else "0" if "0" <= char <= "9" else "a"
