"""The texts that an output may draw on, as the caller gives them."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from ...common import limits
from ...errors import ConstraintError
from .index import RunIndex
from .numerals import Numerals

_GAP = 16  # characters of white space. Without a bound, a model that is kept from its words could write nothing else.


class NoPromptError(ConstraintError):
    """A source is the prompt, and the constraints are compiled without one."""


class Source:
    """Each table is built when a rule first needs it."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    @functools.cached_property
    def spaced(self) -> list[str]:
        """With one space for each run of white space, and "?" for a lone surrogate."""
        return [" ".join(text.encode(errors="replace").decode().split()) for text in self.texts]

    @functools.cached_property
    def runs(self) -> RunIndex:
        gaps = (len(gap) for text in self.texts for gap in re.findall(rf"\s{{{_GAP},}}", text))
        return RunIndex(self.spaced, max(gaps, default=_GAP))

    @functools.cached_property
    def numerals(self) -> Numerals:
        return Numerals(self.texts)


class SourcePool:
    """Those of one request, whose rules share equal ones. ``True`` stands for the ``prompt``'s texts."""

    def __init__(self, prompt: Sequence[str] | None = None) -> None:
        self._prompt, self._sources, self._characters = prompt, dict[tuple[str, ...], Source](), 0

    def source(self, name: str, value: Any) -> Source:
        """For the ``value`` of the option ``name``."""
        texts: list[str] = []
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True and self._prompt is None:
                raise NoPromptError(f"{name}=True stands for the prompt's text, and here there is none. Give the text")
            if item is not True and not isinstance(item, str):
                raise ConstraintError(f"{name} must be a string, a list of strings or True, not {value!r:.60}")
            texts += (self._prompt or ()) if item is True else [item]
        if (key := tuple(texts)) not in self._sources:
            self._characters += sum(len(text) + 1 for text in texts) - 1
            limits.check(f"the length of the sources, with {name},", self._characters, limits.SOURCE_CHARACTERS)
            self._sources[key] = Source(key)
        return self._sources[key]
