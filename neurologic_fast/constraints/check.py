"""The verdict on a returned text. It reads the text afresh, and knows nothing of the search that wrote it."""

import copy
import decimal
import functools
import itertools
import json
import re
from typing import NamedTuple

from .formula import AtMost, Clause, Regex, negated, occurrences, on_host, required
from .lazy.base import TEXT_BREAK, LazyAutomaton
from .lazy.phrases import nfa_of
from .program import Program
from .rules import HostRules, Rule
from .shape import Shape
from .sources.reading import SourcePlace, invented_numbers, place_in, quotations

Place = tuple[int, int]  # a start and an end in the text
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)(")?(\s*:)?', re.DOTALL)
_JSON_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_REMEMBERED = 256
_CHARACTER = re.compile(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u[0-9a-fA-F]{4}|\\[\"\\/bfnrt]|[^\\]")


class Verdict(NamedTuple):
    unmet: list[Clause | str]  # the clauses in the caller's order, and then the names of the other rules
    matches: list[Place | None]  # for each clause
    copied: list[SourcePlace]  # for each span and quote that its source has


class FieldJudge:
    """Of the values that x-constraints are about. It notes where their spans and quotes come from."""

    def __init__(self, program: Program) -> None:
        self._fields, self._copied = program.fields, dict[str, tuple[list[SourcePlace], int]]()
        self._verdict = functools.lru_cache(_REMEMBERED)(lambda name, value: check(self._fields[name], value, ""))

    def faults(self, name: str, value: str | float) -> list[str]:
        if not isinstance(value, str):
            return _number_faults(self._fields[name].shape, [str(value)])
        unmet, _, copied = self._verdict(name, value)
        if copied and not unmet:
            self._copied[value] = copied, 1 + self._copied.get(value, ([], 0))[1]
        return [one if isinstance(one, str) else f"the clause {one!r}" for one in unmet]

    def take(self, value: str) -> list[SourcePlace]:
        """The places for one of the times that it has judged ``value``. A string without rules may be the same."""
        copied, times = self._copied.pop(value, ([], 1))
        self._copied |= {value: (copied, times - 1)} if times > 1 else {}
        return copied


def check(program: Program, text: str, before: str, cut_at: int | None = None) -> Verdict:
    """``before`` is the prompt's last character. ``cut_at`` is the limit on tokens, if that has cut the text."""
    host, values, places, keys = program.host, text, None, list[str]()
    if host and host.json:
        (values, places, keys), before = _strings(text), ""
    plain = values.replace(TEXT_BREAK, "\0")
    found, absent = program.matches(plain, before), set(program.negated) - program.negated_in(plain, before)
    holds = [bool(place or absent & set(negated(one))) for one, place in zip(program.clauses, found, strict=True)]
    names: list[Clause | str] = [f"the ban of {ban!r}" for ban in _bans_in(program, plain, before)]
    copied: list[SourcePlace] = []
    if host:
        clauses, others = host.rules[: len(host.clauses)], host.rules[len(host.clauses) :] + host.kept
        found += [_match(rule.name, rule.counts[0].automaton, values, before) for rule in clauses]
        holds += [_holds(rule, values, before) for rule in clauses]
        names += [rule.name for rule in others if not _holds(rule, values, before)]
        names += [rule.name for rule in host.anchored if not _holds(rule, text, "")]
        judge = FieldJudge(program)
        names += _format_faults(program, host, text, keys, cut_at, judge)
        for value in values.split(TEXT_BREAK) if host.sourced or program.fields else ():
            faults, own = _source_faults(host.shape, value, before) if value or not host.json else ([], [])
            names, copied = [*names, *faults], [*copied, *(own or judge.take(value))]
        names += _number_faults(host.shape, _JSON_NUMBER.findall(_STRING.sub("", text))) if host.json else []
    found, holds = [found[at] for at in program.places], [holds[at] for at in program.places]
    for at in _out_of_order(program, found):
        holds[at] = False
    unmet = [copy.copy(clause) for clause, own in zip(program.given, holds, strict=True) if not own]
    if places:
        found = [one and (places[one[0]][0], places[one[1] - 1][1]) for one in found]
    return Verdict([*unmet, *names], found, copied)


def _holds(rule: Rule, text: str, before: str) -> bool:
    return any(count.holds(text, before) for count in rule.counts)


def _bans_in(program: Program, text: str, before: str) -> list[object]:
    return list(filter(None, (bans.find(text, True, before) for bans in program.ban_lists)))


def _source_faults(shape: Shape, text: str, before: str) -> tuple[list[str], list[SourcePlace]]:
    """Also the places of its span and its quotes."""
    faults, places = [], list[SourcePlace | None]()
    if shape.span_of:
        places.append(place_in(shape.span_of, text, quoted=False))
        faults += [] if places[-1] else [f"span_of: the source lacks {text!r:.60}"]
    for quote, closed in quotations(text) if shape.quotes_from else ():
        assert shape.quotes_from
        places.append(place_in(shape.quotes_from, quote, quoted=True))
        faults += [] if places[-1] else [f"quotes_from: the source lacks {quote!r:.60}"]
        faults += [] if closed else [f"quotes_from: the quote {quote!r:.60} is not closed"]
    if shape.numbers_from:
        invented = invented_numbers(text, shape.numbers_from, opens_line=before in ("", "\n"))
        faults += [f"numbers_from: the source lacks {number:.60}" for number in dict.fromkeys(invented)]
    return faults, list(filter(None, places))


def _number_faults(shape: Shape, numbers: list[str]) -> list[str]:
    """For numbers of JSON, which may have a sign and an exponent."""
    source = shape.numbers_from
    plain = (format(decimal.Decimal(number).copy_abs(), "f") for number in numbers)
    return (
        [f"numbers_from: the source lacks {one:.60}" for one in plain if not source.numerals.has(one)] if source else []
    )


def _format_faults(
    program: Program, host: HostRules, text: str, keys: list[str], cut_at: int | None, judge: FieldJudge
) -> list[str]:
    faults = []
    if host.json:
        for key in (key for key in keys if key.encode(errors="replace") not in host.json.schema.named_keys):
            if _bans_in(program, key, "") or not all(_holds(rule, key, "") for rule in host.bans):
                faults.append(f"a ban, in the key {key!r:.60}")
        fault = host.json.schema.validator.fault(text, judge.faults)
    else:
        fault = None if not host.format or host.format.holds(text, "") else "the text does not match it"
    if fault and cut_at is not None:
        fault = f"the text is not whole within max_new_tokens={cut_at}"
    return [*faults, f"{host.shape.format}: {fault}"] if fault else faults


def _out_of_order(program: Program, found: list[Place | None]) -> list[int]:
    """A regex can go on matching after it is first met, so only its start is sure to come before the next clause."""
    met = [(at, place) for at, place in enumerate(found[: program.in_order]) if place]
    return [
        later
        for (earlier, (start, end)), (later, (_, later_end)) in itertools.pairwise(met)
        if later_end <= (start if on_host(program.given[earlier]) else end)
    ]


def _strings(text: str) -> tuple[str, list[Place], list[str]]:
    """Of JSON, which may be cut: the values with a break after each, the place of each character, and the keys."""
    values, places, keys = list[str](), list[Place](), list[str]()
    for string in _STRING.finditer(text):
        written = list(_CHARACTER.finditer(text, *string.span(1)))
        chars = [json.loads(f'"{one[0]}"')[0] if len(one[0]) > 1 else one[0] for one in written]
        if string[3]:
            keys.append("".join(chars))
        else:
            values += [*chars, TEXT_BREAK]
            places += [*(one.span() for one in written), (string.end(1), string.end())]
    return "".join(values), places, keys


def _match(clause: Clause | str, automaton: LazyAutomaton, text: str, before: str) -> Place | None:
    """The occurrence that completes its count."""
    assert not isinstance(clause, str)
    phrases, n = required(clause), occurrences(clause)
    if isinstance(clause, AtMost) or not phrases or automaton.count(text, before) < n:
        return None
    if len(phrases) == 1 and isinstance(phrases[0], Regex):
        nfa, strings = nfa_of(phrases[0].text), re.finditer(f"[^{TEXT_BREAK}]+", text)
        found = [(one.start() + start, one.start() + end) for one in strings for start, end in nfa.spans(one[0])]
        return found[n - 1] if len(found) >= n else None
    node, sure, end = automaton.start(before), 0, 0
    for at, char in enumerate(text, 1):
        node, matches = automaton.walk(node, char)
        sure += matches
        end = (end or at) if sure + node.at_end >= n else 0  # more letters can undo a match
        if sure >= n:
            break
    return next((at for at in reversed(range(end)) if automaton.count(text[at:end], text[:at][-1:])), 0), end
