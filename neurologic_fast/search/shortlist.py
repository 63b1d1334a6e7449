"""Match: advance the constraints over every offered token, drop the hopeless, and rank the rest."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..constraints.matcher import Match
from .expand import sequences
from .noise import gumbel, mix
from .state import Candidates, Expansion, Setup, State

_FAR = 1 << 40


def shortlist(setup: Setup, state: State, expansion: Expansion) -> Candidates:
    options, beams = setup.options, state.beams
    match = setup.matcher.advance(beams.match, expansion.tokens)
    token = expansion.tokens.flatten(1)
    logprob = (beams.logprob[..., None] + expansion.logprobs).flatten(1)
    length = (state.length + 1)[:, None]
    remaining = options.max_new_tokens - length
    last = remaining == 0

    stops = (token[..., None] == setup.inputs.ends).any(2)
    if setup.hooks and setup.hooks.stops:
        before = sequences(setup, state).repeat_interleave(expansion.tokens.shape[2], 1)
        stops |= setup.hooks.stops(torch.cat([before, token[..., None]], 2).flatten(0, 1), None).view_as(stops)
    valid = (logprob > -torch.inf) & match.allowed & (match.satisfied | ~stops) & (match.can_end | ~last)
    valid &= ~(match.stopped & (length < options.min_new_tokens))
    met = match.state.met.sum(2)
    if not setup.free:
        # Keep those that can still finish in time; if none can, those that come closest.
        room = remaining - setup.hooks.reserved if setup.hooks else remaining
        shortfall = torch.where(last, -met, (match.need - room).clamp_(min=0)).masked_fill_(~valid, _FAR)
        valid &= shortfall == shortfall.amin(1, keepdim=True)
        valid &= met >= (met * valid).amax(1, keepdim=True) - options.max_clauses_behind

    rank = first_rank(setup, state, token, match, logprob)
    if 0 < options.max_candidates < rank.shape[1]:
        # Tokens of wanted phrases stay, however unlikely: they may be the only way to meet a clause.
        order = logprob.masked_fill(~valid, -torch.inf).argsort(dim=1, descending=True, stable=True)
        valid &= (order.argsort(1) < options.max_candidates) | match.guided
    ends = stops | match.stopped | last
    group = _labels(match.state.met)
    if options.clause_reward:
        # A clause that takes several tokens has no group to shelter in until it is met, and a rare word's first
        # token would lose to common ones until the length limit forced it.
        tables = setup.matcher._tables
        long = tables.cost.gather(1, tables.spellings.clause) > 1
        group = group + ((match.state.progress * long[:, None]).amax(2) > 0) * (1 << 62)
    return Candidates(valid, token, logprob, match, ends, group, rank)


def first_rank(setup: Setup, state: State, token: Tensor, match: Match, score: Tensor) -> Tensor:
    """[R, n]: the rank before lookahead. The rewards are in the model's units, so alpha weighs them too."""
    options, beams, length = setup.options, state.beams.alive.shape[1], (state.length + 1)[:, None]
    if options.do_sample:
        key = mix(setup.inputs.seeds[:, None], length, torch.arange(beams, device=token.device))
        noise = gumbel(key, len(setup.inputs.blocked), token.unflatten(1, (beams, -1)))
        score = score + options.temperature * noise.flatten(1)
    if options.clause_reward:
        score = score - options.alpha * options.clause_reward * unstarted(match.state.met, match.partial)
    return score / length + options.alpha * options.partial_weight * match.partial


def unstarted(met: Tensor, partial: Tensor) -> Tensor:
    """Clauses that are neither met nor under way. A phrase's first token holds most of its surprise."""
    return (~met).sum(2) - (partial > 0).long()


def _labels(met: Tensor) -> Tensor:
    """A bit for each of the first 62 clauses. Beyond them a random 64-bit sum, which collides once in 2^64."""
    return (met * _label_weights(met.shape[2], met.device)).sum(2)


@functools.cache
def _label_weights(clauses: int, device: torch.device) -> Tensor:
    weights = np.random.RandomState(0).randint(-(1 << 63), (1 << 63) - 1, clauses, dtype=np.int64)
    weights[:62] = 1 << np.arange(min(clauses, 62))
    return torch.from_numpy(weights).to(device)
