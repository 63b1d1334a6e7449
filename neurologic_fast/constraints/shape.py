"""The options that say what the whole output looks like."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common import limits
from ..errors import ConstraintError
from .formula import checked_text
from .lazy.wordlist import WordList
from .sources.source import Source, SourcePool

FORMATS = ("regex", "json_schema", "grammar")
LENGTHS = ("min_words", "max_words", "min_sentences", "max_sentences", "min_chars", "max_chars")
SOURCES = ("span_of", "quotes_from", "numbers_from")


class Shape(NamedTuple):
    regex: str | None = None
    json_schema: Any = None
    grammar: str | None = None
    starts_with: str | None = None
    ends_with: str | None = None
    min_words: int | None = None
    max_words: int | None = None
    min_sentences: int | None = None
    max_sentences: int | None = None
    only_words: WordList | None = None
    min_chars: int | None = None
    max_chars: int | None = None
    span_of: Source | None = None
    quotes_from: Source | None = None
    numbers_from: Source | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], sources: SourcePool | None = None) -> "Shape":
        """Checked. Other names in ``given`` are passed over."""
        values = {name: given[name] for name in cls._fields if given.get(name) is not None}
        sources = sources or SourcePool()
        if len(formats := [name for name in FORMATS if name in values]) > 1:
            raise ConstraintError(f"an output has one format, but {' and '.join(formats)} are given")
        for name, value in values.items():
            if name in ("regex", "grammar"):
                values[name] = checked_text(getattr(value, "text", value), name, limits.FORMAT_CHARACTERS)
            elif name in ("starts_with", "ends_with"):
                checked_text(value, name, limits.REGEX_CHARACTERS)
            elif name in LENGTHS:
                values[name] = _length(name, value) or None
            elif name == "only_words" and not isinstance(value, WordList):
                values[name] = WordList(value)
            elif name in SOURCES:
                values[name] = None if value is False else sources.source(name, value)
        return cls(**values)

    @property
    def format(self) -> str | None:
        """The name of the one that is given."""
        return next((name for name in FORMATS if getattr(self, name) is not None), None)


def _length(name: str, value: Any) -> int:
    minimum = int(name.startswith("max"))
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConstraintError(f"{name} must be a whole number of {minimum} or more, not {value!r}")
    limits.check(name, int(value), limits.LISTED_WORDS if minimum else limits.NEW_TOKENS)
    return int(value)
