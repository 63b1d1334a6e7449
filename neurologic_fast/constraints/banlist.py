"""A list of banned phrases, compiled once."""

from collections.abc import Iterable, Sequence

from .automaton import Automaton
from .formula import checked_phrase, listed
from .symbols import Normalization, pattern


class Bans:
    """Checked phrases, as one automaton."""

    def __init__(self, phrases: Sequence[str], ignore_case: bool, whole_words: bool) -> None:
        self.phrases = tuple(phrases)
        self.normalization = Normalization(ignore_case, loose=True)
        self.automaton = Automaton([pattern(phrase, self.normalization, whole_words) for phrase in phrases])

    def find(self, text: str, whole_words: bool) -> str | None:
        index = self.automaton.find(pattern(text, self.normalization, whole_words)) if text else None
        return None if index is None else self.phrases[index]


class BanList:
    """Phrases that must not appear. Pass it as ``exclude``, or as an item of it, with any model and any request."""

    def __init__(self, phrases: Iterable[str], *, ignore_case: bool = True, whole_words: bool = True) -> None:
        self.phrases = tuple(checked_phrase(phrase, "exclude") for phrase in listed(phrases, "exclude"))
        self.__wrapped__ = Bans(self.phrases, ignore_case, whole_words)

    def __len__(self) -> int:
        return len(self.phrases)

    def __repr__(self) -> str:
        return f"<BanList of {len(self):,} phrases>"

    def find(self, text: str, *, whole_words: bool = True) -> str | None:
        """A banned phrase in ``text``. With ``whole_words=False`` the ends of the text are no word boundaries."""
        return self.__wrapped__.find(text, whole_words)
