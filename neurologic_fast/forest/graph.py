"""The AND-OR graph itself."""

import math
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from .. import limits
from ..errors import ForestError
from ..textfile import TextFile
from .language import Languages
from .lattice import lattice_rules
from .order import children_first
from .ranking import Sentence, rank
from .text import Rules, read_rules, split_words, write_rules

# A word carries the space before it, unless it is attached to the last one: " dog", ".".
Alternative = tuple["str | Forest", ...]


class Forest:
    """A set of sentences, packed. It never changes, and a forest that is part of several others is stored once."""

    __slots__ = ("_alternatives", "_longest")

    def __init__(self, *parts: "str | Forest") -> None:
        """The parts one after another. A string is words, parted by spaces; ``""`` is none."""
        self._fill([tuple(symbol for part in parts for symbol in _symbols(part))])

    @classmethod
    def either(cls, *parts: "str | Forest") -> "Forest":
        """Any one of the parts."""
        if not parts:
            raise ForestError("Forest.either needs at least one alternative")
        return cls._of(list(map(_symbols, parts)))

    @classmethod
    def attached(cls, words: str) -> "Forest":
        """Words that follow the last one without a space, such as a full stop."""
        if not isinstance(words, str):
            raise ForestError(f"Forest.attached takes a string, not {words!r}")
        return cls._of([split_words(words, attached=True)])

    @classmethod
    def parse(cls, text: str) -> "Forest":
        """From rewrite rules, one on each line."""
        if not isinstance(text, str):
            raise ForestError(f"Forest.parse takes the text of the rules, not {text!r:.60}. Forest.load reads a file")
        return cls._from_rules(read_rules(text.removeprefix("\ufeff").split("\n")))

    @classmethod
    def load(cls, path: str | os.PathLike[str], encoding: str | None = None) -> "Forest":
        return cls._read(TextFile(Path(path), encoding))

    @classmethod
    def from_lattice(cls, arcs: Iterable[tuple[Hashable, Hashable, str]], start: Hashable, end: Hashable) -> "Forest":
        """The paths from ``start`` to ``end`` along arcs (from, to, words)."""
        return cls._from_rules(lattice_rules(arcs, start, end))

    def paths(self) -> int:
        """The ways through the forest, in time linear in its size. Two of them may give the same sentence."""
        counts: dict[str | Forest, int] = {}
        for node in self._nodes():
            counts[node] = sum(math.prod(counts.get(part, 1) for part in parts) for parts in node._alternatives)
        return counts[self]

    def count(self) -> int:
        """The distinct sentences."""
        languages = Languages()
        return languages.count(self._language(languages))

    def rank(self, lm: Any, nbest: int = 1) -> list[Sentence]:
        """The likeliest distinct sentences, best first. ``lm`` is a ``kenlm.Model``, or the path of its file."""
        return rank(self, lm, nbest)

    def __str__(self) -> str:
        """Rules that ``parse`` reads back."""
        names = {node: f"N{number}" for number, node in enumerate(reversed(self._nodes()))}
        return write_rules(
            {
                name: [tuple((names[part],) if isinstance(part, Forest) else part for part in parts) for parts in ways]
                for node, name in names.items()
                for ways in [node._alternatives]
            }
        )

    def __repr__(self) -> str:
        return f"<Forest of {len(self._nodes()):,} nodes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest.parse, (str(self),)  # pickle would recurse as deep as the forest

    @classmethod
    def _of(cls, alternatives: list[Alternative]) -> "Forest":
        forest = cls.__new__(cls)
        forest._fill(alternatives)
        return forest

    def _fill(self, alternatives: list[Alternative]) -> None:
        self._alternatives = tuple(dict.fromkeys(alternatives))
        self._longest: int = max(
            sum(part._longest if isinstance(part, Forest) else 1 for part in parts) for parts in alternatives
        )
        limits.check("the number of words in a forest's longest sentence", self._longest, limits.FOREST_WORDS)

    @classmethod
    def _read(cls, file: TextFile) -> "Forest":
        lines = list(file.lines())
        for line in lines:
            if line.fault:
                raise ForestError(str(file.error(line.number, line.fault)))
        try:
            return cls._from_rules(read_rules(line.text for line in lines))
        except ForestError as error:
            raise ForestError(f"{file.path}, {error}") from None

    @classmethod
    def _from_rules(cls, rules: Rules) -> "Forest":
        built: dict[Hashable, Forest] = {}
        for name, ways in rules.items():
            built[name] = cls._of([tuple(p if isinstance(p, str) else built[p[0]] for p in parts) for parts in ways])
        return next(reversed(built.values()))

    def _children(self) -> list["Forest"]:
        return [part for parts in self._alternatives for part in parts if isinstance(part, Forest)]

    def _nodes(self) -> list["Forest"]:
        return list(children_first([self], Forest._children))

    def _language(self, languages: Languages) -> int:
        ids: dict[Forest, int] = {}
        for node in self._nodes():
            ids[node] = languages.either(
                languages.sequence([ids[p] if isinstance(p, Forest) else languages.symbol(p) for p in parts])
                for parts in node._alternatives
            )
        return ids[self]


def _symbols(part: Any) -> Alternative:
    if isinstance(part, Forest):
        return (part,)
    if not isinstance(part, str):
        raise ForestError(f"a part of a forest is a string or a Forest, not {part!r:.60}")
    return split_words(part)
