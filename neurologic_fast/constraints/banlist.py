"""A list of banned phrases, compiled once."""

from collections.abc import Iterable

from .automaton import Automaton
from .formula import checked_phrase, listed
from .symbols import Reading, pattern


class BanList:
    """Phrases that must not appear. Pass it as ``exclude``, or as an item of it, with any model and any request."""

    def __init__(self, phrases: Iterable[str], *, ignore_case: bool = True, whole_words: bool = True) -> None:
        self.phrases = tuple(checked_phrase(phrase, "exclude") for phrase in listed(phrases, "exclude"))
        self._reading = Reading(ignore_case, loose=True)
        self._automaton = Automaton([pattern(phrase, self._reading, whole_words) for phrase in self.phrases])

    def __len__(self) -> int:
        return len(self.phrases)

    def __repr__(self) -> str:
        return f"<BanList of {len(self):,} phrases>"

    def find(self, text: str, *, whole_words: bool = True) -> str | None:
        """A banned phrase in ``text``. With ``whole_words=False`` the ends of the text are no word boundaries."""
        index = self._automaton.find(pattern(text, self._reading, whole_words)) if text else None
        return None if index is None else self.phrases[index]
