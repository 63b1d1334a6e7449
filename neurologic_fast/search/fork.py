"""Fork: make the selected candidates the beams, and end those that can no longer win."""

import torch
from torch import Tensor

from neurologic_kernels.constants import FREE_TOKENS

from ..common.tensors import take, tree_where
from ..constraints.matching import unstarted
from .selection import mixed
from .settings import Layout, Settings
from .state import EMPTY, Beams, Candidates, Expansion, Finished, LookaheadResult, State, parents, written


def fork(
    layout: Layout,
    settings: Settings,
    state: State,
    expansion: Expansion,
    candidates: Candidates,
    ahead: LookaheadResult,
    finished: Finished,
    columns: Tensor,
) -> State:
    alive, columns = columns >= 0, columns.clamp(min=0)
    parts = candidates.token, candidates.total, candidates.verdict, candidates.match.state, candidates.match.partial
    token, total, verdict, match, partial = take(parts, columns)
    branches = take(expansion.branches, parents(state.beams, candidates, columns))
    rollout = take(ahead.rollout, columns) if state.beams.rollout else None
    moved = alive[:, :1]
    # A search with nowhere to go keeps its last tokens, for the repair.
    tokens = tree_where(moved, written(state, candidates, columns), (state.beams.tokens, state.beams.token_logprobs))
    length = state.length + moved
    faulty = state.faulty | expansion.faulty | (candidates.valid & ahead.rank.isnan()).any(1, keepdim=True)

    score = mixed(settings.alpha, total, verdict)
    best = score.masked_fill(~alive, -torch.inf).amax(1, keepdim=True)
    to_beat = finished.score.gather(1, settings.outputs_needed - 1)
    optimistic = score - settings.clause_reward * unstarted(match.met, partial)
    counted = length + settings.counted
    over = (
        faulty | settled(settings, finished, to_beat, best, counted) | _trailing(settings, to_beat, optimistic, counted)
    )
    beams = Beams(alive & ~over, token, *tokens, total, verdict, match, branches, rollout)
    if expansion.active is not state.beams.alive:  # a task that sat the step out stays as it was
        beams = tree_where(expansion.active.any(1), beams, state.beams)
    return State(beams, finished, length, faulty)


def settled(settings: Settings, finished: Finished, to_beat: Tensor, best: Tensor, length: Tensor) -> Tensor:
    """[R, 1]: whether to stop, given the ``best`` log-probability among the live beams of ``length`` tokens."""
    penalty, longest = settings.length_penalty, settings.max_new_tokens + settings.counted
    full = finished.unmet[:, -1:] < EMPTY
    hoped = torch.where(settings.never_stop_early & (penalty > 0), longest, length)
    done = full & (best / hoped**penalty <= finished.score[:, -1:])  # transformers' rule
    # A log-probability only falls, so this is the best score that a live beam could still reach.
    reach = best / torch.where(penalty > 0, longest, length + 1) ** penalty
    done |= settings.scores_only_fall & (reach < to_beat - settings.scorer_margin)
    return torch.where(settings.stop_when_full, full, done)


def _trailing(settings: Settings, to_beat: Tensor, optimistic: Tensor, length: Tensor) -> Tensor:
    """[R, K]: the beams whose hoped-for log-probability loses to the finished outputs, given a few free tokens."""
    penalty = settings.length_penalty
    return settings.drop_trailing & (optimistic / (length + FREE_TOKENS * (penalty > 0)) ** penalty < to_beat)
