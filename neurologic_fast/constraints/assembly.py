"""A program as one constraint."""

import fnmatch
import itertools
import re
from collections.abc import Iterator

from .combinators import AnyOf, InOrder, all_of
from .counts import Count, Steered
from .fields import Fields
from .formats.framed import Framed
from .formats.json_strings import InJsonStrings
from .formula import AtMost, Pattern, required
from .interface import Constraint
from .packed import Phrases
from .program import Program
from .rules import HostRules, Rule
from .stops import Stops
from .unmasked import Unmasked

_PUNCTUATION = ".,;:!?'\"’“”¿¡。、，！？"
_LISTED, _INITIALS = 3, 24  # words of a word list that a completion tries: for each pattern, and for anything


def assemble(program: Program, steers: bool = True) -> Constraint:
    """Without ``steers``, its status leaves out what a search that matches ``program.for_search()`` sees itself."""
    if not (host := program.host):
        return Phrases(program)
    parts = _of_text(program, host, steers)
    if host.json:
        bans = _bans(program, host) if host.json.schema.has_open_keys else []
        parts = [InJsonStrings(host.json, all_of(parts), all_of(bans) if bans else None) if parts else host.json]
        if program.fields or host.shape.numbers_from:
            parts = [Fields(parts[0], program, _of_field)]
    elif host.masked:
        parts = [Unmasked(all_of(parts), host.spans), *map(_any_of, host.of_masks)]
    elif host.format:
        parts = [*parts, host.format]
    junk, words = None, host.shape.only_words
    if words and not host.format:  # where its word is not listed, a model turns to signs and rows of dots
        junk = rf"[^\w\s{re.escape(_PUNCTUATION + words.marks)}]|\.\.|_"
    whole = all_of([*parts, *map(_any_of, host.anchored)])
    whole = whole if program.following is None else Framed(whole, program.following)
    return Stops(
        whole, program.stops, junk, [*_wanted_words(program, host), *_wanted_allowed(program)], _any_words(host)
    )


def _of_text(program: Program, host: HostRules, steers: bool) -> list[Constraint]:
    """The parts that read the text as the caller will, or in JSON the values of its strings."""
    ordered = zip(program.places, program.given[: program.in_order], strict=False)
    places, dense = [place for place, clause in ordered if not isinstance(clause, AtMost)], len(program.clauses)
    keeps_order = len(places) > 1 and max(places) >= dense  # else the tensors' automata see to it
    parts: list[Constraint] = []
    if program.automaton or program.ban_lists:
        parts.append(Phrases(program.tensors_only(), steers or keeps_order))
    first = len(parts)
    parts += map(_any_of, host.rules)
    if host.masked:  # the masks see to it that none is missing
        parts += [
            Count(one.vocabulary, one.automaton, maximum=one.maximum) for rule in host.kept for one in rule.counts
        ]
    else:
        parts += map(_any_of, host.kept)
    parts += [*host.biases, *host.sourced]
    if not keeps_order:
        return parts
    return [InOrder(parts, [(0, place) if place < dense else (first + place - dense, None) for place in places])]


def _of_field(program: Program) -> Constraint:
    return all_of(_of_text(program, program.host, True)) if program.host else Phrases(program)


def _bans(program: Program, host: HostRules) -> list[Constraint]:
    plain: list[Constraint] = [Phrases(program.bans_only())] if program.ban_lists else []
    return [*plain, *map(_any_of, host.bans)]


def _any_of(rule: Rule) -> Constraint:
    return rule.counts[0] if len(rule.counts) == 1 else AnyOf(rule.counts)


def _wanted_words(program: Program, host: HostRules) -> Iterator[str]:
    """Listed words that meet a pattern or a regex, whose own examples seldom are words."""
    words = host.shape.only_words.words if host.shape.only_words else ()
    for phrase in (one for clause in program.clauses for one in required(clause) if isinstance(one, Pattern)):
        pattern = phrase.text.casefold()
        yield from itertools.islice((word for word in words if fnmatch.fnmatchcase(word.casefold(), pattern)), _LISTED)
    for count in (one for rule in host.rules for one in rule.counts if isinstance(one, Steered)):
        yield from itertools.islice(filter(count.automaton.count, words), _LISTED)


def _wanted_allowed(program: Program) -> list[str]:
    """Allowed phrases that hold a required one, which may be legal nowhere else."""
    return [phrase for phrase in program.allowed if any(program.mentioned(phrase))][: 4 * _LISTED]


def _any_words(host: HostRules) -> list[str]:
    """Of the word list, the shortest with each of some initials."""
    words = sorted(host.shape.only_words.words[:4096], key=len, reverse=True) if host.shape.only_words else []
    return sorted({word[0]: word for word in words}.values(), key=len)[:_INITIALS]
