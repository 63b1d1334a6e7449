"""Phrases and clauses as users give them, checked and put in one form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import limits
from ..errors import ConstraintError

_SOLVER_STEPS = 2000  # past these a formula is given the benefit of the doubt, and the search reports what is unmet


@dataclass(frozen=True)
class Not:
    """In a clause: this phrase does not appear."""

    phrase: str


Literal = str | Not
Clause = list[Literal]


def listed(value: Any, what: str) -> list[Any]:
    """A lone item stands for a list of one. Sets are sorted, so that a result does not depend on hashing."""
    if value is None:
        return []
    if isinstance(value, str | Not | Mapping):
        return [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise ConstraintError(f"{what} must be a string or a list, not {value!r}")
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)


def checked_text(text: Any, what: str) -> str:
    if not isinstance(text, str):
        raise ConstraintError(f"{what} must be a string, not {text!r}")
    if not text:
        raise ConstraintError(f"{what} is empty: ''")
    limits.check(f"the length of {what} ({text[:30]!r}...)", len(text), limits.PHRASE_CHARACTERS)
    if not text.isascii() and any(char == "\ufffd" or "\ud800" <= char <= "\udfff" for char in text):
        raise ConstraintError(f"{what} holds a broken character, so its encoding was lost on the way: {text!r}")
    return text


def checked_phrase(phrase: Any, where: str) -> str:
    if not checked_text(phrase, f"a phrase in {where}").strip():
        raise ConstraintError(f"a phrase in {where} is blank: {phrase!r}")
    return phrase.strip()


def checked_clauses(clauses: Any, where: str) -> list[Clause]:
    result = []
    for number, clause in enumerate(listed(clauses, where), 1):
        literals = [_literal(literal, where) for literal in listed(clause, f"clause {number} of {where}")]
        if not literals:
            raise ConstraintError(f"clause {number} of {where} is empty: {clause!r}")
        result.append(list(dict.fromkeys(literals)))
    return result


def _literal(literal: Any, where: str) -> Literal:
    if isinstance(literal, Mapping) and set(literal) == {"not"}:  # how JSON writes it
        literal = Not(literal["not"])
    return Not(checked_phrase(literal.phrase, where)) if isinstance(literal, Not) else checked_phrase(literal, where)


def required(clause: Clause) -> list[str]:
    return [literal for literal in clause if isinstance(literal, str)]


def negated(clause: Clause) -> list[str]:
    return [literal.phrase for literal in clause if isinstance(literal, Not)]


def conflict(rules: Sequence[frozenset[int]]) -> list[int]:
    """Indices of rules that cannot hold together, or none. A rule is a disjunction of signed variable numbers."""
    if _satisfiable(list(rules)):
        return []
    core = list(range(len(rules)))
    for index in range(len(rules)):
        rest = [other for other in core if other != index]
        if not _satisfiable([rules[other] for other in rest]):
            core = rest
    return core


def _satisfiable(rules: list[frozenset[int]]) -> bool:
    """DPLL, on the shortest rule first."""
    stack = [rules]
    for _ in range(_SOLVER_STEPS):
        if not stack:
            return False
        rules = stack.pop()
        used = frozenset().union(*rules)
        rules = [rule for rule in rules if all(-literal in used for literal in rule)]  # the others are easily met
        if not rules:
            return True
        shortest = min(rules, key=len)
        for literal in shortest:
            stack.append([rule - {-literal} for rule in rules if literal not in rule])
    return True
