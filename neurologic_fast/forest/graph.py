"""The public face of a forest."""

import math
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from ..common.text import TextFile
from ..errors import ForestError
from .language import Languages
from .lattice import lattice_rules
from .nodes import Alternative, Node
from .ranking import Sentence, rank
from .text import read_rules, split_words, write_rules


class Forest:
    """A set of sentences, packed. It never changes, and a forest that is part of several others is stored once."""

    __slots__ = ("__wrapped__",)

    def __init__(self, *parts: "str | Forest") -> None:
        """The parts one after another. A string is words, parted by spaces; ``""`` is none."""
        self.__wrapped__ = Node([tuple(symbol for part in parts for symbol in _symbols(part))])

    @classmethod
    def either(cls, *parts: "str | Forest") -> "Forest":
        """Any one of the parts."""
        if not parts:
            raise ForestError("Forest.either needs at least one alternative")
        return cls._of(Node(list(map(_symbols, parts))))

    @classmethod
    def attached(cls, words: str) -> "Forest":
        """Words that follow the last one without a space, such as a full stop."""
        if not isinstance(words, str):
            raise ForestError(f"Forest.attached takes a string, not {words!r}")
        return cls._of(Node([split_words(words, attached=True)]))

    @classmethod
    def parse(cls, text: str) -> "Forest":
        """From rewrite rules, one on each line."""
        if not isinstance(text, str):
            raise ForestError(f"Forest.parse takes the text of the rules, not {text!r:.60}. Forest.load reads a file")
        return cls._of(Node.from_rules(read_rules(text.removeprefix("\ufeff").split("\n"))))

    @classmethod
    def load(cls, path: str | os.PathLike[str], encoding: str | None = None) -> "Forest":
        return cls._of(_read(TextFile(Path(path), encoding)))

    @classmethod
    def from_lattice(cls, arcs: Iterable[tuple[Hashable, Hashable, str]], start: Hashable, end: Hashable) -> "Forest":
        """The paths from ``start`` to ``end`` along arcs (from, to, words)."""
        return cls._of(Node.from_rules(lattice_rules(arcs, start, end)))

    def paths(self) -> int:
        """The ways through the forest, in time linear in its size. Two of them may give the same sentence."""
        counts: dict[str | Node, int] = {}
        for node in self.__wrapped__.nodes():
            counts[node] = sum(math.prod(counts.get(part, 1) for part in parts) for parts in node.alternatives)
        return counts[self.__wrapped__]

    def count(self) -> int:
        """The distinct sentences."""
        languages = Languages()
        return languages.count(self.__wrapped__.language(languages))

    def rank(self, lm: Any, nbest: int = 1) -> list[Sentence]:
        """The likeliest distinct sentences, best first. ``lm`` is a ``kenlm.Model``, or the path of its file."""
        return rank(self.__wrapped__, lm, nbest)

    def __str__(self) -> str:
        """Rules that ``parse`` reads back."""
        names = {node: f"N{number}" for number, node in enumerate(reversed(self.__wrapped__.nodes()))}
        return write_rules(
            {
                name: [tuple((names[part],) if isinstance(part, Node) else part for part in parts) for parts in ways]
                for node, name in names.items()
                for ways in [node.alternatives]
            }
        )

    def __repr__(self) -> str:
        return f"<Forest of {len(self.__wrapped__.nodes()):,} nodes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest.parse, (str(self),)  # pickle would recurse as deep as the forest

    @classmethod
    def _of(cls, root: Node) -> "Forest":
        forest = cls.__new__(cls)
        forest.__wrapped__ = root
        return forest


def read_forest(file: TextFile) -> Forest:
    forest = Forest.__new__(Forest)
    forest.__wrapped__ = _read(file)
    return forest


def _read(file: TextFile) -> Node:
    lines = list(file.lines())
    for line in lines:
        if line.fault:
            raise ForestError(str(file.error(line.number, line.fault)))
    try:
        return Node.from_rules(read_rules(line.text for line in lines))
    except ForestError as error:
        raise ForestError(f"{file.path}, {error}") from None


def _symbols(part: Any) -> Alternative:
    if isinstance(part, Forest):
        return (part.__wrapped__,)
    if not isinstance(part, str):
        raise ForestError(f"a part of a forest is a string or a Forest, not {part!r:.60}")
    return split_words(part)
