"""Text as the automata read it: the UTF-8 of its plain characters, with a mark of its kind around each.

No UTF-8 holds the marks, so a word boundary is one more symbol to match.

    BEFORE x AFTER            no word character
    INSIDE x, CAPITAL x       a word character
    UNSPACED x UNSPACED_END   one of a script without spaces
    x                         an accent, which belongs to the character before it
"""

import functools
import itertools
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from neurologic_kernels.trie import AFTER, BEFORE, CHAR_SYMBOLS, PAD

from . import characters

INSIDE, CAPITAL, UNSPACED, UNSPACED_END = 0xFC, 0xFB, 0xFA, 0xF9
SPACE = bytes([BEFORE, ord(" "), AFTER])
_CODE_POINTS = 0x110000


class Normalization(NamedTuple):
    """How text becomes symbols."""

    ignore_case: bool
    exact: bool = False  # every character stands for itself, as in a stop string


@functools.cache
def aliases(loose: bool) -> bytes:
    """For ``bytes.translate``: the symbol that each counts as in an ordinary phrase.

    Under ``loose``, a character of a script without spaces ends a word beside it. It does for bans, so that a Latin
    name cannot hide in Chinese text.
    """
    unspaced = bytes([BEFORE, AFTER] if loose else [INSIDE, UNSPACED_END])
    return bytes.maketrans(bytes([*b"\n\t", CAPITAL, UNSPACED, UNSPACED_END]), bytes([*b"  ", INSIDE]) + unspaced)


@functools.lru_cache(1 << 12)
def _marked(char: str, capital: bool) -> bytes:
    data = char.encode(errors="surrogatepass")
    if not characters.is_word(char):
        return bytes([BEFORE, *data, AFTER])
    unspaced = characters.unspaced(char)
    lead = [] if characters.is_accent(char) else [UNSPACED if unspaced else CAPITAL if capital else INSIDE]
    return bytes([*lead, *data, *[UNSPACED_END] * unspaced])


def _symbols_of(char: str, normalization: Normalization) -> bytes:
    parts = char if normalization.exact else characters.plain(char)
    if not normalization.ignore_case:
        return b"".join([_marked(part, False) for part in parts])
    return b"".join(map(_caseless, "I" if char == "İ" else parts))


@functools.lru_cache(1 << 12)  # the parts of composed characters repeat
def _caseless(part: str) -> bytes:
    return b"".join([_marked(low, part.isupper()) for low in characters.caseless(part)])


class _Translation(dict[int, str]):
    """For ``str.translate``: each character's symbols, as the Latin-1 characters of the same numbers."""

    def __init__(self, normalization: Normalization) -> None:
        self._normalization = normalization

    def __missing__(self, point: int) -> str:
        return self.setdefault(point, _symbols_of(chr(point), self._normalization).decode("latin-1"))


_translation = functools.cache(_Translation)


def symbols(text: str, normalization: Normalization) -> bytes:
    return text.translate(_translation(normalization)).encode("latin-1")


def left_context(before: str) -> int:
    """The symbol that the text ``before`` leaves for what follows it, or PAD inside a word."""
    last = symbols(" " + before, Normalization(ignore_case=False))[-1]
    return last if last in (AFTER, UNSPACED_END) else PAD


@functools.cache
def _usual() -> tuple[np.ndarray, list[int]]:
    """The packed symbols of each code point if it stands for itself, and the code points that may not."""
    everything = np.arange(_CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    word, unspaced = np.zeros((2, _CODE_POINTS), dtype=bool)
    for run in re.finditer(r"\w+", everything):
        word[run.start() : run.end()] = True
    for low, high in characters.UNSPACED:
        unspaced[low : high + 1] = True
    table = np.empty(_CODE_POINTS, np.int64)
    for size, (low, high) in enumerate(itertools.pairwise((0, 0x80, 0x800, 0x10000, _CODE_POINTS)), 1):
        own, data = slice(low, high), everything[low:high].encode(errors="surrogatepass")
        places = table[own].view(np.uint8).reshape(-1, 8)  # the first is the lowest byte
        places[:] = [PAD] * CHAR_SYMBOLS + [0] * (8 - CHAR_SYMBOLS)
        places[:, 1 : size + 1] = np.frombuffer(data, np.uint8).reshape(-1, size)
        places[:, 0], places[:, size + 1] = BEFORE, AFTER
        places[word[own], 0], places[word[own], size + 1] = INSIDE, PAD
        places[word[own] & unspaced[own], 0], places[word[own] & unspaced[own], size + 1] = UNSPACED, UNSPACED_END
    unusual = [
        ord(char)
        for char in itertools.chain(everything[:0x20000], everything[0x2F800:0x2FA20], everything[0xE0000:0xE0200])
        if char < "\u2100"
        or unicodedata.category(char) not in ("Lo", "So", "Cn", "Co", "Cs")
        or not unicodedata.is_normalized("NFKD", char)
        or char.lower() != char.upper()
    ]
    return table, unusual


@functools.cache
def char_table(normalization: Normalization) -> tuple[np.ndarray, bytes]:
    """``TokenText.chars``, and the symbols of the long characters, which must open ``TokenText.symbols``."""
    usual, unusual = _usual()
    table, long = usual.copy(), bytearray()
    for point in unusual:
        data = _symbols_of(chr(point), normalization)
        if len(data) <= CHAR_SYMBOLS:
            table[point] = int.from_bytes(data.ljust(CHAR_SYMBOLS, bytes([PAD])), "little")
        else:
            table[point] = ~(len(long) << 8 | len(data))
            long += data
    return table, bytes(long)
