"""The runs of words in a transcript, and how much each sounds like a phrase. A rough guess, which the model checks."""

import codecs
import itertools
import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...constraints.characters import is_word, unspaced
from ...constraints.lazy.prose import count_sentences
from ...constraints.vocabulary import Vocabulary

_LONGEST_SPAN = 16  # tokens
_FEATURES = 1024
# Latin letters that are easily heard for each other, much as in Soundex.
_ALIKE = str.maketrans("eiouybwvcgqxzjdn", "aaaaapafkkkssstm", "h")


class TokenSpan(NamedTuple):
    start: int  # in tokens
    end: int
    text: str  # with the space before it


def spans(vocabulary: Vocabulary, tokens: Sequence[int]) -> list[TokenSpan]:
    """Those that begin and end with a whole word, within one sentence."""
    decoder, text, offsets = codecs.getincrementaldecoder("utf-8")("replace"), "", {0: 0}
    for at, token in enumerate(tokens, 1):
        text += decoder.decode(vocabulary.pieces[token])
        if vocabulary.pieces[token] and not decoder.getstate()[0]:
            offsets[at] = len(text)
    cuts = [at for at, offset in offsets.items() if not _inside_word(text[max(0, offset - 1) : offset + 1])]
    pairs = (pair for pair in itertools.combinations(cuts, 2) if pair[1] - pair[0] <= _LONGEST_SPAN)
    found = (TokenSpan(start, end, text[offsets[start] : offsets[end]]) for start, end in pairs)
    return [
        one
        for one in found
        if one.text.strip()
        and is_word(one.text.lstrip()[0])
        and is_word(one.text[-1])
        and count_sentences(one.text) == 1
    ]


def _inside_word(pair: str) -> bool:
    return len(pair) == 2 and all(is_word(char) and not unspaced(char) for char in pair)


def likeness(phrases: Sequence[str], texts: Sequence[str]) -> np.ndarray:
    """[phrases, texts], from 0 to 1: shared letters and sounds, and a like length."""
    (first, sizes), (second, other_sizes) = _features(phrases), _features(texts)
    lengths = np.minimum.outer(sizes, other_sizes) / np.maximum.outer(sizes, other_sizes)
    return (0.2 + 0.8 * first @ second.T) * np.sqrt(lengths)


def _features(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Hashed counts of letters, sounds and their pairs [texts, features], of length 1, and the number of letters."""
    counts, sizes = np.zeros((len(texts), _FEATURES), np.float32), np.ones(len(texts))
    for row, text in enumerate(texts):
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))
        sounds = re.sub(r"(.)\1+", r"\1", letters.replace("ph", "f").translate(_ALIKE)).upper()
        consonants = sounds.replace("A", "")
        pairs = (
            a + b for run in (f"^{letters}$", f"<{sounds}>", f"({consonants})") for a, b in itertools.pairwise(run)
        )
        for feature in (*letters, *consonants, *pairs):
            counts[row, zlib.crc32(feature.encode()) % _FEATURES] += 1
        sizes[row] = max(1, len(letters))
    return counts / np.linalg.norm(counts, axis=1, keepdims=True), sizes
