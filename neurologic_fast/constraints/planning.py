"""The fewest tokens that meet a formula with negations or an order, in which one phrase can call for another.

The search gets by with a sum over the unmet clauses, since it can back up. Another's decoding loop cannot.
"""

from typing import NamedTuple

import numpy as np

from .formula import negated
from .program import Program
from .tables import UNREACHABLE

Counts = tuple[int, ...]  # of each flag of a goal or a negated phrase, up to its goal
_MAX_STATES = 20_000


class _Move(NamedTuple):
    tokens: int
    raised: dict[int, list[int]]  # by flag, the symbols at which it fires


class Plans:
    def __init__(self, program: Program) -> None:
        goals, self._ordered = program.goals, program.ordered
        self.flags = len(goals) + len(program.negated)
        self._goals = [count for _, count in goals] + [1] * len(program.negated)
        self._negates = [
            [len(goals) + program.negated.index(p) for p in negated(program.clauses[at])] for at, _ in goals
        ]
        self._moves, self._known = [], dict[Counts, int]()
        self._ways: list[list[int]] = [[] for _ in goals]
        for at, spelling in enumerate(program.spellings):
            fired = program.fired(program.vocabulary.decode(list(spelling.tokens)))[:, : self.flags]
            raised = {int(flag): np.flatnonzero(fired[:, flag]).tolist() for flag in np.flatnonzero(fired.any(0))}
            self._moves.append(_Move(len(spelling.tokens), raised))
            if spelling.clause < len(goals) and not spelling.opening:
                self._ways[spelling.clause].append(at)

    def need(self, seen: list[int], pending: list[int], progress: list[int]) -> int:
        """``pending`` flags fire if a boundary comes next. A spelling under way may be finished instead."""
        need = self._need(tuple(map(min, map(sum, zip(seen, pending, strict=True)), self._goals)))
        for move, written in zip(self._moves, progress, strict=False):
            if written:
                need = min(need, move.tokens - written + self._need(self._after(tuple(seen), move)))
        return need

    def _need(self, counts: Counts | None) -> int:
        """Any way on must meet the first unmet clause by one of its phrases, so only those are tried."""
        if counts is None:
            return UNREACHABLE
        if counts not in self._known:
            unmet = (
                clause
                for clause, negates in enumerate(self._negates)
                if counts[clause] < self._goals[clause] and all(counts[flag] for flag in negates)
            )
            clause, minimum = next(unmet, None), UNREACHABLE
            for move in (
                sorted((self._moves[at] for at in self._ways[clause]), key=lambda move: move.tokens)
                if clause is not None
                else ()
            ):
                if move.tokens < minimum and (after := self._after(counts, move)) != counts:
                    minimum = min(minimum, move.tokens + self._need(after))
                    if len(self._known) > _MAX_STATES:  # from here on the first way will have to do
                        break
            self._known[counts] = 0 if clause is None else minimum
        return self._known[counts]

    def _after(self, counts: Counts, move: _Move) -> Counts | None:
        """None if the phrase comes too early."""
        after, came = list(counts), {}
        for flag, places in move.raised.items():
            after[flag] = min(counts[flag] + len(places), self._goals[flag])
            if counts[flag] < after[flag] == self._goals[flag]:
                came[flag] = places[after[flag] - counts[flag] - 1]
        for flag, place in came.items():
            if 0 < flag < self._ordered and (
                after[flag - 1] < self._goals[flag - 1] or came.get(flag - 1, -1) >= place
            ):
                return None
        return tuple(after)
