"""Look ahead: estimate each candidate's future from rollouts, skipping the work that cannot change the beam.

With constraints the estimate is the best log-probability of a wanted phrase anywhere along a rollout. Without them
it is the log-probability of the best rollout. N = R x n candidates.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.tensors import flat, tree_cat, tree_map, unflat
from ..constraints.matching import STOP, BatchMatcher
from ..runtime.runner import ModelRunner, reduce_chunks
from .noise import hash_combine
from .phrases import FLOOR, PhraseStarts, WantedPhrases, complete_phrases
from .ranking import Ranking
from .rollouts import RolloutOutput, Rollouts, RolloutStep, follow, with_cached
from .settings import Layout, Lookahead, Settings, SpecialTokens
from .state import Candidates, Expansion, LookaheadResult, RolloutCache, State


class RolloutPlan(NamedTuple):
    lookahead: Lookahead
    constrained: bool
    special: SpecialTokens
    matcher: BatchMatcher
    runner: ModelRunner
    ranking: Ranking
    phrases: WantedPhrases
    estimate: Tensor  # [R, n], before any rollout
    roots: Rollouts
    keys: Tensor  # [N]: they seed the samples
    inherited: RolloutCache | None


class RolledOut(NamedTuple):
    estimate: Tensor  # [R, n]: by the phrases of one token
    logprob: Tensor  # [R, n]: of the best rollout
    starts: list[PhraseStarts]  # of the other phrases
    trail: RolloutCache  # [N, L]: each candidate's first rollout


def look_ahead(
    layout: Layout,
    settings: Settings,
    special: SpecialTokens,
    matcher: BatchMatcher,
    runner: ModelRunner,
    state: State,
    expansion: Expansion,
    candidates: Candidates,
    rank: Tensor,
    run: Callable[[RolloutPlan], RolledOut],
) -> LookaheadResult:
    lookahead, constrained, shape = layout.lookahead, not layout.unconstrained, rank.shape
    if not lookahead:
        return LookaheadResult(rank)
    weight = settings.lookahead_weight if constrained else settings.lookahead_weight / (state.length + 1)
    as_reward = constrained and lookahead.score == "reward"
    ranking = Ranking(candidates, rank, weight, as_reward, layout.num_beams, runner.backend)
    remaining = (settings.max_new_tokens - 1 - state.length).repeat_interleave(shape[1], 0)  # [N, 1]
    phrases = WantedPhrases.of(matcher, candidates, remaining)
    needed = candidates.valid & ~candidates.ends
    if constrained:
        needed &= candidates.unmet > 0
    # With nothing to look for, the lookahead adds nothing. As a reward, an estimate of 0 would be the largest of all.
    estimate = torch.where(needed | as_reward, FLOOR, 0.0)
    roots = *_roots(settings.seed, state, expansion, candidates, needed), _inherited(state, candidates)
    out = run(RolloutPlan(lookahead, constrained, special, matcher, runner, ranking, phrases, estimate, *roots))
    estimate = out.estimate if constrained else torch.where(needed, out.logprob, 0.0)
    if constrained and matcher.tables.spellings.tokens.shape[2] > 1:
        with runner.meter.phase("phrases"):
            starts, mean = tree_cat(out.starts, 1), lookahead.score == "mean"
            starts = starts._replace(first=starts.first.contiguous())
            estimate = complete_phrases(matcher.tables.spellings, runner, ranking, starts, estimate, mean)
    return LookaheadResult(ranking.ranks(estimate), estimate, unflat(out.trail, shape))


def roll_out(plan: RolloutPlan) -> RolledOut:
    lookahead, constrained, special, matcher, runner, ranking, phrases, estimate, rollouts, keys, inherited = plan
    trail, starts, shape = [], [], estimate.shape
    for depth in range(lookahead.steps):
        live = rollouts.live & (depth < phrases.remaining)
        if constrained:  # an estimate is at most 0, and the threshold rises as the others' estimates do
            live &= (ranking.ranks(torch.zeros_like(estimate)) >= ranking.threshold(estimate)).view(-1, 1)
        cached = tree_map(lambda x: x[:, depth + 1], inherited) if depth + 1 < lookahead.steps else None  # noqa: B023
        fresh = flat(live) & (cached.slots < 0) if cached else flat(live)
        living, count = torch.stack([live.sum(), fresh.sum()]).tolist()  # the one read of this pass
        if depth and not living:
            break
        inputs, known = (
            flat(rollouts.token if rollouts.vector is None else rollouts.vector),
            cached.slots if cached else None,
        )
        branches, rows = runner.pool.extend(flat(rollouts.branches), flat(live), inputs, count, known)
        read = RolloutStep(
            lookahead, depth, live.shape[1], phrases.picks(depth), keys, special.blocked, runner.model, runner.backend
        )
        output = reduce_chunks(read, runner.forward(rows), len(fresh))
        branches, output = unflat((branches, with_cached(output, cached) if cached else output), live.shape)
        rollouts = rollouts._replace(live=live, branches=branches)
        if constrained:
            best, unfinished = phrases.read(depth, live, output, ranking.as_reward)
            estimate = torch.maximum(estimate, best.view(shape))
            starts += [PhraseStarts(branches, first) for first in unfinished]
        trail.append(_first_rollout(rollouts, output, matcher.tables.spellings.length.shape[1]))
        rollouts = follow(lookahead.kind, special.eos_ids, matcher, rollouts, output)

    trail += [trail[0]._replace(slots=torch.full_like(trail[0].slots, -1))] * (lookahead.steps - len(trail))
    return RolledOut(estimate, rollouts.logprob.amax(1).view(shape), starts, tree_cat(trail, 1))


def _roots(
    seed: Tensor, state: State, expansion: Expansion, candidates: Candidates, needed: Tensor
) -> tuple[Rollouts, Tensor]:
    """A fork of its beam for each candidate, and a key for its samples."""
    match, width = candidates.match.state, expansion.tokens.shape[2]
    branches = tree_map(lambda x: x.repeat_interleave(width, 1), expansion.branches)
    logprob = torch.zeros_like(candidates.total)
    rollouts = Rollouts(needed, candidates.token, None, logprob, branches, match.nodes[..., STOP], match.carry)
    beam = torch.arange(needed.shape[1], device=needed.device) // width
    keys = hash_combine(seed, state.length + 1, beam, candidates.token)
    return tree_map(lambda x: x.flatten(0, 1)[:, None], rollouts), keys.flatten()


def _inherited(state: State, candidates: Candidates) -> RolloutCache | None:
    """[N, L]: its beam's rollout, for the candidate that is that rollout's first token."""
    cache = state.beams.rollout
    if cache is None:
        return None
    cache = tree_map(lambda x: x.repeat_interleave(candidates.token.shape[1] // x.shape[1], 1), cache)
    # The rest of a phrase under way was not scored when the rollout was made.
    heir = (cache.tokens[..., 0] == candidates.token) & (candidates.match.partial == 0)
    return flat(cache._replace(slots=cache.slots.masked_fill(~heir[..., None], -1)))


def _first_rollout(rollouts: Rollouts, output: RolloutOutput, spellings: int) -> RolloutCache:
    """[N, 1]: one step of each candidate's first rollout."""
    _, path, length = tree_map(lambda x: x[:, 0], rollouts.branches)
    slot = path.gather(1, (length - 1).clamp(min=0)[:, None]).masked_fill_(~rollouts.live[:, :1], -1)
    return RolloutCache(slot, output.tokens[:, :1, 0], output.logprobs[:, :1, 0], output.picked[:, :1, :spellings])
