"""The tokens that write a phrase. They only guide the search: any tokens that give the text meet a clause."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from neurologic_kernels.constants import OFFERED

from .characters import is_word, plain, unspaced, visible
from .formula import LONGEST_ENDING, Cased, Pattern, Phrase, Stem, text_of
from .phrases import has_inner_capital
from .vocabulary import Vocabulary

_WORD_FORMS, _PATTERN_FORMS = 5, 12


class Spelling(NamedTuple):
    tokens: tuple[int, ...]
    clause: int  # its flag, which for a phrase with a bias lies beyond the clauses
    opening: bool  # it has no leading space, so it can only follow a place that needs none
    gaps: tuple[int, ...] = ()  # after so many tokens, the model may add an ending before it goes on
    offered: bool = True  # else it is followed only once the model has begun it


class Speller(NamedTuple):
    vocabulary: Vocabulary
    ignore_case: bool
    banned: Callable[[str], object]

    def spellings(self, phrases: Sequence[Phrase], flag: int, capital: bool = False) -> list[Spelling]:
        found: dict[tuple[int, ...], Spelling] = {}
        for phrase in phrases:
            for parts in self._instances(phrase) if isinstance(phrase, Pattern) else [[text_of(phrase)]]:
                if capital and not isinstance(phrase, Cased) and not has_inner_capital(parts[0].split(" ")[0]):
                    parts = [parts[0][0].upper() + parts[0][1:], *parts[1:]]
                lower = self.ignore_case and not isinstance(phrase, Cased)
                found |= {one.tokens: one for one in self._spelled(parts, flag, lower)}
        return list(found.values())

    def _spelled(self, parts: list[str], flag: int, lower: bool) -> list[Spelling]:
        """The first form of the text that the tokenizer can write. An ending may follow each part."""
        first, spell = plain(visible(parts[0])[0])[0], self.vocabulary.spell
        for form in _equal_forms(lower):
            head, rest = form(parts[0]), [spell(" " + form(part)) for part in parts[1:]]
            spaced, bare = None if first.isspace() else spell(" " + head), spell(head)
            # A mark needs no boundary, and so can follow a word.
            ways = [(spaced, False), (bare, bool(spaced) and is_word(first) and not unspaced(first))]
            if all(rest) and (spaced or bare):
                pieces = [([start, *filter(None, rest)], opening) for start, opening in ways if start]
                return [
                    Spelling(
                        tuple(itertools.chain(*all_)), flag, opening, tuple(itertools.accumulate(map(len, all_[:-1])))
                    )
                    for all_, opening in pieces
                ]
        return []

    def _instances(self, pattern: Pattern) -> Iterator[list[str]]:
        """Texts that match, cut after each word that ends in a star."""
        words, longest = pattern.text.split(), LONGEST_ENDING if isinstance(pattern, Stem) else math.inf
        choices = sorted(
            itertools.islice(itertools.product(*(enumerate(self._words(word, longest)) for word in words)), 4096),
            key=lambda choice: sum(rank for rank, _ in choice),
        )
        texts = ([form for _, form in choice] for choice in choices)
        for forms in itertools.islice((one for one in texts if not self.banned(" ".join(one))), _PATTERN_FORMS):
            cut = "".join(form + ("\0" if word[-1] == "*" else " ") for form, word in zip(forms, words, strict=True))
            yield cut[:-1].split("\0")

    def _words(self, word: str, longest: float) -> list[str]:
        """A word without its stars, and the commonest that match it. A model writes those in tokens of their own."""
        if "*" not in word:
            return [word]
        bare, vocabulary = word.replace("*", ""), self.vocabulary
        found = vocabulary.words(" " + r"\w*".join(map(re.escape, word.split("*"))), _WORD_FORMS)
        if bare and word.rstrip("*") == bare and len(tokens := vocabulary.spell(" " + bare) or []) > 1:
            start = vocabulary.decode(tokens[:-1])
            if (" " + bare).startswith(start):
                found += [start + rest for rest in vocabulary.words(re.escape((" " + bare)[len(start) :]) + r"\w+", 2)]
        found = [form for form in found if len(form.strip()) - len(bare) <= longest]
        forms = [form for form in dict.fromkeys([bare, *map(str.strip, found)]) if form and not self.banned(form)]
        return forms or [word.replace("*", "s"), word.replace("*", "e")]


def _equal_forms(lower: bool) -> Iterator[Callable[[str], str]]:
    def plainly(text: str) -> str:
        return unicodedata.normalize("NFC", "".join(map(plain, text)))

    # A model writes composed accents, whichever form the phrase came in.
    yield from (lambda text: unicodedata.normalize("NFC", text), plainly)
    if lower:
        yield from (lambda text: plainly(text).lower(), lambda text: plainly(text).casefold())


def count_constraint_tokens(spellings: Sequence[Spelling], clauses: int, opens_anywhere: bool) -> int:
    """At the first token every spelling can start. Later the regular ones can, and those under way can go on."""

    def starts(some: Sequence[Spelling]) -> int:
        by_clause: dict[int, set[int]] = {}
        for one in some:
            by_clause.setdefault(min(one.clause, clauses), set()).add(one.tokens[0])
        biased = len(by_clause.pop(clauses, ()))
        return min(len({one.tokens[0] for one in some}), biased + sum(sorted(map(len, by_clause.values()))[-OFFERED:]))

    # Two spellings are under way together only if the last token lies inside both, or they wait in a gap.
    following: dict[int, set[int]] = {}
    for spelling in spellings:
        for token, after in itertools.pairwise(spelling.tokens):
            following.setdefault(token, set()).add(after)
    waiting = len({one.tokens[gap] for one in spellings for gap in one.gaps})
    offered = [one for one in spellings if one.offered]
    later = starts([one for one in offered if opens_anywhere or not one.opening])
    return max(starts(offered), later + waiting + max(map(len, following.values()), default=0))


def ends_open(phrase: Phrase) -> bool:
    return isinstance(phrase, Pattern) and text_of(phrase).endswith("*")
