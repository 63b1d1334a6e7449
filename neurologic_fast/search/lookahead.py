"""Look ahead: estimate each candidate's future from rollouts, skipping the work that cannot change the beam.

With constraints the estimate is the best log-probability of a wanted phrase anywhere along a rollout. A *site* is
a place where a phrase could begin: a step of a rollout, or, for the rest of a phrase under way, the candidate
itself. Without constraints the estimate is the log-probability of the best rollout.
N = R x n candidates, P sites, S spellings.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.cache import Branches
from ..tensors import each, flat
from . import rollouts as rolling
from .noise import mix
from .rollouts import Rollouts
from .selection import bar
from .state import Candidates, Expansion, Memo, Setup, State

FLOOR = -100.0  # the estimate where no wanted phrase could be placed


class Sites(NamedTuple):
    """Phrases of several tokens, of which only the first has been scored."""

    branches: Branches  # [N, P]; site 0 is the rest of a phrase under way
    first: Tensor  # [N, P, S] log-probability; -inf where the phrase is not wanted there, or has been dealt with
    pending: Tensor  # [1]: how many of them could still change the beam


class Outlook(NamedTuple):
    estimate: Tensor  # [R, n]; exact for every candidate that can be selected
    sites: Sites | None
    memo: Memo | None  # [R, n]
    tokens: Tensor  # [R, n, steps]: a rollout, filled up with -1


def ranks(setup: Setup, state: State, candidates: Candidates, estimate: Tensor) -> Tensor:
    """[R, n, ...]: the candidates' ranks, if their estimates were these."""
    options, extra = setup.options, [1] * (estimate.dim() - 2)
    if setup.free:
        estimate = estimate / (state.length + 1)[:, None]
    elif options.lookahead_score == "reward":
        estimate = -torch.log1p(-estimate.exp().clamp(max=1 - 1e-6))
    return candidates.rank.view(*candidates.rank.shape, *extra) + options.alpha * options.lookahead_weight * estimate


def look_ahead(setup: Setup, state: State, expansion: Expansion, candidates: Candidates) -> Outlook:
    options, shape = setup.options, candidates.valid.shape
    remaining = (options.max_new_tokens - 1 - state.length).repeat_interleave(shape[1])  # [N]
    phrases = None if setup.free else _Phrases(setup, candidates, remaining)
    needed = candidates.valid & ~candidates.ends
    if phrases:
        needed &= ~candidates.match.state.met.all(2)
    # With nothing to look for, the lookahead adds nothing. As a reward, an estimate of 0 would be the largest of all.
    estimate = torch.where(needed | (options.lookahead_score == "reward"), FLOOR, 0.0)
    rollouts, keys = _roots(setup, state, expansion, candidates, needed)
    memo = _inherited(state, candidates)
    steps, sites = [], []

    for depth in range(options.lookahead_steps):
        live = rollouts.live & (depth < remaining)[:, None]
        if phrases:  # an estimate is at most 0, and the bar rises as the others' estimates do
            best_case = ranks(setup, state, candidates, torch.zeros_like(estimate))
            live &= (best_case >= bar(setup, candidates, ranks(setup, state, candidates, estimate))).view(-1, 1)
        if depth and not setup.fixed and not live.any():
            break
        known = each(lambda x: x[:, depth + 1], memo) if depth + 1 < options.lookahead_steps else None  # noqa: B023
        picks = phrases.picks(depth) if phrases else remaining.new_zeros(len(remaining), 0)
        rollouts, reading = rolling.run(setup, rollouts._replace(live=live), depth, picks, keys, known)
        if phrases:
            best, unfinished = phrases.read(depth, live, reading)
            estimate = torch.maximum(estimate, best.view(shape))
            sites += [(rollouts.branches, first) for first in unfinished]
        steps.append(_step(setup, rollouts, reading))
        rollouts = rolling.follow(setup, rollouts, reading)

    if not phrases:
        estimate = torch.where(needed, rollouts.logprob.amax(1).view(shape), 0.0)
    trail = _stacked(steps, options.lookahead_steps, shape)
    open_sites = None
    if phrases and setup.matcher._tables.spellings.tokens.shape[2] > 1:
        branches, first = each(lambda *parts: torch.cat(parts, 1), *sites)
        open_sites = Sites(branches, first, remaining.new_zeros(1))
    tokens = trail.tokens.masked_fill(trail.slots < 0, -1)
    return Outlook(estimate, open_sites, trail if state.beams.memo else None, tokens)


