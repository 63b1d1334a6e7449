"""A whole vocabulary through a lazy automaton at once."""

import codecs
import weakref
from typing import NamedTuple

import numpy as np

from ..characters import unspaced
from ..vocabulary import Vocabulary
from .base import LazyAutomaton, LazyState

_tries: "weakref.WeakKeyDictionary[Vocabulary, TokenTrie]" = weakref.WeakKeyDictionary()


class Outcomes(NamedTuple):
    """[vocab]: where each token leads."""

    nodes: list[LazyState]
    places: np.ndarray  # in ``nodes``
    matches: np.ndarray


class TokenTrie:
    """The tokens' texts, a level for each place. The start of a character at a token's end is left out."""

    @staticmethod
    def of(vocabulary: Vocabulary) -> "TokenTrie":
        return _tries.get(vocabulary) or _tries.setdefault(vocabulary, TokenTrie(vocabulary))

    def __init__(self, vocabulary: Vocabulary) -> None:
        decoded = [_whole_characters(piece) for piece in vocabulary.pieces]
        self.texts = [text or "" for text in decoded]
        self.valid = np.array([text is not None for text in decoded]) & vocabulary.written  # after a whole character
        self.continues_character = np.array([b"\x80" <= piece[:1] < b"\xc0" for piece in vocabulary.pieces])
        self.continues_word = np.array([text[:1].isalnum() and not unspaced(text[0]) for text in self.texts])
        lengths = np.array(list(map(len, self.texts)))
        points, chars = np.unique(np.frombuffer("".join(self.texts).encode("utf-32-le"), "<u4"), return_inverse=True)
        self.chars = list(map(chr, points))
        # For each level: its nodes' parents and characters, the tokens that end there, and their nodes.
        self.levels: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        starts, tokens = np.cumsum(lengths) - lengths, np.flatnonzero(lengths)
        parents = np.zeros(len(tokens), np.int64)
        while len(tokens):
            depth = len(self.levels)
            pairs, own = np.unique(parents * len(points) + chars[starts[tokens] + depth], return_inverse=True)
            ends = lengths[tokens] == depth + 1
            self.levels.append((pairs // len(points), pairs % len(points), tokens[ends], own[ends]))
            tokens, parents = tokens[~ends], own[~ends]


def _whole_characters(piece: bytes) -> str | None:
    try:
        return codecs.utf_8_decode(piece, "strict", False)[0]
    except UnicodeDecodeError:
        return None


class VocabularyWalker:
    def __init__(self, automaton: LazyAutomaton, vocabulary: Vocabulary) -> None:
        self._automaton, self._trie, first = automaton, TokenTrie.of(vocabulary), dict[object, int]()
        self._like = np.array([first.setdefault(automaton.kind(char), at) for at, char in enumerate(self._trie.chars)])

    def outcomes(self, start: LazyState) -> Outcomes:
        """Python steps once for each distinct pair of a state and a kind of character."""
        trie, numbers, nodes, width = self._trie, {start: 0}, [start], len(self._trie.chars)
        index, matches = np.zeros((2, len(trie.texts)), np.int64)
        at, so_far = np.zeros((2, 1), np.int64)
        for parents, chars, tokens, own in trie.levels:
            pairs, which = np.unique(at[parents] * width + self._like[chars], return_inverse=True)
            steps = [self._automaton.walk(nodes[pair // width], trie.chars[pair % width]) for pair in pairs.tolist()]
            at = np.array([numbers.setdefault(node, len(numbers)) for node, _ in steps])[which]
            so_far, nodes = so_far[parents] + np.array([found for _, found in steps])[which], list(numbers)
            index[tokens], matches[tokens] = at[own], so_far[own]
        return Outcomes(nodes, index, matches)
