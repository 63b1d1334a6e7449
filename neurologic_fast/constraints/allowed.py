"""``allow``: phrases inside which bans do not apply.

Only a ban that occurs in such a phrase leaves its table. It gets an automaton that skips those phrases.
"""

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..common import limits
from ..errors import ConstraintError
from .banlist import Bans
from .characters import UNSPACED_CLASS, is_word, plain, unspaced
from .counts import Count, CountState
from .formula import Phrase, checked_phrase, listed
from .lazy.base import TEXT_BREAK, LazyAutomaton, LazyState
from .lazy.phrases import counter
from .phrases import MatchRules
from .vocabulary import Vocabulary


class Lifted(NamedTuple):
    """Bans that occur in the same ``allowed`` phrases."""

    bans: Sequence[Phrase]
    rules: MatchRules
    allowed: Sequence[str]


def checked_allowed(allow: Any) -> list[str]:
    phrases = [checked_phrase(phrase, "allow") for phrase in listed(allow, "allow")]
    limits.check("the number of phrases in allow", len(phrases), limits.ALLOWED)
    for phrase in (phrase for phrase in phrases if not isinstance(phrase, str)):
        raise ConstraintError(f"allow takes plain phrases, not {phrase!r:.60}")
    return list(dict.fromkeys(map(str, phrases)))


def lift(bans: Bans, allowed: Sequence[str]) -> tuple[Bans, list[Lifted]]:
    """The bans that occur in no allowed phrase, and the others."""
    found: dict[Phrase, None] = {}
    # A table names only one of the bans that end at the same place, so another may show once that is gone.
    while more := dict.fromkeys(ban for phrase in allowed for ban in bans.find_all(phrase)):
        bans, found = bans.without(frozenset(more)), found | more
    groups: dict[tuple[str, ...], list[Phrase]] = {}
    for ban in found:
        holders = tuple(filter(counter([ban], bans.rules).count, allowed))
        groups.setdefault(holders, []).append(ban)
    return bans, [Lifted(own, bans.rules, holders) for holders, own in groups.items()]


class Skipping(LazyAutomaton):
    """``inner`` reads a break in place of each of the ``phrases``, where they do not overlap.

    Its key is the state of ``inner``, whether the last character there was inside a word, and the text after that,
    which may yet turn out to be one of the phrases. A capital in a phrase matches only a capital.
    """

    def __init__(self, inner: LazyAutomaton, phrases: Sequence[str], matching: MatchRules) -> None:
        self._inner, self._phrases, self._matching = inner, sorted(phrases, key=len, reverse=True), matching
        self._chars = {_alike(char.lower()) for phrase in phrases for char in phrase}
        super().__init__((inner.root, False, ""))

    def start(self, before: str) -> LazyState:
        return self.node((self._inner.start(before), self._joins(before), ""))

    def kind(self, char: str) -> Hashable:
        return char if _alike(char.lower()) in self._chars else (self._inner.kind(char), self._joins(char))

    def moves(self, node: LazyState) -> Iterable[str]:
        own, _, held = node.key
        return [
            *(one[len(held) :] for one in self._phrases if held and self._agrees(one, held)),
            *self._inner.moves(own),
        ]

    def _step(self, key: tuple[LazyState, bool, str], char: str) -> tuple[Hashable, int]:
        return self._settled(key[0], key[1], key[2] + char, False)

    def _at_end(self, key: tuple[LazyState, bool, str]) -> int:
        (node, _, _), matches = self._settled(*key, True)
        return matches + node.at_end

    def _settled(self, node: LazyState, joined: bool, held: str, final: bool) -> tuple[Any, int]:
        matches = 0
        while held:
            begun = [one for one in self._phrases if self._agrees(one, held) and not (joined and self._joins(one[0]))]
            if not final and any(len(one) >= len(held) for one in begun):
                break
            whole = (one for one in begun if len(one) <= len(held))
            size = next((len(one) for one in whole if not all(map(self._joins, (one[-1], held[len(one) :][:1])))), 0)
            node, more = self._inner.walk(node, TEXT_BREAK if size else held[0])
            matches, joined, held = matches + more, self._joins(held[max(size - 1, 0)]), held[max(size, 1) :]
        return (node, joined, held), matches

    def _agrees(self, phrase: str, text: str) -> bool:
        """As far as both go."""
        folds = self._matching.normalization.ignore_case
        pairs = zip(phrase, text, strict=False)
        return all(_alike(own) in (_alike(char), folds and _alike(char.lower())) for own, char in pairs)

    def _joins(self, char: str) -> bool:
        return self._matching.whole_words and bool(char) and is_word(char) and not unspaced(char)


class BanOutside(Count):
    """A ban with exceptions."""

    def __init__(self, vocabulary: Vocabulary, lifted: Lifted, matching: MatchRules) -> None:
        self._ban, self.allowed, self._matching = counter(lifted.bans, lifted.rules), lifted.allowed, matching
        super().__init__(vocabulary, Skipping(self._ban, lifted.allowed, matching), maximum=0)

    def holds(self, text: str, before: str) -> bool:
        """It finds the allowed phrases by other means than ``automaton``."""
        alike, start, parts = "".join(map(_alike, before + text)), len(before), []
        for found in self._expression.finditer(alike, start):
            parts.append((before + text)[start : found.start()])
            start = found.end()
        return not self._ban.count(TEXT_BREAK.join([*parts, (before + text)[start:]]), before)

    def suggest(self, state: CountState, thorough: bool) -> Iterable[bytes]:
        if state.carry or not state.total:
            return super().suggest(state, thorough)
        return map(str.encode, self.automaton.moves(state.node))

    def _pending(self, node: LazyState) -> int:
        """The start of an allowed phrase is legal, though a text may not end there."""
        own, _, held = node.key
        if held or not (own.at_end and self._ban.bans_early):
            return 0
        after, matches = self._ban.walk(own, " ")
        return min(own.at_end, matches + after.at_end)

    @functools.cached_property
    def _expression(self) -> re.Pattern[str]:
        letter = rf"[^\W{UNSPACED_CLASS}]"
        ways = []
        for phrase in sorted(self.allowed, key=len, reverse=True):
            chars = (_alike(char) for char in phrase)
            folds = self._matching.normalization.ignore_case
            body = "".join(f"(?i:{char})" if folds and char.islower() else re.escape(char) for char in chars)
            left, right = (
                self._matching.whole_words and bool(re.match(letter, end)) for end in (phrase[0], phrase[-1])
            )
            ways.append(f"(?<!{letter})" * left + body + f"(?!{letter})" * right)
        return re.compile("|".join(ways))


def _alike(char: str) -> str:
    """Any white space is a space, and any apostrophe the straight one."""
    same = plain(char) if len(char) == 1 and not char.isalnum() else char
    return " " if char.isspace() else same if len(same) == 1 else char
