"""Source terms, and the targets that a text must use for them."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..common import limits
from ..common.text import TextFile
from ..constraints.characters import caseless, is_word, plain, unspaced
from ..constraints.formula import (
    AtLeast,
    Clause,
    Phrase,
    checked_phrase,
    is_words,
    listed,
    text_of,
)
from ..constraints.inflect import lemmas
from ..constraints.terms import as_term
from ..errors import InputError
from .files.terms import read_terms
from .result import Term


@dataclasses.dataclass
class _TrieNode:
    """Of a trie over words."""

    children: dict[str, "_TrieNode"] = dataclasses.field(default_factory=dict)
    source: str = ""
    targets: list[Phrase] = dataclasses.field(default_factory=list)


class Glossary:
    """``entries`` maps each source term to its target, or to a list of alternatives. It may be pairs, too."""

    def __init__(self, entries: Mapping[str, Any] | Iterable[tuple[Any, Any]]) -> None:
        if isinstance(entries, str | os.PathLike) or not isinstance(entries, Iterable):
            raise InputError(
                f"a glossary is made from a dict of terms, not {entries!r:.60}. Glossary.load reads a file"
            )
        self._root, self._size = _TrieNode(), 0
        for source, targets in entries.items() if isinstance(entries, Mapping) else entries:
            source, node = checked_phrase(source, "the source terms"), self._root
            if not isinstance(source, str):
                raise InputError(f"a source term cannot be a pattern: {source!r}. inflect=True finds its English forms")
            for word in _words(source):
                key = word if word.isupper() else _folded(word)
                node = node.children.get(key) or node.children.setdefault(key, _TrieNode())
            self._size += not node.source
            node.source, where = node.source or source, f"the targets of {source!r}"
            checked = [checked_phrase(target, where) for target in listed(targets, where) or [""]]
            node.targets = list(dict.fromkeys(node.targets + checked))

    @classmethod
    def load(cls, path: str | os.PathLike[str], encoding: str | None = None) -> "Glossary":
        """From CSV, TSV or .xlsx with the columns ``source`` and ``target``."""
        return cls(read_terms(TextFile(Path(path), encoding)))

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<Glossary of {len(self):,} terms>"

    def terms(self, text: str, *, inflect: bool = False) -> list[Term]:
        """Those in ``text``, in order. Of two that overlap, the longer counts, or else the first."""
        words = _words(text)
        keys = [_keys(word, inflect) for word in words]
        found = [(at, end, node) for at in range(len(words)) for end, node in _walk(self._root, keys, at)]
        taken: set[int] = set()
        chosen = {}
        for at, end, node in sorted(found, key=lambda one: -sum(map(len, words[one[0] : one[1]]))):
            if taken.isdisjoint(range(at, end)):
                taken.update(range(at, end))
                chosen[at] = node
        nodes = {node.source: node for _, node in sorted(chosen.items())}
        counts = Counter(node.source for node in chosen.values())
        return [Term(name, [as_term(t, inflect) for t in node.targets], counts[name]) for name, node in nodes.items()]


def term_clauses(terms: Sequence[Term]) -> list[Clause]:
    counts: Counter[tuple[Phrase, ...]] = Counter()
    for term in terms:
        counts[tuple(term.targets)] += term.occurrences
    return [AtLeast(min(n, limits.OCCURRENCES), list(ways)) if n > 1 else list(ways) for ways, n in counts.items()]


def glossed(text: str, terms: Sequence[Term], prefixes: Sequence[str]) -> str:
    """``text`` with each term's first target in its place. An instruction that opens it stays as it is."""
    start = max((len(prefix) for prefix in prefixes if text.startswith(prefix)), default=0)
    terms = sorted((one for one in terms if is_words(one.targets[0])), key=lambda one: -len(one.source))
    if not terms:
        return text
    sources = (r"\s+".join(map(re.escape, term.source.split())) for term in terms)
    ways = [
        f"({source})" if term.source.isupper() else f"((?i:{source}))"
        for source, term in zip(sources, terms, strict=True)
    ]
    targets = [text_of(term.targets[0]).replace("*", "") for term in terms]
    expression = rf"(?<!\w)(?:{'|'.join(ways)})(?:e?s)?(?!\w)"
    return text[:start] + re.sub(expression, lambda found: targets[(found.lastindex or 1) - 1], text[start:])


def _words(text: str) -> list[str]:
    """Words, and each other character on its own. A run of white space is one space."""
    text = " ".join((text if text.isascii() else "".join(map(plain, text))).split())
    if text.isascii():
        return re.findall(r"\w+|.", text)
    kinds = "".join("w" if is_word(char) and not unspaced(char) else "." for char in text)
    return [text[found.start() : found.end()] for found in re.finditer(r"w+|\.", kinds)]


def _folded(word: str) -> str:
    return word.lower() if word.isascii() else "".join(map(caseless, word))


def _keys(word: str, inflect: bool) -> list[str]:
    """What a word of the text may stand for in a term, the closest first."""
    keys = [word, _folded(word)]
    if inflect and word.isalpha():
        keys += [word.removesuffix("s"), *lemmas(keys[1])] if word[:-1].isupper() else lemmas(keys[1])
    return list(dict.fromkeys(keys))


def _walk(node: _TrieNode, keys: list[list[str]], at: int) -> Iterator[tuple[int, _TrieNode]]:
    """The terms that go on from ``node`` at a word, and where each ends."""
    if node.source:
        yield at, node
    for key in keys[at] if at < len(keys) else ():
        if key in node.children:
            yield from _walk(node.children[key], keys, at + 1)
