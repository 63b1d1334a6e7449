"""Text as the automaton reads it: UTF-8, case-folded on request, with a mark on each side of a word boundary."""

import bisect
import functools
import itertools
import re
from typing import NamedTuple

import numpy as np

from neurologic_kernels.trie import AFTER, BEFORE, CHAR_SYMBOLS, PAD

_CODE_POINTS = 0x110000
_LAST_CASED = 0x1F000
_UNSPACED = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2E80, 0x312F),  # radicals, CJK punctuation, kana, bopomofo
    (0x3190, 0xA4CF),  # Han, Yi
    (0xF900, 0xFAFF),  # Han compatibility forms
    (0xFF61, 0xFF9F),  # half-width kana
    (0x20000, 0x3FFFF),  # Han extensions
)


class Normalization(NamedTuple):
    """How text becomes symbols."""

    ignore_case: bool
    # Whether a character of a script without spaces ends a word beside it. It does for bans, so that a Latin name
    # cannot hide in Chinese text; a required word has to meet the stricter rule of \w.
    loose: bool = False


def unspaced(char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in _UNSPACED)


@functools.cache
def _folded() -> np.ndarray:
    """One code point for each set that re.IGNORECASE treats as equal."""
    table = np.arange(_CODE_POINTS)
    first: dict[str, int] = {}
    for point in range(_LAST_CASED):
        char = chr(point)
        if char.lower() != char or char.upper() != char:
            key = char.lower()[0].upper()
            table[point] = ord(key) if len(key) == 1 else first.setdefault(key, point)
    return table


@functools.cache
def _boundaries(loose: bool) -> np.ndarray:
    table = np.ones(_CODE_POINTS, dtype=bool)
    everything = np.arange(_CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for run in re.finditer(r"\w+", everything):
        table[run.start() : run.end()] = False
    for low, high in _UNSPACED if loose else ():
        table[low : high + 1] = True
    return table


def is_boundary(char: str, loose: bool) -> bool:
    return bool(_boundaries(loose)[ord(char)])


@functools.cache
def char_table(normalization: Normalization) -> np.ndarray:
    """[code points] int64: the symbols of each character, as ``TokenText.chars`` holds them."""
    point = _folded() if normalization.ignore_case else np.arange(_CODE_POINTS)
    size = 1 + (point >= 0x80).astype(np.int64) + (point >= 0x800) + (point >= 0x10000)
    packed = np.array([0, 0, 0xC0, 0xE0, 0xF0])[size] | point >> 6 * (size - 1)
    for place in range(1, 4):
        byte = 0x80 | (point >> 6 * np.maximum(size - 1 - place, 0)) & 0x3F
        packed |= np.where(place < size, byte << 8 * place, 0)
    marked = _boundaries(normalization.loose)[point]
    packed = np.where(marked, BEFORE | packed << 8 | AFTER << 8 * (size + 1), packed)
    size += 2 * marked
    return packed | (int.from_bytes(bytes([PAD] * CHAR_SYMBOLS)) >> 8 * size << 8 * size)


class _Translation(dict[int, str]):
    """For ``str.translate``: each character's symbols, as the Latin-1 characters of the same numbers."""

    def __init__(self, normalization: Normalization) -> None:
        self.table = char_table(normalization)

    def __missing__(self, point: int) -> str:
        symbols = int(self.table[point]).to_bytes(CHAR_SYMBOLS, "little").rstrip(bytes([PAD]))
        return self.setdefault(point, symbols.decode("latin-1"))


_translation = functools.cache(_Translation)


def symbols(text: str, normalization: Normalization) -> bytes:
    return text.translate(_translation(normalization)).encode("latin-1")


def pattern(phrase: str, normalization: Normalization, whole_words: bool) -> bytes:
    """The symbols that a text holds exactly when it holds the phrase."""
    left = bytes([AFTER]) if whole_words and not unspaced(phrase[0]) else b""
    right = bytes([BEFORE]) if whole_words and not unspaced(phrase[-1]) else b""
    return left + symbols(phrase, normalization) + right


def find(
    groups: list[list[bytes]], text: str, before: str, normalization: Normalization
) -> list[tuple[int, int] | None]:
    """For each group of patterns, the span of ``text`` that ends first among those that hold one."""
    parts = [symbols(char, normalization) for char in text]
    lead = bytes([AFTER]) if not before or is_boundary(before, normalization.loose) else b""
    data, starts = (
        b"".join([lead, *parts, bytes([BEFORE])]),
        list(itertools.accumulate(map(len, parts), initial=len(lead))),
    )
    spans = []
    for group in groups:
        found = [(at + len(one), at) for one in group if (at := data.find(one)) >= 0]
        end, start = min(found, default=(0, 0))
        spans.append((bisect.bisect_left(starts, start), bisect.bisect_right(starts, end) - 1) if found else None)
    return spans
