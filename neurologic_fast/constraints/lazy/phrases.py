"""Counts phrases of any kind, where they do not overlap."""

import functools
from collections.abc import Hashable, Iterable, Sequence

from neurologic_kernels.trie import BEFORE

from ..automaton import Entry, Positions
from ..formula import Pattern, Phrase, Regex
from ..phrases import MatchRules, forms
from ..symbols import aliases, left_context, symbols
from .base import Alternation, LazyAutomaton, LazyState
from .nfa import Nfa
from .regex import RegexAutomaton


def counter(phrases: Sequence[Phrase], rules: MatchRules) -> LazyAutomaton:
    """Under the rules of a ban, a doubtful match counts; under the others it does not."""
    parts: list[LazyAutomaton] = [RegexAutomaton(nfa_of(one.text)) for one in phrases if isinstance(one, Regex)]
    if others := tuple(one for one in phrases if not isinstance(one, Regex)):
        parts.append(PhraseAutomaton(others, rules))
    return parts[0] if len(parts) == 1 else Alternation(parts, apart=not rules.ban)


nfa_of = functools.lru_cache(64)(Nfa)


class PhraseAutomaton(LazyAutomaton):
    """Its key is a set of the positions of a Glushkov automaton."""

    bans_early = True

    def __init__(self, phrases: tuple[Phrase, ...], rules: MatchRules) -> None:
        found = [(form.symbols, at) for at, phrase in enumerate(phrases) for form in forms(phrase, rules)]
        self._positions = Positions(found, [Entry(phrase, counted=True) for phrase in phrases], aliases(rules.ban))
        self._phrases, self._normalization = phrases, rules.normalization
        self._farthest = max(1, min(len(data) for data, _ in found) - 1)  # a boundary alone is no start
        super().__init__(self._read(0, bytes([left_context("")]))[0])

    def start(self, before: str) -> LazyState:
        return self.node(self._read(0, bytes([left_context(before)]))[0])

    def moves(self, node: LazyState) -> Iterable[str]:
        texts = [one.text.replace("*", "s") if isinstance(one, Pattern) else str(one) for one in self._phrases]
        return [space + text for text in texts for space in (" ", "")]

    def _step(self, key: int, char: str) -> tuple[Hashable, int]:
        return self._read(key, symbols(char, self._normalization))

    def _read(self, key: int, data: bytes) -> tuple[int, int]:
        matches = 0
        for symbol in data:
            key, ended = self._positions.step(key, symbol)
            matches += ended
        return key, matches

    def _at_end(self, key: int) -> int:
        return self._read(key, bytes([BEFORE]))[1]

    def _distance(self, key: int) -> int:
        return self._farthest if self._at_end(key) else min([self._farthest, *self._positions.left(key)])
