"""The constraint compiler: one request's formula, as automata and spellings."""

import bisect
import contextlib
import copy
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from neurologic_kernels.trie import BEFORE

from ..common import limits
from ..errors import ConstraintError, InputError
from .allowed import checked_allowed, lift
from .automaton import Automaton, Entry, TooManyStates, aho_corasick, compile_phrases
from .banlist import BanList, Bans, nodes_in
from .contradictions import check_consistent, check_spelling
from .formats.validator import KEYWORD
from .formula import (
    AtLeast,
    AtMost,
    Cased,
    Clause,
    Not,
    Pattern,
    Phrase,
    Regex,
    checked_bias,
    checked_clauses,
    checked_phrase,
    checked_text,
    listed,
    negated,
    occurrences,
    on_host,
    required,
    text_of,
    warn_of_bars,
)
from .inflect import inflections
from .letter_case import only_case
from .phrases import MatchRules, has_inner_capital, sample, word_start
from .rules import HostRules
from .shape import LENGTHS, SOURCES, Shape
from .solver import conflict
from .sources.source import SourcePool
from .spans import Span
from .spellings import OFFERED, Speller, Spelling, count_constraint_tokens
from .symbols import Normalization, left_context, symbols
from .traits import Traits, traits_of, with_fields
from .vocabulary import Vocabulary

STOP_NORMALIZATION = Normalization(ignore_case=False, exact=True)
_ARENA_NODES = 8192  # the largest table of bans that is worth copying into the arena
_NAMED_RULES = 6
_FIELD_PHRASES = ("include", "exclude", "clauses", "allow")
_FIELD_SWITCHES = ("ordered", "inflect", "ignore_case", "whole_words")


