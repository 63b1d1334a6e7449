"""Phrases and clauses as users give them, checked and put in one form."""

import math
import numbers
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..common import limits
from ..errors import ConstraintError
from .characters import plain, visible

LONGEST_ENDING = 4
BAR_WARNING = "a bar in a phrase is written as it stands"


@dataclass(frozen=True)
class Pattern:
    """A phrase in which ``*`` is any run of word characters, or none."""

    text: str

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"


@dataclass(frozen=True)
class Regex:
    """A phrase in the syntax of Python's ``re``. It matches where ``re.search`` does: as written, inside words too."""

    text: str

    def __repr__(self) -> str:
        return f"Regex({self.text!r})"


class Cased:
    """Marks a phrase whose words with a capital inside match only as they are written."""


class CasedText(str, Cased):
    pass


class CasedPattern(Pattern, Cased):
    pass


class Stem(Pattern):
    """Each star is an ending, of at most ``LONGEST_ENDING`` letters."""


class CasedStem(Stem, Cased):
    pass


Phrase = str | Pattern | Regex


@dataclass(frozen=True)
class Not:
    """In a clause: this phrase does not appear."""

    phrase: Phrase


@dataclass(frozen=True)
class AtLeast:
    """A clause that is met by ``n`` occurrences of its phrases, which do not overlap."""

    n: int
    phrases: Any  # a phrase or a list of alternatives

    def __iter__(self) -> Iterator[Phrase]:
        return iter(listed(self.phrases, "the phrases of AtLeast"))


@dataclass(frozen=True)
class AtMost:
    """A clause that holds while its phrases occur at most ``n`` times in all."""

    n: int
    phrases: Any

    def __iter__(self) -> Iterator[Phrase]:
        return iter(listed(self.phrases, "the phrases of AtMost"))


Literal = Phrase | Not
Clause = list[Literal] | AtLeast | AtMost
_COUNTS: dict[str, type[AtLeast | AtMost]] = {"at_least": AtLeast, "at_most": AtMost}


def text_of(phrase: Phrase) -> str:
    return phrase.text if isinstance(phrase, Pattern | Regex) else phrase


def is_words(phrase: Phrase) -> bool:
    """Whether its text can be read as words, with or without stars."""
    return not isinstance(phrase, Regex)


def listed(value: Any, what: str) -> list[Any]:
    """A lone item stands for a list of one. Sets are sorted, so that a result does not depend on hashing."""
    if value is None:
        return []
    if isinstance(value, str | Pattern | Regex | Not | AtLeast | AtMost | Mapping):
        return [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise ConstraintError(f"{what} must be a string or a list, not {value!r}")
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)


def checked_text(text: Any, what: str, longest: int = limits.PHRASE_CHARACTERS) -> str:
    if not isinstance(text, str):
        raise ConstraintError(f"{what} must be a string, not {text!r}")
    if not text:
        raise ConstraintError(f"{what} is empty: ''")
    limits.check(f"the length of {what} ({text[:30]!r}...)", len(text), longest)
    if not text.isascii() and any(char == "\ufffd" or "\ud800" <= char <= "\udfff" for char in text):
        raise ConstraintError(f"{what} holds a broken character, so its encoding was lost on the way: {text!r}")
    return text


def checked_phrase(phrase: Any, where: str) -> Phrase:
    if isinstance(phrase, Mapping) and set(phrase) == {"pattern"}:  # how JSON writes it
        phrase = Pattern(phrase["pattern"])
    elif isinstance(phrase, Mapping) and set(phrase) == {"regex"}:
        phrase = Regex(phrase["regex"])
    if isinstance(phrase, Regex):
        return Regex(checked_text(phrase.text, f"a Regex in {where}", limits.REGEX_CHARACTERS))
    given = checked_text(text_of(phrase), f"a phrase in {where}")
    # A joiner inside an emoji is kept for the spelling, though it does not count in a match.
    seen = visible(given)
    text = given.strip() if visible(given.strip()) == seen.strip() != "" else seen.strip() or seen
    if not text.strip() and not {"\n", "\t"} & set(map(plain, text)):
        raise ConstraintError(f"a phrase in {where} is blank: {given!r}")
    if isinstance(phrase, Pattern):
        if not visible(text).replace("*", "").strip():
            raise ConstraintError(f"{phrase!r} in {where} has nothing but stars, so any text would match it")
        limits.check(f"the number of stars in {phrase!r:.50}", text.count("*"), limits.PATTERN_STARS)
        return type(phrase)(text)
    return CasedText(text) if isinstance(phrase, Cased) else text


