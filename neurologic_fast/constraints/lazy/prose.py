"""Words, characters, sentences, and a text's two ends. docs/formats.md has the definitions."""

import re
import string
from collections.abc import Hashable, Iterable, Sequence

from .base import DEAD, LazyAutomaton, LazyState

_CLOSERS = "\"'”’»)]*_"  # may stand between a sentence's mark and the space after it
_MARKS, _FULL_WIDTH_MARKS = ".!?…", "。！？"
SENTENCE_MARKS = tuple(_MARKS + _FULL_WIDTH_MARKS)
_INITIALS = [f"{letter}." for letter in string.ascii_lowercase if letter not in "ai"]
_SHORT_FORMS = "mr. mrs. ms. dr. prof. st. vs. e.g. i.e. u.s. u.k. p.s. p.p.s. a.m. p.m."
_ABBREVIATIONS = (*_INITIALS, *_SHORT_FORMS.split())
_STARTS = {word[:size] for word in _ABBREVIATIONS for size in range(len(word) + 1)}
_BETWEEN, _INSIDE, _MARKED = range(3)


class Words(LazyAutomaton):
    """A word is counted at its first letter or digit. The key says whether the current run has had one."""

    def __init__(self, fillers: Sequence[str]) -> None:
        self._moves = [space + word for word in fillers for space in (" ", "")]
        super().__init__(False)

    def kind(self, char: str) -> Hashable:
        return char.isspace(), char.isalnum()

    def moves(self, node: LazyState) -> Iterable[str]:
        return self._moves

    def _step(self, key: bool, char: str) -> tuple[Hashable, int]:
        return (key or char.isalnum()) and not char.isspace(), char.isalnum() and not key


class Characters(LazyAutomaton):
    """Code points, as ``len`` counts them."""

    def __init__(self, fillers: Sequence[str]) -> None:
        self._moves = [" " + word for word in fillers]
        super().__init__(None)

    def kind(self, char: str) -> Hashable:
        return None

    def moves(self, node: LazyState) -> Iterable[str]:
        return self._moves

    def _step(self, key: None, char: str) -> tuple[Hashable, int]:
        return None, 1


class Sentences(LazyAutomaton):
    """A sentence is counted at its first letter or digit. The key has the word that may be an abbreviation."""

    def __init__(self, fillers: Sequence[str]) -> None:
        forms = ((f" {word}", f". {word.capitalize()}", f". {word}", f"! {word}", word) for word in fillers)
        self._moves = list(dict.fromkeys(move for own in forms for move in own))
        super().__init__((_BETWEEN, ""))

    def kind(self, char: str) -> Hashable:
        return char if char.isascii() or not char.isalnum() else None

    def moves(self, node: LazyState) -> Iterable[str]:
        return self._moves

    def _step(self, key: tuple[int, str | None], char: str) -> tuple[Hashable, int]:
        place, word = key
        if char.isalnum() or char == ".":
            word = word + char.lower() if word is not None and word + char.lower() in _STARTS else None
        else:
            word = ""
        if char.isalnum():
            return (_INSIDE, word), place == _BETWEEN
        if place == _BETWEEN:
            return (_BETWEEN, word), 0
        if char in _FULL_WIDTH_MARKS or (place == _MARKED and char.isspace()):
            return (_BETWEEN, ""), 0
        marked = (char in _MARKS and word not in _ABBREVIATIONS) or (place == _MARKED and char in _CLOSERS)
        return (_MARKED if marked else _INSIDE, word), 0


count_sentences = Sentences(()).count


def ends_sentence(text: str) -> bool:
    """Whether a word after ``text`` and a space would begin a new one. The number of a list's item is no sentence."""
    line = text.rstrip().rpartition("\n")[2]
    return bool(re.search(r"[^\W\d_]", line)) and count_sentences(line + " a") > count_sentences(line)


class StartsWith(LazyAutomaton):
    """Its key is the characters written of ``text``."""

    can_die = True

    def __init__(self, text: str) -> None:
        self._text = text
        super().__init__(0)

    def kind(self, char: str) -> Hashable:
        return char in self._text and char

    def moves(self, node: LazyState) -> Iterable[str]:
        return [self._text[node.key :]]

    def is_narrow(self, node: LazyState) -> bool:
        return node.key < len(self._text)

    def may_begin(self, node: LazyState, carry: bytes) -> bool:
        return self._text[node.key].encode().startswith(carry)

    def _step(self, key: int, char: str) -> tuple[Hashable, int]:
        if key == len(self._text):
            return key, 0
        return (key + 1, key + 1 == len(self._text)) if char == self._text[key] else (key, DEAD)


class Suffixes(LazyAutomaton):
    """Finds exact ``texts``. Its key is the longest end of the text so far that begins one of them."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts, self._chars = texts, set("".join(texts))
        super().__init__("")

    def kind(self, char: str) -> Hashable:
        return char in self._chars and char

    def _step(self, key: str, char: str) -> tuple[Hashable, int]:
        key += char
        while not any(text.startswith(key) for text in self._texts):
            key = key[1:]
        return key, any(map(key.endswith, self._texts))


class EndsWith(Suffixes):
    """It matches only where the text ends."""

    def moves(self, node: LazyState) -> Iterable[str]:
        (text,), written = self._texts, len(node.key)
        return [" " + text, text, text[written:]]

    def _step(self, key: str, char: str) -> tuple[Hashable, int]:
        return super()._step(key, char)[0], 0

    def _at_end(self, key: str) -> int:
        return key == self._texts[0]

    def _distance(self, key: str) -> int:
        return max(1, len(self._texts[0]) - len(key))
