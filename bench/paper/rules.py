"""The decoders that the paper compares with, as selection rules, and its rule for questions.

All of them run on our cache and matcher, and so share the token reserve that makes every output cover its clauses.
"""

from typing import Any

import torch
from torch import Tensor

from neurologic_fast.constraints.matching import BatchMatcher, BatchState, Match, NextTokens
from neurologic_fast.search.state import Candidates
from neurologic_fast.search.step import SearchStep
from neurologic_kernels import grouped_topk


def deal(order: Tensor, open_: Tensor, need: Tensor, places: int) -> tuple[Tensor, Tensor]:
    """Deal ``places`` to the banks in turn, and within a bank by ``order``: [R, places] columns and their rounds.

    A bank holds the candidates that ``need`` equally many constraint tokens. Those that need the fewest come first.
    """
    scores = -(need * (order.amax() + 1) + order).double()
    return grouped_topk(scores.masked_fill(~open_, -torch.inf), need, places, backend="torch")


def _order(rank: Tensor) -> Tensor:
    """0 for the best of each request, 1 for the next, and so on."""
    return rank.argsort(dim=1, descending=True, stable=True).argsort(1)


class ConstrainedBeamSearch(SearchStep):
    """Anderson et al. (2017): a beam of ``tokens_per_beam`` for each state, which is the clauses met and the progress
    into a phrase. Where ``num_beams`` cannot hold them all, every bank keeps the heads of its best states.
    """

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        layout, state, n = self.layout, candidates.match.state, rank.shape[1]
        states = torch.cat([state.met.short(), state.progress], 2).flatten(0, 1).unique(dim=0, return_inverse=True)[1]
        rank = rank.masked_fill(~candidates.valid | candidates.ends, -torch.inf)
        columns, rounds = grouped_topk(rank, states.view_as(rank), n, backend="torch")
        place = rounds.new_full((len(rank), n + 1), -1).scatter_(1, columns % (n + 1), rounds)[:, :n]  # in its state
        open_ = (place >= 0) & (place < layout.tokens_per_beam)
        return deal(place * n + _order(rank), open_, candidates.match.need, layout.num_beams)[0]


class GridBeamSearch(SearchStep):
    """Hokamp and Liu (2017): a beam of ``tokens_per_beam`` for each bank, or an even share of ``num_beams``."""

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        layout, open_ = self.layout, candidates.valid & ~candidates.ends
        columns, rounds = deal(_order(rank), open_, candidates.match.need, layout.num_beams)
        return columns.masked_fill(rounds >= layout.tokens_per_beam, -1)


class DynamicBeamAllocation(SearchStep):
    """Post and Vilar (2018): one beam, divided evenly among the banks of grid beam search."""

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        beams, need = self.layout.num_beams, candidates.match.need
        open_ = candidates.valid & ~candidates.ends
        rank = rank.masked_fill(~open_, -torch.inf)
        # Its candidates: the best overall, each hypothesis's own best, and those that further a constraint.
        order, by_beam = _order(rank), rank.unflatten(1, (beams, -1))
        own_best = (by_beam == by_beam.amax(2, keepdim=True)).flatten(1)
        return deal(order, open_ & ((order < beams) | own_best | candidates.match.guided), need, beams)[0]


class AuxiliaryEarly(BatchMatcher):
    """The first clause, which lists the auxiliaries, is met first or second."""

    def advance(self, state: BatchState, tokens: Tensor, following: NextTokens | None = None, **options: Any) -> Match:
        match = super().advance(state, tokens, following, **options)
        met = match.state.met & ~self.tables.padding[:, None]
        return match._replace(allowed=match.allowed & (met[..., 0] | (met.sum(2) <= 1)))
