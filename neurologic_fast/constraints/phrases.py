"""A phrase as the symbols that a text holds exactly when it holds the phrase."""

import itertools
import math
import re
import unicodedata
from typing import NamedTuple

from neurologic_kernels.trie import AFTER, BEFORE

from .characters import is_word
from .formula import Cased, Pattern, Phrase, Stem, text_of
from .symbols import CAPITAL, INSIDE, SPACE, UNSPACED, UNSPACED_END, Normalization, aliases, symbols

STAR, PLUS, ANY_CASE = 0xF8, 0xF7, 0xF6  # in a phrase alone: a run of word characters, one that is not empty, a lead
ENDING = 0xF5  # and a short run
_MAX_ORDERS = 64
_SPACES = re.compile(b"(?:%s)+" % SPACE)
_FILLER = "ǂ"  # a letter that no phrase is likely to hold


class MatchRules(NamedTuple):
    normalization: Normalization
    whole_words: bool
    ban: bool = False


class Form(NamedTuple):
    """One way in which a text can hold a phrase. The last symbol may be the first of the next character."""

    symbols: bytes
    ordinary: bool  # it has no star, and its symbols are under ``aliases``


def forms(phrase: Phrase, rules: MatchRules) -> list[Form]:
    text = text_of(phrase)
    if text.isspace():
        return [Form(symbols(text.replace("\r\n", "\n"), rules.normalization), False)]
    starred, cased = isinstance(phrase, Pattern), isinstance(phrase, Cased) and rules.normalization.ignore_case
    found = [form for variant in _variants(text) for form in _forms(variant, starred, cased, rules)]
    short = bytes.maketrans(bytes([STAR]), bytes([ENDING]))
    return (
        [form._replace(symbols=form.symbols.translate(short)) for form in found] if isinstance(phrase, Stem) else found
    )


def sample(phrase: Phrase) -> str:
    """A text that holds ``phrase``, and as little else as can be."""
    return phrase.text.replace("*", _FILLER) if isinstance(phrase, Pattern) else text_of(phrase)


def _forms(text: str, starred: bool, cased: bool, rules: MatchRules) -> list[Form]:
    if starred or cased:
        body = SPACE.join(_word(word, starred, cased, rules.normalization) for word in text.split())
    else:
        body = symbols(text, rules.normalization)
    # Whether a phrase occurs does not depend on a star at its end. But a required word has to be seen to its end.
    bare = body.lstrip(bytes([STAR]))
    core = bare.rstrip(bytes([STAR])) if rules.ban else bare
    left = rules.whole_words and bare is body and core[0] not in (BEFORE, UNSPACED, PLUS)
    endings = [bytes([BEFORE]), bytes([INSIDE])]  # anything but an accent
    if core[-1] == AFTER:
        endings = [b""]
    elif core[-1] in (STAR, PLUS) or (rules.whole_words and core is bare and core[-1] != UNSPACED_END):
        endings = endings[:1]
    ordinary = not cased and STAR not in core and PLUS not in core
    if ordinary or not cased:
        core = _SPACES.sub(SPACE, core.translate(aliases(rules.ban)))
    return [Form(bytes([AFTER] * left) + core + ending, ordinary) for ending in endings]


def _word(word: str, starred: bool, cased: bool, normalization: Normalization) -> bytes:
    if starred and not word.strip("*"):
        return bytes([PLUS])
    data = bytes([STAR]).join(symbols(part, normalization) for part in (re.split(r"\*+", word) if starred else [word]))
    if cased and not any(map(str.isupper, word[1:])):
        return data.translate(bytes.maketrans(bytes([INSIDE, CAPITAL]), bytes([ANY_CASE] * 2)))
    return data


def _variants(text: str) -> list[str]:
    """Several marks on one letter may come in any order, and each character of a text is read on its own."""
    if text.isascii():
        return [text]
    orders = []
    for stacked, group in itertools.groupby(unicodedata.normalize("NFD", text), lambda c: unicodedata.combining(c) > 0):
        run = "".join(group)
        ways = map("".join, itertools.permutations(run)) if stacked and len(run) <= 3 else [run]
        orders.append([way for way in dict.fromkeys(ways) if unicodedata.normalize("NFD", way) == run])
    few = math.prod(map(len, orders)) <= _MAX_ORDERS
    chosen = itertools.product(*orders) if few else [[ways[at] for ways in orders] for at in (0, -1)]
    # Signs such as "≠" are read whole, so the composed text is a variant too.
    return list(dict.fromkeys([unicodedata.normalize("NFC", text), *map("".join, chosen)]))


def has_inner_capital(text: str) -> bool:
    """As in "iPhone" or "McAdam", but not "NASA"."""
    return any(one.islower() and following.isupper() for one, following in itertools.pairwise(text))


def word_start(text: str, at: int) -> int:
    while at and is_word(text[at - 1]):
        at -= 1
    return at