class Program:
    """One request's formula, which never changes. ``Constraints`` describes the arguments.

    ``terms`` are a glossary's clauses, which keep no order and are inflected already. ``given`` has every clause.
    Those that automata of at most ``states`` can match in tensors are ``clauses``, and ``host`` has the others.
    ``fields`` has a program for each x-constraints of its schema, whose sources come from the pool ``sources``.
    """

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
        bias: Any = None,
        terms: Sequence[Clause] = (),
        shape: Shape = Shape(),  # noqa: B008
        spans: Sequence[Span] = (),
        states: int = limits.REQUEST_PATTERN_STATES,
        allow: Any = None,
        sources: SourcePool | None = None,
    ) -> None:
        self.tokenizer = tokenizer  # the vocabulary holds it only weakly
        self.vocabulary = Vocabulary.of(tokenizer)
        self.normalization, self._whole_words = Normalization(ignore_case), whole_words
        included, general = checked_clauses(include, "include"), checked_clauses(clauses, "clauses")
        if any(map(negated, included)):
            raise ConstraintError("Not(...) belongs in clauses, not in include")
        shared, banned = _sorted_bans(exclude)
        lone = [clause for clause in general if len(negated(clause)) == 1 and not required(clause)]
        banned += [negated(clause)[0] for clause in lone]
        given, bias = included + [clause for clause in general if clause not in lone], checked_bias(bias)
        warn_of_bars([*banned, *bias, *(phrase for clause in given for phrase in required(clause))])
        counted = sum(1 if on_host(clause) else occurrences(clause) for clause in (*given, *terms))
        limits.check("the number of clauses", counted, limits.CLAUSES)
        if inflect:
            given, banned = list(map(_inflected, given)), [form for phrase in banned for form in _forms(phrase)]
            bias = checked_bias({form: weight for one, weight in bias.items() for form in _forms(one)} | bias)
        self.given = [*given, *terms]
        limits.check("the number of phrases in clauses", sum(len([*c]) for c in self.given), limits.CLAUSE_PHRASES)
        self.in_order = len(included) if ordered else 0  # how many of the first of those keep their order
        own = [Bans(banned, ignore_case, whole_words, states)] if banned else []
        self._all_bans, self.allowed, lifted = own + shared, checked_allowed(allow), []
        for lists in (own, shared):
            for at, bans in enumerate(lists):
                lists[at], more = lift(bans, self.allowed)
                lifted += more
        self.ban_lists = [bans for bans in own + shared if bans.phrases]
        short = own and own[0].phrases and len(own[0].automaton.edges) <= _ARENA_NODES
        self.ban_automaton = own[0].automaton if short else None
        self.long_bans = tuple(self.ban_lists[1:] if short else self.ban_lists)  # each keeps a table of its own
        self.stops = [checked_text(text, "a stop string") for text in listed(stop, "stop")]
        stops = [(symbols(text, STOP_NORMALIZATION), 0) for text in self.stops]
        self.stop_automaton = aho_corasick(stops) if stops else None
        self.opens_anywhere, self.case = False, only_case(own + shared)
        self.following: Sequence[str] | None = None  # the texts that may come after it, if it is part of a longer one

        rules = MatchRules(self.normalization, whole_words)
        for kinds in (Regex, Regex | Pattern):
            with contextlib.suppress(TooManyStates):
                entries = self._divide(bias, kinds)
                self.automaton = self._compiled(entries, own, rules, states)
                break
        self._bans_in = {
            entry.phrase: ban for entry in entries if (ban := self._ban_in(sample(self._cased(entry.phrase))))
        }
        self._check_consistent()
        self._check_order()
        self.spellings = self._spell()

        self.shape, self.derived = shape, dict[Any, Any]()  # the second is for tables that the adapters build from it
        self.host: HostRules | None = None
        others = [clause for clause in self.given if on_host(clause, kinds)]
        bias = {phrase: weight for phrase, weight in bias.items() if phrase not in self.bias}
        if others or bias or spans or lifted or shape != Shape() or any(bans.on_host for bans in own + shared):
            self.host = HostRules(self.vocabulary, shape, others, own + shared, bias, spans, rules, inflect, lifted)
            check_consistent(self.host, self.given, own + shared, rules)
            check_spelling(self.host, self.vocabulary)
        self._sources = sources or SourcePool()
        names = dict.fromkeys(self.host.json.schema.rules_of.values()) if self.host and self.host.json else {}
        limits.check(f"the number of distinct {KEYWORD}", len(names), limits.FIELD_RULES)
        self.fields = {name: self._field(json.loads(name), own + shared) for name in names}

    def _field(self, rules: dict[str, Any], bans: Sequence[Bans]) -> "Program":
        """``bans`` hold in every string."""
        known = (*_FIELD_PHRASES, *_FIELD_SWITCHES, *LENGTHS, *SOURCES)
        if unknown := [name for name in rules if name not in known]:
            raise ConstraintError(f"{KEYWORD} has the unknown key {unknown[0]!r:.60}. Known: {', '.join(known)}")
        given = {name: rules[name] for name in (*_FIELD_PHRASES, *_FIELD_SWITCHES) if rules.get(name) is not None}
        try:
            for name in (name for name in _FIELD_SWITCHES if not isinstance(given.get(name, True), bool)):
                raise ConstraintError(f"{name} must be true or false, not {given[name]!r:.40}")
            matching: dict[str, Any] = {"ignore_case": self.normalization.ignore_case, "whole_words": self._whole_words}
            given["allow"] = [*checked_allowed(given.get("allow")), *self.allowed]
            field = Program(self.tokenizer, **matching | given, shape=Shape.of(rules, self._sources))
            for phrase in field.allowed:
                if phrase not in self.allowed and (found := [ban for own in bans for ban in own.find_all(phrase)]):
                    raise ConstraintError(
                        f"a field's allow cannot lift the ban of {found[0]!r}, which is not the field's"
                    )
            for clause in (one for one in field.given if not isinstance(one, AtMost) and not negated(one)):
                texts = [phrase for phrase in required(clause) if isinstance(phrase, str)]
                if len(texts) == len(required(clause)) and all(map(self._ban_in, texts)):
                    reason = f"{clause!r:.100} holds the banned {self._ban_in(texts[0])!r}"
                    raise ConstraintError(f"the constraints contradict each other: {reason}")
        except InputError as error:
            raise type(error)(f"in {KEYWORD}: {error}") from None
        return field

    def _divide(self, bias: dict[Phrase, float], kinds: Any) -> list[Entry]:
        """Takes the clauses and biases without those ``kinds`` of phrase for the tensors, and gives their entries."""
        hosted = [on_host(clause, kinds) for clause in self.given]
        self.clauses = [clause for clause, away in zip(self.given, hosted, strict=True) if not away]
        self.bias = {phrase: weight for phrase, weight in bias.items() if not isinstance(phrase, kinds)}
        self.ordered = hosted[: self.in_order].count(False)
        # Where each given clause stands among ``clauses`` and then the host's rules.
        self.places = np.argsort(hosted, kind="stable").argsort().tolist()

        # To the search, each earlier occurrence that an AtLeast needs is a clause too. These follow the caller's.
        self.goals = [(index, occurrences(clause)) for index, clause in enumerate(self.clauses)]
        self.goals += [(index, count) for index, maximum in self.goals for count in range(1, maximum)]
        self.negated = list(dict.fromkeys(phrase for clause in self.clauses for phrase in negated(clause)))
        # A flag counts occurrences: there is one for each goal, each negated phrase and each phrase with a bias.
        flags: dict[int, tuple[int, ...]] = {}
        for flag, (index, _) in enumerate(self.goals):
            flags[index] = (*flags.get(index, ()), flag)
        entries = [Entry(p, own, len(own) > 1) for index, own in flags.items() for p in required(self.clauses[index])]
        return entries + [Entry(p, (flag,)) for flag, p in enumerate([*self.negated, *self.bias], len(self.goals))]

    def _compiled(self, entries: list[Entry], bans: list[Bans], rules: MatchRules, states: int) -> Automaton | None:
        # A banned alternative would seem to meet its clause inside a longer one, as "cat" does in "cat" + "ch".
        lost = [
            entry
            for entry in entries[: len(entries) - len(self.negated) - len(self.bias)]
            for own in bans
            if (
                own.find(entry.phrase, rules.whole_words)
                if isinstance(entry.phrase, str)
                else entry.phrase in own.phrases
            )
        ]
        others = {entry.flags for entry in entries if entry not in lost}
        matched = [entry for entry in entries if entry not in lost or entry.flags not in others]
        return compile_phrases(matched, rules, states) if entries else None

    def _cased(self, phrase: Phrase) -> Phrase:
        """In the only case that the bans leave, if it may be written so."""
        free = self.case and self.normalization.ignore_case and not isinstance(phrase, Cased)
        return type(phrase)(self.case(text_of(phrase))) if self.case and free else phrase

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """The sizes that it needs of the matcher's tensors."""
        flags = len(self.goals) + len(self.negated)
        return {
            "clauses": max(1, len(self.goals)),
            "flags": max(1, flags + len(self.bias)),
            "negated_flags": flags if self.negated else 0,
            "spellings": max(1, len(self.spellings)),
            "longest": max((len(spelling.tokens) for spelling in self.spellings), default=1),
            "constraint_tokens": count_constraint_tokens(self.spellings, len(self.goals), self.opens_anywhere),
        }

    @property
    def unconstrained(self) -> bool:
        return not (self.clauses or self.ban_lists or self.bias or self.host)

    @property
    def traits(self) -> Traits:
        traits = traits_of(self.host, bool(self.clauses), self.bias.values(), bool(self.ban_lists))
        return with_fields(traits, [field.traits for field in self.fields.values()]) if self.fields else traits

    @property
    def phrase_tokens(self) -> int:
        """To write the shortest spelling of each of ``clauses``."""
        shortest: dict[int, int] = {}
        for one in self.spellings:
            shortest[one.clause] = min(len(one.tokens), shortest.get(one.clause, len(one.tokens)))
        return sum(shortest.get(flag, 0) for flag in range(len(self.goals)))

    @property
    def tokens_needed(self) -> int:
        fields = sum(field.tokens_needed for field in self.fields.values())
        return self.phrase_tokens + fields + (self.host.tokens_needed if self.host else 0)

    @property
    def recasing(self) -> Callable[[str], str] | None:
        """``case``, unless that would change JSON's own words."""
        if self.traits.copies:  # its text has the source's case
            return None
        schema = self.host and self.host.json and self.host.json.schema
        own = json.dumps([True, schema.constants, list(map(bytes.decode, schema.named_keys))]) if schema else ""
        return self.case if self.case and self.case(own) == own else None

    @property
    def exact_phrases(self) -> list[str]:
        """The required phrases with both cases inside a word, such as "iPhone", which look wrong in any other."""
        phrases = (one for clause in self.clauses for one in required(clause) if isinstance(one, str))
        return [] if self.case else [one for one in phrases if has_inner_capital(one)]

    def refuse_host_rules(self, reason: str) -> None:
        """``reason`` says why, after the name of the first of them."""
        if host := self.host:
            names: list[object] = [host.shape.format, *(name for name in SOURCES if getattr(host.shape, name))]
            names += ["allow" if self.allowed and host.lifts else None]
            names += [*(rule.name for rule in (*host.rules, *host.anchored, *host.kept)), "a bias"]
            raise ConstraintError(f"{next(filter(None, names))!s:.80} {reason}")

    def tensors_only(self) -> "Program":
        """Without its host rules, and without its stop strings, which must wait for those too."""
        other = copy.copy(self)
        other.host, other.stops, other.stop_automaton, other.shape = None, [], None, Shape()
        other.fields = {}
        return other

    def for_search(self) -> "Program":
        """What the tensors of a search can match, for its groups and its lookahead. They read tokens as they stand."""
        host = self.host
        if not host or not (host.json or host.masked):
            return self.tensors_only()
        phrases = [*self.bias, *(one for clause in self.clauses for one in (*required(clause), *negated(clause)))]
        hidden = set(re.findall(r"\w+|\S", " ".join(span.text + " " + span.source for span in host.spans).casefold()))
        plain = all(
            isinstance(one, str) and hidden.isdisjoint(re.findall(r"\w+|\S", one.casefold())) for one in phrases
        )
        if host.json or not plain or not self._whole_words:
            return self.without_constraints()
        other = self.tensors_only()
        other.ban_lists, other.ban_automaton, other.long_bans = [], None, ()
        return other

    def bans_only(self) -> "Program":
        return self.lacking([1] * len(self.goals), stop=[])

    def stops_only(self) -> "Program":
        return self if self.unconstrained else Program(self.tokenizer, stop=self.stops)

    def without_constraints(self) -> "Program":
        return Program(self.tokenizer)

    def with_schema(self, schema: Any, stop: Sequence[str] = ()) -> "Program":
        """Its bans with their exceptions, and nothing else of it."""
        return Program(
            self.tokenizer,
            exclude=self._all_bans,
            stop=stop,
            ignore_case=self.normalization.ignore_case,
            whole_words=self._whole_words,
            shape=Shape(json_schema=schema),
            allow=self.allowed,
            sources=self._sources,
        )

    def followed_by(self, texts: Sequence[str]) -> "Program":
        other = copy.copy(self)
        other.following = texts
        return other

    def lacking(self, met: Sequence[int], stop: list[str]) -> "Program":
        """The same bans, and the phrases of the goals that are not ``met``."""
        counts = Counter(index for (index, _), done in zip(self.goals, met, strict=False) if not done)
        ways = {
            index: [one for one in required(self.clauses[index]) if one not in self._bans_in]
            for index in sorted(counts)
        }
        clauses = [AtLeast(counts[index], some) if counts[index] > 1 else some for index, some in ways.items() if some]
        rules = {"ignore_case": self.normalization.ignore_case, "whole_words": self._whole_words}
        other = Program(self.tokenizer, terms=clauses, stop=stop, **rules)  # type: ignore[arg-type]
        other.ordered = sum(index < self.ordered for index, some in ways.items() if some)
        other.ban_lists, other.ban_automaton, other.long_bans = self.ban_lists, self.ban_automaton, self.long_bans
        return other.anywhere()

    def anywhere(self) -> "Program":
        """The same formula, with spellings for the start of a sentence, and for after a line break or markup."""
        other = copy.copy(self)
        vars(other).pop("widths", None)
        other.opens_anywhere = True
        if self.normalization.ignore_case and not self.case:
            other.spellings = list(dict.fromkeys(self.spellings + self._spell(capital=True)))
        return other

    def mentioned(self, text: str) -> list[bool]:
        """For each clause, whether ``text`` has one of its phrases."""
        flags = self.raised(text) if self.automaton and text.strip() else set()
        return [at in flags for at in range(len(self.clauses))]

    def raised(self, text: str) -> set[int]:
        """The flags that are up wherever ``text`` stands as a phrase."""
        return set(np.flatnonzero(self.fired(text).any(0)).tolist())

    def negated_in(self, text: str, before: str) -> set[Phrase]:
        """The phrases of ``Not`` that ``text`` holds. ``before`` is the prompt's last character."""
        if not (self.negated and self.automaton):
            return set()
        fired = self.automaton.flags[nodes_in(self.automaton, text, self.normalization, True, before)]
        return {phrase for flag, phrase in enumerate(self.negated, len(self.goals)) if fired[:, flag].any()}

    def fired(self, text: str) -> np.ndarray:
        """[symbols, flags]: where in that phrase they go up."""
        assert self.automaton
        return self.automaton.flags[nodes_in(self.automaton, text, self.normalization, self._whole_words)]

    def matches(self, text: str, before: str) -> list[tuple[int, int] | None]:
        """For each clause, the span of ``text`` that first meets it. ``before`` is the prompt's last character."""
        if not self.automaton:
            return []
        automaton, parts = self.automaton, [symbols(char, self.normalization) for char in text]
        data, starts = b"".join([*parts, bytes([BEFORE])]), list(itertools.accumulate(map(len, parts), initial=0))

        def flags(start: int, stop: int) -> np.ndarray:  # [symbols, flags], from a character up to a symbol
            context = left_context(before + text[:start][-4:])
            return automaton.flags[automaton.path(bytes([context]) + data[starts[start] : stop])[1:]]

        spans: list[tuple[int, int] | None] = []
        for flag, (clause, fired) in enumerate(zip(self.clauses, flags(0, len(data)).T, strict=False)):
            if fired.sum() < occurrences(clause):
                spans.append(None)
                continue
            stop = int(np.flatnonzero(fired)[occurrences(clause) - 1]) + 1
            end = bisect.bisect_right(starts, stop) - 1
            start = next((at for at in reversed(range(end)) if flags(at, stop)[-1:, flag].any()), 0)
            starred = any(isinstance(phrase, Pattern) and phrase.text[0] == "*" for phrase in required(clause))
            spans.append((word_start(text, start) if starred else start, end))
        return spans

    def _ban_in(self, text: str) -> Phrase | None:
        return next(filter(None, (bans.find(text, self._whole_words) for bans in self.ban_lists)), None)

    def _check_consistent(self) -> None:
        if not self._bans_in and not self.negated:
            return
        # A variable for each negated phrase, which is its flag plus one, and then for each other phrase.
        numbers = {phrase: flag for flag, phrase in enumerate(self.negated, 1 + len(self.goals))}
        phrases = list(dict.fromkeys(phrase for clause in self.clauses for phrase in required(clause)))
        for phrase in phrases:
            numbers.setdefault(phrase, 1 + len(self.goals) + len(numbers))
        rules = [({*map(numbers.get, required(c)), *(-numbers[p] for p in negated(c))}, repr(c)) for c in self.clauses]
        for phrase in phrases:
            if ban := self._bans_in.get(phrase):
                rules.append(({-numbers[phrase]}, f"{phrase!r} holds the banned {ban!r}"))
            for flag in sorted(self.raised(sample(phrase))) if self.negated else ():
                if 0 <= (at := flag - len(self.goals)) < len(self.negated) and self.negated[at] != phrase:
                    rules.append(({-numbers[phrase], flag + 1}, f"{phrase!r} holds {self.negated[at]!r}"))
        if core := conflict([frozenset(filter(None, rule)) for rule, _ in rules]):
            named = "; ".join(f"{rules[index][1]:.100}" for index in core[:_NAMED_RULES])
            more = f"; and {len(core) - _NAMED_RULES} more" if len(core) > _NAMED_RULES else ""
            raise ConstraintError(f"the constraints contradict each other: {named}{more}")

    def _check_order(self) -> None:
        """Order is that of first mention, so a phrase cannot come after one that holds it."""
        for earlier, clause in enumerate(self.clauses[: self.ordered]):
            for later in sorted(set.intersection(*(self.raised(sample(phrase)) for phrase in required(clause)))):
                if earlier < later < self.ordered and occurrences(self.clauses[later]) <= occurrences(clause):
                    raise ConstraintError(
                        f"{self.clauses[later]!r} cannot first appear after {clause!r}, which holds it"
                    )

    def _spell(self, capital: bool = False) -> list[Spelling]:
        speller, spellings = Speller(self.vocabulary, self.normalization.ignore_case, self._ban_in), []
        heaviest = set(sorted(self.bias, key=lambda phrase: -self.bias[phrase])[:OFFERED])
        wanted = [(flag, required(self.clauses[index])) for flag, (index, _) in enumerate(self.goals)]
        first = len(self.goals) + len(self.negated)
        wanted += [(flag, [phrase]) for flag, phrase in enumerate(self.bias, first) if self.bias[phrase] > 0]
        for flag, phrases in wanted:
            phrases = [phrase for phrase in phrases if phrase not in self._bans_in]
            found = speller.spellings(list(map(self._cased, phrases)), flag, capital)
            if phrases and not found and not capital:
                raise ConstraintError(f"the tokenizer cannot spell {' or '.join(map(repr, phrases))}")
            spellings += [one._replace(offered=flag < first or phrases[0] in heaviest) for one in found]
        return spellings


def _sorted_bans(exclude: Any) -> tuple[list[Bans], list[Phrase]]:
    items = [exclude] if isinstance(exclude, BanList) else listed(exclude, "exclude")
    items = [item.__wrapped__ if isinstance(item, BanList) else item for item in items]
    groups = [listed(item, "a phrase in exclude") or [item] for item in items if not isinstance(item, Bans)]
    lists = list(dict.fromkeys(item for item in items if isinstance(item, Bans) and (item.phrases or item.on_host)))
    return lists, [checked_phrase(phrase, "exclude") for group in groups for phrase in group]


def _forms(phrase: Phrase) -> Sequence[Phrase]:
    return [phrase] if isinstance(phrase, Pattern | Regex) else inflections(phrase)


def _inflected(clause: Clause) -> Clause:
    if negated(clause):
        raise ConstraintError(f"inflect cannot expand a clause with {Not.__name__}(...): list the forms in {clause!r}")
    forms: list[Any] = list(dict.fromkeys(form for phrase in required(clause) for form in _forms(phrase)))
    return type(clause)(clause.n, forms) if isinstance(clause, AtLeast | AtMost) else forms
