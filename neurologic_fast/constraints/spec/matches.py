"""Where in a text each clause is met."""

import re

from ..formula import AtMost, Clause, Regex, occurrences, required
from ..lazy.base import BREAK, LazyAutomaton
from ..lazy.phrases import nfa_of
from ..program import Program
from .json_values import values_of

Span = tuple[int, int]


def matches_of(program: Program, text: str, before: str) -> list[Span | None]:
    """For each clause that was given. ``before`` is the prompt's last character."""
    if not (spec := program.spec):
        return program.matches(text, before)
    values, places = values_of(text) if spec.is_json else (text, [(at, at + 1) for at in range(len(text))])
    before = "" if spec.is_json else before
    found = program.matches(values.replace(BREAK, "\0"), before)[: len(program.clauses)]
    for clause, rule in zip(spec.clauses, spec.rules, strict=False):
        found.append(_match(clause, spec.counts[rule.counts[0]].automaton, values, before))
    return [span and (places[span[0]][0], places[span[1] - 1][1]) for span in map(found.__getitem__, program.places)]


def _match(clause: Clause, automaton: LazyAutomaton, text: str, before: str) -> Span | None:
    """The occurrence that completes its count."""
    phrases, n = required(clause), occurrences(clause)
    if isinstance(clause, AtMost) or not phrases or automaton.count(text, before) < n:
        return None
    if len(phrases) == 1 and isinstance(phrases[0], Regex):
        strings = re.finditer(f"[^{BREAK}]+", text)
        nfa = nfa_of(phrases[0].text)
        spans = [(s.start() + start, s.start() + end) for s in strings for start, end in nfa.spans(s[0])]
        return spans[n - 1] if len(spans) >= n else None
    node, sure, end = automaton.start(before), 0, 0
    for at, char in enumerate(text, 1):
        node, matches = automaton.walk(node, char)
        sure += matches
        end = (end or at) if sure + node.at_end >= n else 0  # more letters can undo a match
        if sure >= n:
            break
    return next((at for at in reversed(range(end)) if automaton.count(text[at:end], text[:at][-1:])), 0), end
