"""A list of banned phrases, compiled once."""

from collections.abc import Iterable, Sequence

from neurologic_kernels.trie import AFTER, BEFORE

from .automaton import Automaton, Entry, compile_phrases
from .formula import Phrase, checked_phrase, listed
from .phrases import Rules
from .symbols import INSIDE, Normalization, symbols


def nodes_in(automaton: Automaton, text: str, normalization: Normalization, whole_words: bool) -> list[int]:
    """Those that ``text`` passes through. With ``whole_words`` its ends are word boundaries."""
    left, right = ([AFTER], [BEFORE]) if whole_words else ([], [INSIDE])
    return automaton.path(bytes([*left, *symbols(text, normalization), *right]))


class Bans:
    """Checked phrases, as one automaton."""

    def __init__(self, phrases: Sequence[Phrase], ignore_case: bool, whole_words: bool) -> None:
        self.phrases, self.normalization = tuple(phrases), Normalization(ignore_case)
        self.automaton = compile_phrases(list(map(Entry, phrases)), Rules(self.normalization, whole_words, ban=True))

    def find(self, text: str, whole_words: bool) -> Phrase | None:
        found = self.automaton.found[nodes_in(self.automaton, text, self.normalization, whole_words)]
        return next((self.phrases[index] for index in found[found >= 0]), None)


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
        return self.__wrapped__.find(text, whole_words)
