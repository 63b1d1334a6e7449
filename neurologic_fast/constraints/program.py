"""The constraint compiler: one request's formula, as automata and spellings."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import limits
from ..errors import ConstraintError
from .automaton import Automaton
from .banlist import BanList, Bans
from .formula import Clause, Not, checked_clauses, checked_phrase, checked_text, conflict, listed, negated, required
from .inflect import inflections
from .symbols import Normalization, find, pattern, unspaced
from .vocabulary import Vocabulary

STOP_NORMALIZATION = Normalization(ignore_case=False)
_ARENA_NODES = 4096  # the largest table of bans that is worth copying into the arena


class Spelling(NamedTuple):
    """Tokens that write a required phrase. They only guide the search: any tokens that give the text meet a clause."""

    tokens: tuple[int, ...]
    clause: int
    opening: bool  # it has no leading space, so it can only follow a place that needs none


class Program:
    """One request's formula, which never changes. ``Constraints`` describes the arguments."""

    def __init__(
        self,
        tokenizer: Any,
        include: Any = None,
        exclude: Any = None,
        *,
        clauses: Any = None,
        ordered: bool = False,
        inflect: bool = False,
        stop: str | Iterable[str] | None = None,
        ignore_case: bool = True,
        whole_words: bool = True,
    ) -> None:
        self.tokenizer = tokenizer  # the vocabulary holds it only weakly
        self.vocabulary = Vocabulary.of(tokenizer)
        self.normalization, self._whole_words = Normalization(ignore_case), whole_words
        included, general = checked_clauses(include, "include"), checked_clauses(clauses, "clauses")
        if any(map(negated, included)):
            raise ConstraintError("Not(...) belongs in clauses, not in include")
        shared, banned = _sorted_bans(exclude)
        banned += [negated(clause)[0] for clause in general if len(clause) == 1 and negated(clause)]
        self.clauses = included + [clause for clause in general if len(clause) > 1 or required(clause)]
        limits.check("the number of clauses", len(self.clauses), limits.CLAUSES)
        if inflect:
            self.clauses = [_inflected(clause) for clause in self.clauses]
            banned = [form for phrase in banned for form in inflections(phrase)]
        limits.check("the number of phrases in clauses", sum(map(len, self.clauses)), limits.CLAUSE_PHRASES)
        self.ordered = len(included) if ordered else 0  # how many of the first clauses keep their order
        own = [Bans(banned, ignore_case, whole_words)] if banned else []
        self.ban_lists = own + shared
        short = own and len(own[0].automaton.edges) <= _ARENA_NODES
        self.ban_automaton = own[0].automaton if short else None
        self.long_bans = tuple(shared if short else self.ban_lists)  # each keeps a table of its own

        # The flags are one for each clause (one of its phrases has appeared), then one for each negated phrase.
        self.negated = list(dict.fromkeys(phrase for clause in self.clauses for phrase in negated(clause)))
        flagged = [(phrase, index) for index, clause in enumerate(self.clauses) for phrase in required(clause)]
        flagged += [(phrase, len(self.clauses) + index) for index, phrase in enumerate(self.negated)]
        patterns = [self.pattern(phrase) for phrase, _ in flagged]
        self.automaton = Automaton(patterns, [flag for _, flag in flagged]) if flagged else None
        self.stops = [checked_text(text, "a stop string") for text in listed(stop, "stop")]
        stops = [pattern(text, STOP_NORMALIZATION, False) for text in self.stops]
        self.stop_automaton = Automaton(stops) if stops else None
        self.opens_anywhere = False

        self._bans_in = {phrase: ban for phrase, _ in flagged if (ban := self._ban_in(phrase))}
        self._check_consistent()
        self._check_order()
        self.spellings = [spelling for index in range(len(self.clauses)) for spelling in self._spell(index)]

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """The sizes that it needs of the matcher's tensors."""
        flags = len(self.clauses) + len(self.negated)
        return {
            "clauses": max(1, len(self.clauses)),
            "flags": max(1, flags),
            "negated_flags": flags if self.negated else 0,
            "spellings": max(1, len(self.spellings)),
            "longest": max((len(spelling.tokens) for spelling in self.spellings), default=1),
            "constraint_tokens": _count_constraint_tokens(self.spellings, self.opens_anywhere),
        }

    @property
    def unconstrained(self) -> bool:
        return not self.clauses and not self.ban_lists

    @property
    def tokens_needed(self) -> int:
        """To write the shortest spelling of each clause."""
        shortest: dict[int, int] = {}
        for tokens, clause, _ in self.spellings:
            shortest[clause] = min(len(tokens), shortest.get(clause, len(tokens)))
        return sum(shortest.values())

    def stops_only(self) -> "Program":
        return self if self.unconstrained else Program(self.tokenizer, stop=self.stops)

    def anywhere(self) -> "Program":
        """The same formula, with spellings for the start of a sentence, and for after a line break or markup."""
        other = copy.copy(self)
        vars(other).pop("widths", None)
        other.opens_anywhere = True
        if self.normalization.ignore_case:
            capitals = [one for index in range(len(self.clauses)) for one in self._spell(index, capital=True)]
            other.spellings = list(dict.fromkeys(self.spellings + capitals))
        return other

    def matches(self, text: str, before: str) -> list[tuple[int, int] | None]:
        """For each clause, the span of ``text`` that first meets it. ``before`` is the prompt's last character."""
        patterns = [[self.pattern(phrase) for phrase in required(clause)] for clause in self.clauses]
        return find(patterns, text, before, self.normalization)

    def pattern(self, phrase: str) -> bytes:
        return pattern(phrase, self.normalization, self._whole_words)

    def _ban_in(self, phrase: str) -> str | None:
        return next(filter(None, (bans.find(phrase, self._whole_words) for bans in self.ban_lists)), None)

    def _check_consistent(self) -> None:
        if not self._bans_in and not self.negated:
            return
        numbers: dict[bytes, int] = {}

        def number(phrase: str) -> int:
            return numbers.setdefault(self.pattern(phrase), len(numbers) + 1)

        rules = [({*map(number, required(c)), *(-number(p) for p in negated(c))}, f"{c!r}") for c in self.clauses]
        rules += [({-number(phrase)}, f"{phrase!r} holds the banned {ban!r}") for phrase, ban in self._bans_in.items()]
        phrases = {self.pattern(phrase): phrase for clause in self.clauses for phrase in required(clause)}
        for part in self.negated:
            inner = self.pattern(part)
            holders = [phrase for outer, phrase in phrases.items() if inner in outer and inner != outer]
            rules += [({-number(phrase), number(part)}, f"{phrase!r} holds {part!r}") for phrase in holders]
        core = conflict([frozenset(rule) for rule, _ in rules])
        if core:
            raise ConstraintError("the constraints contradict each other: " + "; ".join(rules[i][1] for i in core))

    def _check_order(self) -> None:
        """Order is that of first mention, so a phrase cannot come after one that holds it."""
        patterns = [[self.pattern(phrase) for phrase in required(clause)] for clause in self.clauses[: self.ordered]]
        for later, inners in enumerate(patterns):
            for earlier, outers in enumerate(patterns[:later]):
                if all(any(inner in outer for inner in inners) for outer in outers):
                    raise ConstraintError(
                        f"{self.clauses[later]!r} cannot first appear after {self.clauses[earlier]!r}, which holds it"
                    )

    def _spell(self, index: int, capital: bool = False) -> list[Spelling]:
        spellings: dict[tuple[int, ...], bool] = {}
        phrases = [phrase for phrase in required(self.clauses[index]) if phrase not in self._bans_in]
        for phrase in [phrase[0].upper() + phrase[1:] for phrase in phrases] if capital else phrases:
            for form in (phrase, phrase.lower()) if self.normalization.ignore_case else (phrase,):
                spaced, bare = self.vocabulary.spell(" " + form), self.vocabulary.spell(form)
                if spaced:
                    spellings[tuple(spaced)] = False
                if bare:
                    spellings[tuple(bare)] = bool(spaced) and not unspaced(form[0])
                if spaced or bare:
                    break
        if phrases and not spellings:
            raise ConstraintError(f"the tokenizer cannot spell {' or '.join(map(repr, phrases))}")
        return [Spelling(tokens, index, opening) for tokens, opening in spellings.items()]


