"""What a strategy, a default or an adapter needs to know of a program, whatever kinds of rule it has."""

from collections.abc import Iterable
from typing import NamedTuple

from .counts import Steered
from .rules import HostRules
from .shape import Shape

_SENTENCE_WORDS = 32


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


def traits_of(host: HostRules | None, has_clauses: bool, weights: Iterable[float], has_bans: bool) -> Traits:
    weights = [*weights, *(count.weight for count in host.biases)] if host else list(weights)
    traits = Traits(not host, has_clauses, bool(weights), max(weights, default=0) > 0)
    if not host:
        return traits
    shape, schema = host.shape, host.json and host.json.schema
    words = [limit for limit in (shape.max_words, _SENTENCE_WORDS * (shape.max_sentences or 0)) if limit]
    exact_grammar = not (host.rules or host.kept or has_bans or shape.regex or (schema and schema.checks_values))
    return traits._replace(
        requires=has_clauses
        or any(count.weight > 0 for count in host.biases)
        or any(isinstance(count, Steered) for count in host.counts),
        structured=bool(host.format),
        reshapes=shape._replace(only_words=None) != Shape(),
        plans_end=shape._replace(starts_with=None, only_words=None) != Shape(),
        repeats=bool(host.format or host.spans),
        sparse=bool(shape.only_words),
        dead_ends=bool(shape.only_words or (host.format and not exact_grammar) or (schema and schema.has_open_keys)),
        masked=host.masked,
        max_words=min(words, default=None),
        stated_words=shape.max_words,
    )
