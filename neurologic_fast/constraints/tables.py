"""Programs as padded tensors, a row for each. R programs, C clauses, S spellings."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import Widths, pad, padded
from .formula import negated
from .program import Program

UNREACHABLE = 1 << 16  # the cost of a clause that no phrase can meet
_WORD = re.compile(rb"[\w\x80-\xff]")


class Spellings(NamedTuple):
    tokens: Tensor  # [R, S, longest], filled up with -1
    length: Tensor  # [R, S], 0 for padding
    clause: Tensor  # [R, S]
    opening: Tensor  # [R, S] bool
    inside: Tensor  # [R, S, longest] bool: the token goes on with the word before it


class Tables(NamedTuple):
    spellings: Spellings
    padding: Tensor  # [R, C] bool: not a clause, so always met
    cost: Tensor  # [R, C]: tokens in the clause's shortest spelling
    negates: Tensor  # [R, C, flags] bool: the clause holds while this flag is down. No flags without negations.
    follows: Tensor  # [R, C] bool: the clause comes after the one before it


TABLES_PADDING = Tables(
    Spellings(pad(-1, "spellings", "longest"), *[pad(0, "spellings")] * 3, pad(False, "spellings", "longest")),  # type: ignore[call-arg]
    padding=pad(True, "clauses"),
    cost=pad(UNREACHABLE, "clauses"),
    negates=pad(False, "clauses", "negated_flags"),
    follows=pad(False, "clauses"),
)


def build_tables(programs: Sequence[Program], widths: Widths) -> Tables:
    """On the host."""
    clauses = widths["clauses"]
    negates = torch.zeros(len(programs), clauses, widths["negated_flags"], dtype=torch.bool)
    costs = [[UNREACHABLE] * clauses for _ in programs]
    for row, program in enumerate(programs):
        for tokens, clause, opening in program.spellings:
            if not opening:
                costs[row][clause] = min(costs[row][clause], len(tokens))
        for index, literals in enumerate(program.clauses):
            for phrase in negated(literals):
                negates[row, index, len(program.clauses) + program.negated.index(phrase)] = True
    padding = padded([[False] * len(program.clauses) for program in programs], clauses, True, torch.bool)
    follows = padded([[at > 0 for at in range(program.ordered)] for program in programs], clauses, False, torch.bool)
    return Tables(_spellings(programs, widths), padding, torch.tensor(costs), negates, follows)


def _spellings(programs: Sequence[Program], widths: Widths) -> Spellings:
    lists, width, longest = [program.spellings for program in programs], widths["spellings"], widths["longest"]
    tokens = [row for some in lists for row in [s.tokens for s in some] + [()] * (width - len(some))]
    pieces = programs[0].vocabulary.pieces
    inside = [[at > 0 and bool(_WORD.match(pieces[token])) for at, token in enumerate(row)] for row in tokens]
    return Spellings(
        padded(tokens, longest, -1).view(-1, width, longest),
        padded([[len(s.tokens) for s in some] for some in lists], width, 0),
        padded([[s.clause for s in some] for some in lists], width, 0),
        padded([[s.opening for s in some] for some in lists], width, False, torch.bool),
        padded(inside, longest, False, torch.bool).view(-1, width, longest),
    )
