"""The only words that a text may use."""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any

from ...common import limits
from ...errors import ConstraintError
from ..characters import caseless, plain, unspaced
from ..formula import checked_text, listed
from ..inflect import inflections
from .base import DEAD, LazyAutomaton, LazyState

# The start of a word, and the marks after it. They are None once no listed word goes on with them.
_Attempt = tuple[str, str | None]
_FRESH: frozenset[_Attempt] = frozenset([("", "")])


class WordList:
    """Pass it as ``only_words``, with any model and any request. Case does not matter.

    With ``inflect``, or in a request that has it, the English inflections of each word are allowed too.
    """

    def __init__(self, words: Iterable[str], *, inflect: bool = False) -> None:
        given = [checked_text(word, "a word in only_words") for word in listed(words, "only_words")]
        limits.check("the number of words in only_words", len(given), limits.LISTED_WORDS)
        self.words = tuple(dict.fromkeys(filter(None, (_bare(part) for word in given for part in word.split()))))
        if not self.words:
            raise ConstraintError("only_words has no word with a letter or digit")
        self.inflect = inflect
        self.marks = "".join(sorted(char for char in set("".join(self.words)) if not _is_letter(char)))
        self._sorted = functools.cache(functools.partial(_sorted, self.words))
        self._sorted(inflect)

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"<WordList of {len(self):,} words>"

    def __reduce__(self) -> Any:
        return functools.partial(WordList, inflect=self.inflect), (self.words,)


class ListedWords(LazyAutomaton):
    """A script without spaces can be cut into words in several ways, so the key is a set of attempts."""

    def __init__(self, words: WordList, inflect: bool) -> None:
        self._words = words._sorted(inflect or words.inflect)  # noqa: SLF001
        super().__init__(_FRESH)

    def moves(self, node: LazyState) -> Iterable[str]:
        starts = sorted(word + marks for word, marks in node.key if marks is not None)
        rests = (word[len(start) :] for start in starts for word in itertools.islice(self._from(start), 64))
        return sorted(filter(None, rests), key=len)[:8]

    def _from(self, start: str) -> Iterable[str]:
        following = map(self._words.__getitem__, range(bisect.bisect_left(self._words, start), len(self._words)))
        return itertools.takewhile(lambda word: word.startswith(start), following)

    def _first(self, start: str) -> str | None:
        return next(iter(self._from(start)), None)

    def _step(self, key: frozenset[_Attempt], char: str) -> tuple[Hashable, int]:
        for part in _folded(char):
            key = frozenset(after for attempt in key for after in self._read(*attempt, part))
        return key, DEAD * (not key)

    def _read(self, word: str, marks: str | None, char: str) -> Iterable[_Attempt]:
        whole = not word or self._first(word) == word
        if char.isspace():
            return _FRESH if whole else ()
        goes_on = marks is not None and self._first(word + marks + char) is not None
        if not _is_letter(char):
            return _FRESH if not word else [(word, f"{marks}{char}")] if goes_on else [(word, None)] * whole
        anew = bool(word) and whole and (unspaced(char) or unspaced(word[-1])) and self._first(char) is not None
        return [(f"{word}{marks}{char}", "")] * goes_on + [(char, "")] * anew

    def _at_end(self, key: frozenset[_Attempt]) -> int:
        return DEAD * all(word and self._first(word) != word for word, _ in key)


def _is_letter(char: str) -> bool:
    return char.isalnum() or unicodedata.category(char)[0] == "M"


def _bare(word: str) -> str:
    return word if word.isalnum() else word.strip("".join(char for char in word if not _is_letter(char)))


def _folded(text: str) -> str:
    """Stricter than for a phrase: a word with a wide digit or an invisible character in it is not the listed one."""
    if text.isascii():
        return text.lower()
    parts = (own if (own := plain(char)) and not _is_letter(own[0]) else char for char in text)
    return "".join(map(caseless, unicodedata.normalize("NFD", "".join(parts))))


def _sorted(words: tuple[str, ...], inflect: bool) -> list[str]:
    forms = (form for word in words for form in inflections(word)) if inflect else words
    return sorted(set(map(_folded, forms)))