def warn_of_bars(phrases: Iterable[Phrase]) -> None:
    for phrase in phrases:
        if not isinstance(phrase, Regex) and re.search(r"\w ?\| ?\w", text_of(phrase)):
            parts = [part.strip() for part in text_of(phrase).split("|")]
            warnings.warn(f"{BAR_WARNING}: {phrase!r}. For alternatives, give a list: {parts!r}", stacklevel=2)


def checked_clauses(clauses: Any, where: str) -> list[Clause]:
    result: list[Clause] = []
    for number, clause in enumerate(listed(clauses, where), 1):
        if isinstance(clause, list | tuple) and len(clause) == 1 and isinstance(clause[0], AtLeast | AtMost | Mapping):
            clause = clause[0]
        for key, kind in _COUNTS.items():
            if isinstance(clause, Mapping) and set(clause) == {key, "phrases"}:
                clause = kind(clause[key], clause["phrases"])
        items = clause if isinstance(clause, AtLeast | AtMost) else listed(clause, f"clause {number} of {where}")
        literals = list(dict.fromkeys(_literal(literal, where) for literal in items))
        if not literals:
            raise ConstraintError(f"clause {number} of {where} is empty: {clause!r}")
        result.append(_counted(clause, literals) if isinstance(clause, AtLeast | AtMost) else literals)
    return result


def _counted(clause: AtLeast | AtMost, literals: list[Literal]) -> Clause:
    name, minimum = type(clause).__name__, int(isinstance(clause, AtLeast))
    if isinstance(clause.n, bool) or not isinstance(clause.n, numbers.Integral) or clause.n < minimum:
        raise ConstraintError(f"{name} needs a whole number of {minimum} or more, not {clause.n!r}")
    if negated(literals):
        raise ConstraintError(f"{name} counts phrases, and cannot hold Not(...): {clause!r}")
    counted = type(clause)(int(clause.n), literals)
    limits.check(f"the count of {name}", counted.n, limits.HOST_OCCURRENCES if on_host(counted) else limits.OCCURRENCES)
    return counted


def on_host(clause: Clause, kinds: Any = Regex) -> bool:
    """Whether the tensors' automata cannot match it, given the ``kinds`` of phrase that they cannot."""
    return isinstance(clause, AtMost) or any(isinstance(one, kinds) for one in (*required(clause), *negated(clause)))


def checked_bias(bias: Any) -> dict[Phrase, float]:
    if bias is not None and not isinstance(bias, Mapping):
        raise ConstraintError(f"bias must be a dict from phrases to weights, not {bias!r:.60}")
    limits.check("the number of phrases in bias", len(bias or ()), limits.BIASES)
    for phrase, weight in (bias or {}).items():
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not math.fabs(weight) <= 1e4:
            raise ConstraintError(f"the bias of {phrase!r} must lie between -10,000 and 10,000, not {weight!r}")
    return {checked_phrase(phrase, "bias"): float(weight) for phrase, weight in (bias or {}).items() if weight}


def _literal(literal: Any, where: str) -> Literal:
    if isinstance(literal, AtLeast | AtMost):
        name = type(literal).__name__
        raise ConstraintError(f"{name} is a clause of its own, and cannot be an alternative in one: {literal!r}")
    if isinstance(literal, Mapping) and set(literal) == {"not"}:
        literal = Not(literal["not"])
    return Not(checked_phrase(literal.phrase, where)) if isinstance(literal, Not) else checked_phrase(literal, where)


def required(clause: Clause) -> list[Phrase]:
    return [literal for literal in clause if not isinstance(literal, Not)]


def negated(clause: Clause) -> list[Phrase]:
    return [literal.phrase for literal in clause if isinstance(literal, Not)]


def occurrences(clause: Clause) -> int:
    return clause.n if isinstance(clause, AtLeast) else 1


def as_json(item: Any) -> Any:
    """What ``checked_clauses`` reads back."""
    for key, kind in _COUNTS.items():
        if isinstance(item, kind):
            return {key: item.n, "phrases": as_json(list(item))}
    if isinstance(item, Regex):
        return {"regex": item.text}
    if isinstance(item, list):
        return list(map(as_json, item))
    if isinstance(item, Not | dict):
        return {"not": as_json(item.phrase if isinstance(item, Not) else item["not"])}
    return {"pattern": item.text} if isinstance(item, Pattern) else item
