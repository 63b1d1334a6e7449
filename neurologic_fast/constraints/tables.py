"""The constraints of a batch, padded into tensors. R requests, C clauses, N negated phrases, S spellings."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Trie

from ..tensors import each, padded
from .automaton import Automaton, merge
from .compiled import STOP_READING, Constraints
from .formula import negated
from .symbols import Reading

UNREACHABLE = 1 << 16  # the cost of a clause that no phrase can meet
_WORD = re.compile(rb"[\w\x80-\xff]")
_NOTHING = Automaton([])


class Walker(NamedTuple):
    """The automata that play one part in each request, as one table."""

    trie: Trie
    starts: Tensor  # [R, 2] int32: the node to start from inside a word, and at a boundary
    reading: Reading


class Spellings(NamedTuple):
    tokens: Tensor  # [R, S, longest], filled up with -1
    length: Tensor  # [R, S], 0 for padding
    clause: Tensor  # [R, S]
    opening: Tensor  # [R, S] bool
    inside: Tensor  # [R, S, longest] bool: the token goes on with the word before it


class Tables(NamedTuple):
    formula: Walker | None  # its flags: C clauses, then N negated phrases
    stop: Walker | None
    bans: tuple[Walker, ...]
    spellings: Spellings
    padding: Tensor  # [R, C] bool: not a clause, so always met
    cost: Tensor  # [R, C]: tokens in the clause's shortest spelling
    negates: Tensor  # [R, C, N] bool
    follows: Tensor | None  # [R, C] bool: the clause comes after the one before it
    guides: int  # the most tokens that can start or continue a phrase at one time


def build_tables(batch: Sequence[Constraints], size: Callable[[int], int], device: torch.device) -> Tables:
    clauses = size(max(1, *(len(request.clauses) for request in batch)))
    negations = size(max(len(request._negated) for request in batch))
    cost = torch.full((len(batch), clauses), UNREACHABLE)
    negates = torch.zeros(len(batch), clauses, negations, dtype=torch.bool)
    for row, request in enumerate(batch):
        regular = [spelling for spelling in request._spellings if not spelling.opening]
        costs = {s.clause: len(s.tokens) for s in sorted(regular, key=lambda s: -len(s.tokens))}
        cost[row, list(costs)] = torch.tensor(list(costs.values()), dtype=torch.int64)
        for index, clause in enumerate(request.clauses):
            for phrase in negated(clause):
                negates[row, index, request._negated.index(phrase)] = True

    formula = stop = follows = None
    if any(request.clauses for request in batch):
        columns = [[*range(len(r.clauses)), *range(clauses, clauses + len(r._negated))] or [0] for r in batch]
        formula = _walker([r._automaton for r in batch], batch[0]._reading, size, columns, clauses + negations)
    if any(request._stop for request in batch):
        stop = _walker([request._stop_automaton for request in batch], STOP_READING, size)
    if any(request._ordered > 1 for request in batch):
        follows = padded([[index > 0 for index in range(r._ordered)] for r in batch], clauses, False, torch.bool)
    padding = padded([[False] * len(request.clauses) for request in batch], clauses, True, torch.bool)
    guides = size(max(map(count_guides, batch)))
    bans, spellings = _bans(batch, size, device), _spellings(batch, size)
    tables = Tables(formula, stop, bans, spellings, padding, cost, negates, follows, guides)
    return each(lambda x: x.to(device), tables)


def _walker(
    automata: Sequence[Automaton | None],
    reading: Reading,
    size: Callable[[int], int],
    columns: Sequence[Sequence[int]] | None = None,
    n_flags: int = 1,
) -> Walker:
    distinct = {a: columns[row] if columns else [0] for row, a in enumerate(automata) if a} or {_NOTHING: [0]}
    trie, offsets = merge(list(distinct), list(distinct.values()), n_flags, size)
    offset = dict(zip(distinct, offsets, strict=True))
    starts = [[offset[a] + a.start(False), offset[a] + a.start(True)] if a else [0, 0] for a in automata]
    return Walker(trie, torch.tensor(starts, dtype=torch.int32), reading)


def _bans(batch: Sequence[Constraints], size: Callable[[int], int], device: torch.device) -> tuple[Walker, ...]:
    """A walker for the requests' own bans, and one for each shared list, which thus keeps its table."""
    own = [request._own_bans._automaton if request._own_bans else None for request in batch]
    walkers = [_walker(own, batch[0]._reading._replace(loose=True), size)] if any(own) else []
    for shared in dict.fromkeys(bans for request in batch for bans in request._shared_bans):
        start = [shared._automaton.start(False), shared._automaton.start(True)]
        starts = [start if shared in request._shared_bans else [0, 0] for request in batch]
        trie = shared._automaton.trie(size, device)
        walkers.append(Walker(trie, torch.tensor(starts, dtype=torch.int32), shared._reading))
    return tuple(walkers)


def _spellings(batch: Sequence[Constraints], size: Callable[[int], int]) -> Spellings:
    lists = [request._spellings for request in batch]
    width = size(max(1, *map(len, lists)))
    longest = max((len(spelling.tokens) for spellings in lists for spelling in spellings), default=1)
    tokens = [[s.tokens for s in spellings] + [()] * (width - len(spellings)) for spellings in lists]
    pieces = batch[0]._vocabulary.pieces
    inside = [
        [[at > 0 and bool(_WORD.match(pieces[t])) for at, t in enumerate(row)] for row in rows] for rows in tokens
    ]
    return Spellings(
        torch.stack([padded(rows, size(longest), -1) for rows in tokens]),
        padded([[len(s.tokens) for s in spellings] for spellings in lists], width, 0),
        padded([[s.clause for s in spellings] for spellings in lists], width, 0),
        padded([[s.opening for s in spellings] for spellings in lists], width, False, torch.bool),
        torch.stack([padded(rows, size(longest), False, torch.bool) for rows in inside]),
    )


def count_guides(request: Constraints) -> int:
    """At the first token every spelling can start. Later the regular ones can, and those under way can go on."""
    spellings = request._spellings
    starts = {s.tokens[0] for s in spellings if not s.opening}
    # Two spellings are under way together only if the last token lies inside both.
    following: dict[int, set[int]] = {}
    for spelling in spellings:
        for token, after in zip(spelling.tokens, spelling.tokens[1:], strict=False):
            following.setdefault(token, set()).add(after)
    return max(len({s.tokens[0] for s in spellings}), len(starts) + max(map(len, following.values()), default=0))


def empty_bans(requests: int, reading: Reading) -> Walker:
    """For finding broken UTF-8 where nothing is banned."""
    return _walker([None] * requests, reading, int)
