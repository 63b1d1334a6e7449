"""Rank: how candidates compare within a step, and what rank it takes to enter the beam."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..constraints.matching import unstarted
from .noise import gumbel, sample_keys
from .selection import admission_threshold, mixed
from .settings import Layout, Settings
from .state import Candidates


def base_rank(layout: Layout, settings: Settings, written: Tensor, candidates: Candidates, vocab: int) -> Tensor:
    """[R, n]: the rank before lookahead, of candidates whose beams have ``written`` [R, 1] tokens."""
    score, length, match = mixed(settings.alpha, candidates.total, candidates.verdict), written + 1, candidates.match
    if layout.do_sample and not layout.objective.changes_scores:
        key = sample_keys(layout, settings, written)
        noise = gumbel(key, vocab, candidates.token.unflatten(1, (layout.num_beams, -1)))
        score = score + settings.temperature * noise.flatten(1)
    score = score - settings.clause_reward * unstarted(match.state.met, match.partial)
    return score / length + settings.partial_weight * match.partial


class Ranking(NamedTuple):
    """The candidates' ranks as a function of their lookahead estimates."""

    candidates: Candidates
    base: Tensor  # [R, n]
    weight: Tensor  # [R, 1]
    as_reward: bool  # an estimate log p counts as -log(1 - p)
    num_beams: int
    backend: str

    def gain(self, estimate: Tensor) -> Tensor:
        return -torch.log1p(-estimate.exp().clamp(max=1 - 1e-6)) if self.as_reward else estimate

    def ranks(self, estimate: Tensor) -> Tensor:
        """``estimate`` is [R, n, ...]."""
        extra = (..., *[None] * (estimate.dim() - 2))
        return self.base[extra] + self.weight[extra] * self.gain(estimate)

    def threshold(self, at_least: Tensor) -> Tensor:
        """[R, n]: the rank below which a candidate cannot be selected, given a lower bound on every estimate."""
        return admission_threshold(self.candidates, self.ranks(at_least), self.num_beams, self.backend)