class _Phrases:
    """The spellings that each candidate wants, [N, S], and what a step of its rollouts says of them."""

    def __init__(self, setup: Setup, candidates: Candidates, remaining: Tensor) -> None:
        spellings, match = setup.matcher._tables.spellings, candidates.match.state
        n = candidates.valid.shape[1]
        self._rewarded = setup.options.lookahead_score == "reward"
        self._remaining = remaining[:, None]
        self._wanted = flat(setup.matcher._wanted(match.met) & ~spellings.opening[:, None])
        self._length = spellings.length.repeat_interleave(n, 0)
        self._starts = spellings.tokens[..., 0].repeat_interleave(n, 0)
        self._progress = flat(match.progress)
        self._continues = flat(setup.matcher._next_tokens(match)[1])

    def picks(self, depth: int) -> Tensor:
        return self._starts if depth else torch.cat([self._starts, self._continues], 1)

    def read(self, depth: int, live: Tensor, reading: rolling.Reading) -> tuple[Tensor, list[Tensor]]:
        """The best phrase that is complete in one token [N], and for each kind of site [N, W, S] for the others."""
        picked = reading.picked.split(self._starts.shape[1], 2)
        kinds = [(picked[0], self._starts, self._wanted, self._length)]
        if depth == 0:
            kinds.insert(0, (picked[1], self._continues, self._progress > 0, self._length - self._progress))
        best, unfinished = [], []
        for logprob, token, wanted, length in kinds:
            counts = live[..., None] & (wanted & (depth + length <= self._remaining))[:, None]
            if self._rewarded:
                counts &= (token[:, None, :, None] == reading.tokens[:, :, None, :]).any(3)
            best.append(torch.where(counts & (length == 1)[:, None], logprob, FLOOR).amax((1, 2)))
            unfinished.append(torch.where(counts & (length > 1)[:, None], logprob, -torch.inf))
        return torch.stack(best).amax(0), unfinished


def _roots(
    setup: Setup, state: State, expansion: Expansion, candidates: Candidates, needed: Tensor
) -> tuple[Rollouts, Tensor]:
    """A fork of its beam for each candidate, and a key for its samples."""
    match, width = candidates.match.state, expansion.tokens.shape[2]
    branches = each(lambda x: x.repeat_interleave(width, 1), expansion.branches)
    stop_node = match.nodes[..., -1] if setup.matcher._tables.stop else match.carry
    logprob = torch.zeros_like(candidates.logprob)
    rollouts = Rollouts(needed, candidates.token, None, logprob, branches, stop_node, match.carry)
    beam = torch.arange(needed.shape[1], device=needed.device) // width
    keys = mix(setup.inputs.seeds[:, None], (state.length + 1)[:, None], beam, candidates.token)
    return each(lambda x: x.flatten(0, 1)[:, None], rollouts), keys.flatten()


def _inherited(state: State, candidates: Candidates) -> Memo | None:
    """[N, L]: its beam's rollout, for the candidate that is that rollout's first token."""
    memo = state.beams.memo
    if memo is None:
        return None
    memo = each(lambda x: x.repeat_interleave(candidates.token.shape[1] // x.shape[1], 1), memo)
    # The rest of a phrase under way was not scored when the rollout was made.
    heir = (memo.tokens[..., 0] == candidates.token) & (candidates.match.partial == 0)
    return flat(memo._replace(slots=memo.slots.masked_fill(~heir[..., None], -1)))


def _step(setup: Setup, rollouts: Rollouts, reading: rolling.Reading) -> Memo:
    """One step of each candidate's first rollout."""
    _, path, length = each(lambda x: x[:, 0], rollouts.branches)
    slot = path.gather(1, (length - 1).clamp(min=0)[:, None])[:, 0].masked_fill_(~rollouts.live[:, 0], -1)
    starts = reading.picked[:, 0, : setup.matcher._tables.spellings.length.shape[1]]
    return Memo(slot, reading.tokens[:, 0, 0], reading.logprobs[:, 0, 0], starts)


def _stacked(steps: list[Memo], depth: int, shape: torch.Size) -> Memo:
    missing = steps[0]._replace(slots=torch.full_like(steps[0].slots, -1))
    return each(lambda *parts: torch.stack(parts, 1).unflatten(0, shape), *steps, *[missing] * (depth - len(steps)))
