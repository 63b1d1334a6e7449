"""Programs as padded tensors, a row for each. R programs, C clauses, S spellings."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.constants import UNREACHABLE

from ..common.tensors import Widths, pad
from .formula import negated, required
from .program import Program
from .spellings import ends_open

_UNCOUNTED = 1 << 14  # the goal of a phrase with a bias
_ENDING = 3  # tokens kept for the model to finish a word that ends in a star, and to show that it has
_WORD = re.compile(rb"[\w\x80-\xff]")


class Spellings(NamedTuple):
    tokens: Tensor  # [R, S, longest], filled up with -1
    length: Tensor  # [R, S], 0 for padding
    clause: Tensor  # [R, S], 0 for a phrase with a bias
    flag: Tensor  # [R, S]
    weight: Tensor  # [R, S]: its bias, or 0 for the phrase of a clause
    opening: Tensor  # [R, S] bool
    offered: Tensor  # [R, S] bool
    inside: Tensor  # [R, S, longest] bool: the token goes on with the word before it
    gap: Tensor  # [R, S, longest] bool: an ending may come before the token


class Tables(NamedTuple):
    spellings: Spellings
    padding: Tensor  # [R, C] bool: not a clause, so always met
    cost: Tensor  # [R, C]: tokens in the clause's shortest spelling
    ending: Tensor  # [R, C]: tokens to keep beyond those
    negates: Tensor  # [R, C, flags] bool: the clause holds while this flag is down. No flags without negations.
    follows: Tensor  # [R, C] bool: the clause comes after the one before it
    goal: Tensor  # [R, flags] int16: the occurrences at which a flag is up
    weight: Tensor  # [R, flags]: the bias of each


TABLES_PADDING = Tables(
    Spellings(pad(-1, "spellings", "longest"), *[pad(0, "spellings")] * 6, *[pad(0, "spellings", "longest")] * 2),  # type: ignore[call-arg]
    padding=pad(True, "clauses"),
    cost=pad(UNREACHABLE, "clauses"),
    ending=pad(0, "clauses"),
    negates=pad(False, "clauses", "negated_flags"),
    follows=pad(False, "clauses"),
    goal=pad(1, "flags"),
    weight=pad(0, "flags"),
)
_TYPES = Tables(Spellings(*"qqqqf????"), *"?qq??hf")  # type: ignore[arg-type]


def build_tables(programs: Sequence[Program], widths: Widths) -> Tables:
    """On the host."""

    def blank(padding: tuple[int, tuple[str, ...]], code: str) -> np.ndarray:
        return np.full((len(programs), *(widths[name] for name in padding[1])), padding[0], np.dtype(code))

    spellings: list[np.ndarray] = list(map(blank, TABLES_PADDING.spellings, _TYPES.spellings))  # type: ignore[arg-type]
    others: list[np.ndarray] = list(map(blank, TABLES_PADDING[1:], _TYPES[1:]))  # type: ignore[arg-type]
    for row, program in enumerate(programs):
        padding, cost, ending, negates, follows, goal, weight = (part[row] for part in others)
        clauses, pieces = len(program.goals), program.vocabulary.pieces
        padding[:clauses], follows[1 : program.ordered] = False, True
        for flag, (index, count) in enumerate(program.goals):
            clause = program.clauses[index]
            goal[flag], ending[flag] = count, _ENDING * any(map(ends_open, required(clause)))
            negates[flag, [clauses + program.negated.index(phrase) for phrase in negated(clause)]] = True
        biased = slice(clauses + len(program.negated), clauses + len(program.negated) + len(program.bias))
        goal[biased], weight[biased] = _UNCOUNTED, list(program.bias.values())
        tokens, *columns, inside, gap = (part[row] for part in spellings)
        for at, (ids, flag, opening, gaps, offered) in enumerate(program.spellings):
            tokens[at, : len(ids)], gap[at, list(gaps)] = ids, True
            inside[at, 1 : len(ids)] = [bool(_WORD.match(pieces[token])) for token in ids[1:]]
            values = len(ids), flag * (flag < clauses), flag, weight[flag], opening, offered
            for column, value in zip(columns, values, strict=True):
                column[at] = value
            if flag < clauses and not opening:
                cost[flag] = min(cost[flag], len(ids))
    return Tables(Spellings(*map(torch.from_numpy, spellings)), *map(torch.from_numpy, others))
