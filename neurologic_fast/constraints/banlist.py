"""A list of banned phrases, compiled once."""

import functools
from collections.abc import Iterable, Sequence

from neurologic_kernels.trie import BEFORE

from ..common import limits
from .automaton import Automaton, Entry, TooManyStates, compile_phrases
from .formula import Pattern, Phrase, Regex, checked_phrase, listed
from .lazy.base import LazyAutomaton
from .lazy.phrases import counter, nfa_of
from .phrases import MatchRules
from .symbols import INSIDE, Normalization, left_context, symbols


def nodes_in(
    automaton: Automaton, text: str, normalization: Normalization, whole_words: bool, before: str = ""
) -> list[int]:
    """Those that ``text`` passes through. With ``whole_words`` it stands between ``before`` and a word boundary."""
    left, right = ([left_context(before)], [BEFORE]) if whole_words else ([], [INSIDE])
    return automaton.path(bytes([*left, *symbols(text, normalization), *right]))


class Bans:
    """Checked phrases, as one automaton of at most so many ``states`` for its patterns. The rest are ``on_host``."""

    def __init__(
        self, phrases: Sequence[Phrase], ignore_case: bool, whole_words: bool, states: int = limits.PATTERN_STATES
    ) -> None:
        self.normalization, self._states = Normalization(ignore_case), states
        self._last_without: tuple[frozenset[Phrase], Bans] | None = None
        self.rules = MatchRules(self.normalization, whole_words, ban=True)
        regexes = [phrase for phrase in phrases if isinstance(phrase, Regex)]
        limits.check("the number of regexes in a ban list", len(regexes), limits.REGEXES)
        for regex in regexes:
            nfa_of(regex.text)
        for kinds in (Regex, Regex | Pattern):
            self.phrases = tuple(phrase for phrase in phrases if not isinstance(phrase, kinds))
            self.on_host = tuple(phrase for phrase in phrases if isinstance(phrase, kinds))
            try:
                self.automaton = compile_phrases(list(map(Entry, self.phrases)), self.rules, states)
                break
            except TooManyStates:
                continue

    def find(self, text: str, whole_words: bool, before: str = "") -> Phrase | None:
        """Among those of the automaton."""
        found = self.automaton.found[nodes_in(self.automaton, text, self.normalization, whole_words, before)]
        return next((self.phrases[index] for index in found[found >= 0]), None)

    def find_on_host(self, text: str, whole_words: bool) -> Phrase | None:
        for phrase, automaton in zip(self.on_host, self._each, strict=True):
            edge = "" if whole_words or isinstance(phrase, Regex) else "_"
            if automaton.count(text + edge, edge):
                return phrase
        return None

    def find_all(self, text: str) -> list[Phrase]:
        """In a whole text. Of those that end at the same place, it may find only one."""
        found = self.automaton.found[nodes_in(self.automaton, text, self.normalization, True)]
        others = (phrase for phrase, automaton in zip(self.on_host, self._each, strict=True) if automaton.count(text))
        return [*(self.phrases[index] for index in found[found >= 0]), *others]

    def without(self, phrases: frozenset[Phrase]) -> "Bans":
        """The last answer is kept, since the requests of a job mostly ask the same."""
        last = self._last_without
        if not last or last[0] != phrases:
            others = [phrase for phrase in (*self.phrases, *self.on_host) if phrase not in phrases]
            bans = Bans(others, self.normalization.ignore_case, self.rules.whole_words, self._states)
            last = self._last_without = phrases, bans
        return last[1]

    @functools.cached_property
    def _each(self) -> list[LazyAutomaton]:
        return [counter([phrase], self.rules) for phrase in self.on_host]


class BanList:
    """Phrases that must not appear. Pass it as ``exclude``, or as an item of it, with any model and any request."""

    def __init__(self, phrases: Iterable[Phrase], *, ignore_case: bool = True, whole_words: bool = True) -> None:
        self.phrases = tuple(checked_phrase(phrase, "exclude") for phrase in listed(phrases, "exclude"))
        self.__wrapped__ = Bans(self.phrases, ignore_case, whole_words)

    def __len__(self) -> int:
        return len(self.phrases)

    def __repr__(self) -> str:
        return f"<BanList of {len(self):,} phrases>"

    def find(self, text: str, *, whole_words: bool = True) -> Phrase | None:
        """A banned phrase in ``text``. With ``whole_words=False`` the ends of the text are no word boundaries."""
        return self.__wrapped__.find(text, whole_words) or self.__wrapped__.find_on_host(text, whole_words)
