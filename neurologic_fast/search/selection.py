"""Select: which candidates finish, and which form the next beam."""

from typing import TypeVar

import torch
from torch import Tensor

from neurologic_kernels import grouped_topk

from ..common.tensors import take, tree_cat
from .settings import Settings
from .state import EMPTY, Candidates, Finished, State, written

Score = TypeVar("Score", Tensor, float)


def mixed(alpha: Score, logprob: Score, verdict: Score) -> Score:
    """Without a scorer alpha is 1."""
    return alpha * logprob + (1 - alpha) * verdict


def select(candidates: Candidates, rank: Tensor, num_beams: int, backend: str) -> tuple[Tensor, Tensor]:
    """The next beam, round-robin over the sets of met clauses: [R, K] columns and their rounds, or -1."""
    scores = rank.masked_fill(~candidates.valid | candidates.ends, -torch.inf)
    return grouped_topk(scores, candidates.group, num_beams, backend=backend)


def admission_threshold(candidates: Candidates, at_least: Tensor, num_beams: int, backend: str) -> Tensor:
    """[R, n]: the rank below which a candidate cannot be selected, given a lower bound on every rank.

    Fill the beam by the bounds, and let r be its last round. A candidate gets in by beating its group's member of
    round r - 1, or by beating both its member of round r and the last one taken. Raising others only raises that.
    """
    columns, rounds = select(candidates, at_least, num_beams, backend)
    ranks, groups = take((at_least, candidates.group), columns.clamp(min=0))
    own = candidates.group[:, :, None] == groups[:, None, :]  # [R, n, K]

    def member(round_: Tensor) -> Tensor:
        return torch.where(own & (rounds == round_)[:, None], ranks[:, None], -torch.inf).amax(2)

    last = rounds[:, -1:]
    earlier = torch.where(last > 0, member(last - 1), torch.inf)
    needed = torch.minimum(earlier, torch.maximum(member(last), ranks[:, -1:]))
    return needed.masked_fill_(last < 0, -torch.inf)  # the beam has room for all


def finish(settings: Settings, state: State, candidates: Candidates, rank: Tensor, backend: str) -> Finished:
    """Add the candidates that end here. As in transformers, one counts only if it would have had a place in a beam
    of its contenders: here, the candidates that meet every clause.
    """
    length, places = state.length + 1, state.finished.score.shape[1]
    contenders = candidates.valid & ((candidates.unmet == 0) | (length == settings.max_new_tokens))
    scores = rank.masked_fill(~contenders, -torch.inf)
    columns, _ = grouped_topk(scores, torch.zeros_like(candidates.group), places, backend=backend)
    found, columns = columns >= 0, columns.clamp(min=0)
    parts = candidates.ends, candidates.total, candidates.verdict, candidates.match.state.met
    ends, total, verdict, met = take(parts, columns)
    found &= ends
    score = torch.where(
        found,
        mixed(settings.alpha, total, verdict) / (length + settings.counted) ** settings.length_penalty,
        -torch.inf,
    )
    unmet, tokens = torch.where(found, (~met).sum(2), EMPTY), written(state, candidates, columns)
    both = tree_cat([state.finished, Finished(unmet, score, length.expand_as(found), *tokens, met)], 1)
    order = both.score.argsort(dim=1, descending=True, stable=True)
    order = order.gather(1, both.unmet.gather(1, order).argsort(dim=1, stable=True))
    return take(both, order[:, :places])