def _count_constraint_tokens(spellings: list[Spelling], opens_anywhere: bool) -> int:
    """At the first token every spelling can start. Later the regular ones can, and those under way can go on."""
    starts = {s.tokens[0] for s in spellings if opens_anywhere or not s.opening}
    # Two spellings are under way together only if the last token lies inside both.
    following: dict[int, set[int]] = {}
    for spelling in spellings:
        for token, after in zip(spelling.tokens, spelling.tokens[1:], strict=False):
            following.setdefault(token, set()).add(after)
    return max(len({s.tokens[0] for s in spellings}), len(starts) + max(map(len, following.values()), default=0))


def _sorted_bans(exclude: Any) -> tuple[list[Bans], list[str]]:
    items = [exclude] if isinstance(exclude, BanList) else listed(exclude, "exclude")
    groups = [listed(item, "a phrase in exclude") or [item] for item in items if not isinstance(item, BanList)]
    lists = list(dict.fromkeys(item.__wrapped__ for item in items if isinstance(item, BanList) and item))
    return lists, [checked_phrase(phrase, "exclude") for group in groups for phrase in group]


def _inflected(clause: Clause) -> Clause:
    if negated(clause):
        raise ConstraintError(f"inflect cannot expand a clause with {Not.__name__}(...): list the forms in {clause!r}")
    return list(dict.fromkeys(form for phrase in required(clause) for form in inflections(phrase)))
