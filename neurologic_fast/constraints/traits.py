"""What a strategy, a default or an adapter needs to know of a program, whatever kinds of rule it has."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .counts import Steered
from .rules import HostRules
from .shape import Shape

_SENTENCE_WORDS, _WORD_CHARACTERS = 32, 5


class Traits(NamedTuple):
    dense: bool  # tensors match all of it
    requires: bool  # it has phrases, regexes or spans to draw a text towards
    biased: bool
    rewards: bool  # a bias is positive
    structured: bool = False  # its text need not be prose, and has to be closed
    reshapes: bool = False  # its text has little to do with the one that a model writes unasked
    plans_end: bool = False  # otherwise the limit on tokens may cut its text, as it does any other
    repeats: bool = False  # its text has to repeat tokens
    sparse: bool = False  # most words are illegal
    dead_ends: bool = False  # however many tokens are left, a legal token may lead to no end
    masked: bool = False  # the model reads and writes masks in place of the kept spans
    max_words: int | None = None  # about, if sentences are counted
    stated_words: int | None = None  # the maximum, if words are counted
    copies: bool = False  # a span or a quote comes from a source
    checks_numbers: bool = False  # its numbers do


def traits_of(host: HostRules | None, has_clauses: bool, weights: Iterable[float], has_bans: bool) -> Traits:
    weights = [*weights, *(count.weight for count in host.biases)] if host else list(weights)
    traits = Traits(not host, has_clauses, bool(weights), max(weights, default=0) > 0)
    if not host:
        return traits
    shape, schema = host.shape, host.json and host.json.schema
    words = [
        shape.max_words,
        _SENTENCE_WORDS * (shape.max_sentences or 0),
        -(-(shape.max_chars or 0) // _WORD_CHARACTERS),
    ]
    has_rules = bool(host.rules or host.kept or has_bans)
    exact_grammar = not (has_rules or host.sourced or shape.regex or (schema and schema.checks_values))
    free_form = shape._replace(only_words=None, quotes_from=None, numbers_from=None)
    dead_ends = shape.only_words or (host.format and not exact_grammar) or (schema and schema.has_open_keys)
    return traits._replace(
        requires=has_clauses
        or any(count.weight > 0 for count in host.biases)
        or any(isinstance(count, Steered) for count in host.counts),
        structured=bool(host.format),
        reshapes=free_form != Shape(),
        plans_end=free_form._replace(starts_with=None) != Shape(),
        repeats=bool(host.format or host.spans or shape.span_of or shape.quotes_from),
        sparse=bool(shape.only_words),
        dead_ends=bool(dead_ends or (host.sourced and (has_rules or has_clauses or len(host.sourced) > 1))),
        masked=host.masked,
        max_words=min(filter(None, words), default=None),
        stated_words=shape.max_words,
        copies=bool(shape.span_of or shape.quotes_from),
        checks_numbers=bool(shape.numbers_from),
    )


def with_fields(traits: Traits, fields: Sequence[Traits]) -> Traits:
    """For a schema whose values have rules of their own."""
    return traits._replace(
        dead_ends=True,
        copies=any(one.copies for one in (traits, *fields)),
        checks_numbers=any(one.checks_numbers for one in (traits, *fields)),
    )
