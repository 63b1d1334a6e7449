"""A request's rules that tensors cannot match: regexes, counts, formats, word lists, sources and kept spans."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ConstraintError
from .allowed import BanOutside, Lifted
from .banlist import Bans
from .counts import CharacterCount, Count, Ending, FullMatch, Length, Opening, Steered
from .formats.grammar import Grammar
from .formats.json_text import JsonText
from .formats.lark import lark_grammar
from .formula import AtMost, Clause, Phrase, Regex, negated, occurrences, required
from .lazy.phrases import counter, nfa_of
from .lazy.prose import Characters, EndsWith, Sentences, StartsWith, Words
from .lazy.regex import RegexAutomaton
from .lazy.wordlist import ListedWords
from .phrases import MatchRules
from .shape import Shape
from .sources.numbers import NumbersFrom
from .sources.runs import Copied, Quotes, Runs
from .spans import MASK, PLACEHOLDERS, Nesting, Span, bounded
from .vocabulary import Vocabulary

_FILLERS = ("and", "OK", "I", "so")  # a completion's words where any will do


class Rule(NamedTuple):
    """It holds if any of its counts does."""

    name: Clause | str
    counts: Sequence[Count]


class HostRules:
    """``rules`` begin with those of ``clauses``. In JSON they read the strings' values, and ``anchored`` all of it.

    Where the model writes masks for the ``spans``, the rules ``of_masks`` read those, and the others the returned text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        shape: Shape,
        clauses: Sequence[Clause],
        bans: Sequence[Bans],
        bias: dict[Phrase, float],
        spans: Sequence[Span],
        matching: MatchRules,
        inflect: bool,
        lifted: Sequence[Lifted] = (),
    ) -> None:
        self._vocabulary, self.shape, self.clauses, self.spans = vocabulary, shape, clauses, spans
        self.bans = [rule for own in bans for rule in self._ban_rules(own)]
        self.lifts = bool(lifted)
        outside = [BanOutside(vocabulary, one, matching) for one in lifted]
        self.bans += [Rule(_ban_name(one.bans), [count]) for one, count in zip(lifted, outside, strict=True)]
        self.rules = [Rule(clause, self._clause_counts(clause, matching)) for clause in clauses] + self.bans
        self.rules += self._shape_rules(inflect)
        self.sourced = self._source_counts()
        self.masked = any(span.text != span.source for span in spans)
        self.kept = self._span_rules([span._replace(text=span.source) for span in spans], PLACEHOLDERS)
        self.of_masks = self._span_rules(spans, MASK) if self.masked else []
        self.biases = [Steered(vocabulary, counter([one], matching), weight=weight) for one, weight in bias.items()]
        self.anchored = self._anchored_rules()
        for count in (count for rule in self.kept for count in rule.counts if shape.ends_with and count.minimum):
            count.reserved = min(count.minimum, count.automaton.count(shape.ends_with or "", " "))

        def banned(text: str) -> Phrase | None:
            found = [own.find(text, True) or own.find_on_host(text, True) for own in bans]
            found += [one.bans[0] for one, count in zip(lifted, outside, strict=True) if not count.holds(text, "")]
            return next(filter(None, found), None)

        self.json = None if shape.json_schema is None else JsonText(vocabulary, shape.json_schema, banned)
        self.format: Grammar | FullMatch | None = self.json
        if shape.grammar is not None:
            self.format = lark_grammar(vocabulary, shape.grammar)
        elif shape.regex is not None:
            if posix := re.search(r"\[:\^?[a-z]{4,6}:\](?=[^\[]*\]|\[:)", shape.regex):  # re would take its letters
                raise ConstraintError(f"regex has {posix[0]}, which Python's syntax lacks. Give the characters")
            self.format = FullMatch(vocabulary, nfa_of(shape.regex, True))

    @property
    def counts(self) -> list[Count]:
        return [count for rule in (*self.rules, *self.anchored, *(self.of_masks or self.kept)) for count in rule.counts]

    @property
    def tokens_needed(self) -> int:
        """A generous guess, for a default limit."""
        counts = [*self.counts, *([self.format] if isinstance(self.format, FullMatch) else [])]
        own = sum(
            one.minimum * (1 + one.automaton.root.distance) for one in counts if isinstance(one, Steered | FullMatch)
        )
        ends = len(self.shape.starts_with or "") + len(self.shape.ends_with or "")
        words = max(self.shape.min_words or 0, 16 * (self.shape.min_sentences or 0), (self.shape.min_chars or 0) // 4)
        return own + words + ends // 3 + 2 * bool(ends)

    def _clause_counts(self, clause: Clause, matching: MatchRules) -> list[Count]:
        vocabulary, wanted = self._vocabulary, required(clause)
        if isinstance(clause, AtMost):
            return [Count(vocabulary, counter(wanted, matching._replace(ban=True)), maximum=clause.n)]
        absent = [Count(vocabulary, counter([phrase], matching), maximum=0) for phrase in negated(clause)]
        return [Steered(vocabulary, counter(wanted, matching), occurrences(clause)), *absent] if wanted else absent

    def _ban_rules(self, bans: Bans) -> list[Rule]:
        groups: list[list[Phrase]] = [[one] for one in bans.on_host if isinstance(one, Regex)]
        groups.append([one for one in bans.on_host if not isinstance(one, Regex)])
        return [
            Rule(_ban_name(own), [Count(self._vocabulary, counter(own, bans.rules), maximum=0)])
            for own in filter(None, groups)
        ]

    def _source_counts(self) -> list[Count]:
        vocabulary, shape, counts = self._vocabulary, self.shape, list[Count]()
        if shape.span_of and not shape.span_of.runs.starts:
            raise ConstraintError("the source of span_of has no word")
        if shape.span_of:
            counts.append(Copied(vocabulary, Runs(shape.span_of.runs), required=shape.json_schema is None))
        if shape.quotes_from:
            counts.append(Copied(vocabulary, Quotes(shape.quotes_from.runs)))
        if shape.numbers_from:
            counts.append(NumbersFrom(vocabulary, shape.numbers_from.numerals))
        return counts

    def _span_rules(self, spans: Sequence[Span], kind: str) -> list[Rule]:
        vocabulary, rules = self._vocabulary, []
        for text in dict.fromkeys(span.text for span in spans):
            own = [span for span in spans if span.text == text]
            expression = min((bounded(text, span.before, span.after) for span in own), key=len)
            n = sum(len(re.findall(expression, span.text)) for span in spans)
            rules.append(
                Rule(f"keep {own[0].source!r}", [Steered(vocabulary, RegexAutomaton(nfa_of(expression)), n, n)])
            )
        if spans:
            n = sum(len(re.findall(kind, span.text)) for span in spans)
            others = Count(vocabulary, RegexAutomaton(nfa_of(kind)), maximum=n)
            rules.append(Rule("keep: no other placeholder or tag", [others]))
            rules.append(
                Rule("keep: the order of tags and placeholders", [Count(vocabulary, Nesting(spans), maximum=0)])
            )
        return rules

    def _shape_rules(self, inflect: bool) -> list[Rule]:
        vocabulary, shape, rules = self._vocabulary, self.shape, []
        if shape.only_words:
            rules.append(Rule("only_words", [Count(vocabulary, ListedWords(shape.only_words, inflect), maximum=0)]))
        fillers = sorted(shape.only_words.words[:256], key=len)[:4] if shape.only_words else _FILLERS
        units = ("sentences", Length, Sentences), ("words", Length, Words), ("chars", CharacterCount, Characters)
        for unit, length, kind in units:
            automaton = kind(fillers)
            if minimum := getattr(shape, f"min_{unit}"):
                rules.append(Rule(f"min_{unit}={minimum}", [length(vocabulary, automaton, minimum)]))
            if maximum := getattr(shape, f"max_{unit}"):
                rules.append(Rule(f"max_{unit}={maximum}", [length(vocabulary, automaton, maximum=maximum)]))
        return rules

    def _anchored_rules(self) -> list[Rule]:
        rules = []
        if text := self.shape.starts_with:
            rules.append(Rule(f"starts_with={text!r}", [Opening(self._vocabulary, StartsWith(text), 1, 1)]))
        if text := self.shape.ends_with:
            rules.append(Rule(f"ends_with={text!r}", [Ending(self._vocabulary, EndsWith([text]), 1)]))
        return rules


def _ban_name(phrases: Sequence[Phrase]) -> str:
    return f"the ban of {', '.join(map(repr, phrases)):.80}"
