"""The runs of whole words in a source, as a trie that grows only where a text goes.

llguidance's substring grammars know no boundaries but white space and no other case, and refuse a million characters.
"""

import functools
import itertools
import threading
from collections.abc import Sequence

import numpy as np

from ..characters import is_word, unspaced
from ..lazy.base import TEXT_BREAK

_SPACE, _BREAK = ord(" "), ord(TEXT_BREAK)


class RunNode:
    """A text of ``depth`` characters, which begins at the places ``order[low:high]`` of its index."""

    __slots__ = ("children", "depth", "ends_word", "has_word", "high", "low")

    def __init__(self, low: int, high: int, depth: int, has_word: bool, ends_word: bool) -> None:
        self.low, self.high, self.depth, self.has_word, self.ends_word = low, high, depth, has_word, ends_word
        self.children: dict[str, RunNode] | None = None


class RunIndex:
    """For ``texts`` whose only white space is single spaces. ``text`` has them all, with a break after each.

    A run may have up to ``longest_gap`` characters of white space in place of each space.
    """

    def __init__(self, texts: Sequence[str], longest_gap: int) -> None:
        self.longest_gap = longest_gap
        parts = [text + TEXT_BREAK for text in texts]
        self.text = "".join(parts) or TEXT_BREAK
        starts = zip(itertools.accumulate(map(len, parts), initial=0), parts, strict=False)
        self.starts = [start for start, part in starts if any(map(str.isalnum, part))]  # of the texts that have words
        self._codes = np.frombuffer(self.text.encode("utf-32-le", "surrogatepass"), "<u4")
        self.alphabet = {chr(code) for code in np.flatnonzero(np.bincount(self._codes)).tolist()}
        self.boundaries = self._boundaries()  # [characters]: a word may end before it, or begin with it
        self._order = np.flatnonzero(self.boundaries & (self._codes != _SPACE) & (self._codes != _BREAK))
        self.root, self._sorting = RunNode(0, len(self._order), 0, False, False), threading.Lock()

    def children(self, node: RunNode) -> dict[str, RunNode]:
        if node.children is None:
            with self._sorting:
                node.children = self._split(node) if node.children is None else node.children
        return node.children

    def ends(self, node: RunNode, maximum: int) -> list[int]:
        """Where in ``text`` some of the node's occurrences end."""
        return (self._order[node.low : min(node.high, node.low + maximum)] + node.depth).tolist()

    def rest_of_word(self, at: int, needs_word: bool) -> str:
        """From ``at`` up to a boundary. With ``needs_word`` it has a letter or digit, unless the text ends first."""
        end = at
        while self.text[end] != TEXT_BREAK and (needs_word or not self.boundaries[end]):
            needs_word, end = needs_word and not self.text[end].isalnum(), end + 1
        return self.text[at:end]

    @functools.cached_property
    def folded(self) -> str:
        """``text`` in lower case, with each character in its place."""
        return self.text.replace("İ", "i").replace("’", "'").lower()

    def _split(self, node: RunNode) -> dict[str, RunNode]:
        """It sorts the node's places by their next character, so that a child's places are a range of them."""
        places, children = self._order[node.low : node.high], {}
        codes = self._codes[places + node.depth]
        firsts = [0] if len(places) else []
        if len(places) > 1 and codes.min() != codes.max():
            order = codes.astype(np.min_scalar_type(codes.max())).argsort(kind="stable")  # by radix, if they are small
            places[:], codes = places[order], codes[order]
            firsts += (np.flatnonzero(np.diff(codes)) + 1).tolist()
        for first, last in zip(firsts, [*firsts[1:], len(places)], strict=False):
            if (char := chr(codes[first])) != TEXT_BREAK:
                has_word, depth = node.has_word or char.isalnum(), node.depth + 1
                ends_word = has_word and char != " " and bool(self.boundaries[places[first:last] + depth].any())
                children[char] = RunNode(node.low + first, node.low + last, depth, has_word, ends_word)
        return children

    def _boundaries(self) -> np.ndarray:
        """No boundary lies in "1,250" or in "can't". One lies before the "'s" of "Ann's"."""
        codes = np.pad(self._codes, 2, constant_values=_SPACE)

        def where(chars: Sequence[str] | str) -> np.ndarray:
            table = np.zeros(int(codes.max()) + 1, bool)
            table[[ord(char) for char in chars if char in self.alphabet]] = True
            return table[codes]

        letters = list(filter(is_word, self.alphabet))
        word, digit = where([one for one in letters if not unspaced(one)]), where([*filter(str.isdecimal, letters)])
        combining = where([one for one in letters if not one.isalnum() and one != "_"]) & np.roll(where(letters), 1)
        in_number = where(".,") & np.roll(digit, 1) & np.roll(digit, -1)
        apostrophe = where("'’") & np.roll(word, 1) & np.roll(word, -1)
        possessive = apostrophe & np.roll(where("s"), -1) & ~np.roll(word, -2)
        inside = word | in_number | apostrophe
        return ~(combining | (inside & np.roll(inside, 1) & ~possessive))[2:-2]
