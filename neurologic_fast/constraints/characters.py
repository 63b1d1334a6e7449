"""Characters as a reader sees them: which look the same, and which make up words. docs/constraints.md has the rule."""

import bisect
import functools
import unicodedata

UNSPACED = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2E80, 0x312F),  # radicals, CJK punctuation, kana, bopomofo
    (0x3190, 0xA4CF),  # Han, Yi
    (0xF900, 0xFAFF),  # Han compatibility forms
    (0xFF61, 0xFF9F),  # half-width kana
    (0x20000, 0x3FFFF),  # Han extensions
)
UNSPACED_CLASS = "".join(f"{chr(low)}-{chr(high)}" for low, high in UNSPACED)  # for a regex, between brackets
# What NFC composes with the letter before it: accents, hamza, Hangul's vowels and finals, and kana's voicing marks.
_ACCENTS = ((0x0300, 0x036F), (0x0653, 0x0655), (0x1160, 0x11FF), (0x3099, 0x309A))
_INVISIBLE = (
    (0x00AD, 0x00AD), (0x200B, 0x200F), (0x202A, 0x202E), (0x2060, 0x2069), (0xFE00, 0xFE0F), (0xFEFF, 0xFEFF),
    (0xE0100, 0xE01EF),
)  # fmt: skip
_SAME = {
    **dict.fromkeys("‘’‚‛ʼ´‹›", "'"),
    **dict.fromkeys("“”„‟«»", '"'),
    **dict.fromkeys("‐‑", "-"),
    **dict.fromkeys("\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029", "\n"),
    "\t": "\t",
    **{chr(point): "" for low, high in _INVISIBLE for point in range(low, high + 1)},
}


def _bounds(ranges: tuple[tuple[int, int], ...]) -> list[int]:
    """A code point lies in one of the ranges if an odd number of these are at most it."""
    return [bound for low, high in ranges for bound in (low, high + 1)]


_UNSPACED_BOUNDS, _ACCENT_BOUNDS = _bounds(UNSPACED), _bounds(_ACCENTS)


def unspaced(char: str) -> bool:
    return bisect.bisect(_UNSPACED_BOUNDS, ord(char)) % 2 == 1


def is_accent(char: str) -> bool:
    return bisect.bisect(_ACCENT_BOUNDS, ord(char)) % 2 == 1


def is_word(char: str) -> bool:
    return char.isalnum() or char == "_" or unicodedata.category(char)[0] == "M"


@functools.lru_cache(1 << 12)
def plain(char: str) -> str:
    """The characters that it reads as, case aside."""
    if char in _SAME or char.isspace():
        return _SAME.get(char, " ")
    for form in ("NFKD", "NFD"):
        parts = unicodedata.normalize(form, char)
        if parts == char or all(is_word(part) == is_word(char) for part in parts):  # or "dog™" would read as one word
            return parts
    return char


def caseless(char: str) -> str:
    """For a character that ``plain`` gave. Turkish has two letters i, and either may stand for ours."""
    return "i" if char == "ı" else unicodedata.normalize("NFD", char.casefold())


def visible(text: str) -> str:
    return text if text.isascii() else "".join(char for char in text if _SAME.get(char) != "")
