"""Match: advance the constraints over every offered token, and drop the candidates that are hopeless."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..common.tensors import upload
from ..constraints.matching import BatchMatcher, BatchState
from ..constraints.tables import Tables
from .plugins import Plugins
from .settings import Layout, Settings
from .state import Candidates, Expansion, State

_FAR = 1 << 40


def match(
    layout: Layout,
    settings: Settings,
    eos_ids: Tensor,
    matcher: BatchMatcher,
    plugins: Plugins,
    state: State,
    expansion: Expansion,
) -> Candidates:
    beams, token = state.beams, expansion.tokens.flatten(1)
    outcome = matcher.advance(beams.match, expansion.tokens, expansion.wanted)
    total = (beams.total[..., None] + expansion.scores).flatten(1)
    length = state.length + 1
    remaining = settings.max_new_tokens - length
    last = remaining == 0

    stops = (token[..., None] == eos_ids).any(2) | plugins.stops(state, expansion.tokens)
    ends = stops | outcome.stopped | last
    if matcher.biased:
        before = (beams.match.earned + beams.match.credit).repeat_interleave(expansion.tokens.shape[2], 1)
        total = total + (outcome.state.earned + outcome.state.credit * ~ends - before)
    valid = (total > -torch.inf) & outcome.allowed & (outcome.satisfied | ~stops) & (outcome.can_end | ~last)
    valid &= ~(outcome.stopped & (length < settings.min_new_tokens))
    if not layout.unconstrained:
        # Keep those that can still finish in time; if none can, those that come closest.
        met, room = outcome.state.met.sum(2), remaining - max(plugins.reserved, int(layout.forced_end is not None))
        unfinished = (outcome.satisfied & (outcome.need > 0)).long()  # the word of a pattern may go on
        shortfall = torch.where(last, unfinished - 2 * met, (outcome.need - room).clamp_(min=0))
        shortfall = shortfall.masked_fill_(~valid, _FAR)
        valid &= shortfall == shortfall.amin(1, keepdim=True)
        valid &= met >= (met * valid).amax(1, keepdim=True) - settings.max_clauses_behind

    verdict = beams.verdict.repeat_interleave(expansion.tokens.shape[2], 1)
    group = _groups(matcher.tables, outcome.state, settings.groups_started)
    logprob, unmet = expansion.logprobs.flatten(1), (~outcome.state.met).sum(2)
    return capped(layout, Candidates(valid, token, logprob, total, verdict, outcome, ends, group, unmet))


def capped(layout: Layout, candidates: Candidates) -> Candidates:
    """Tokens of wanted phrases stay, however unlikely: they may be the only way to meet a clause."""
    valid = candidates.valid
    if not 0 < layout.max_candidates < valid.shape[1]:
        return candidates
    order = candidates.total.masked_fill(~valid, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return candidates._replace(valid=valid & ((order.argsort(1) < layout.max_candidates) | candidates.match.guided))


def _groups(tables: Tables, state: BatchState, groups_started: Tensor) -> Tensor:
    """A bit for each of the first 62 clauses. Beyond them a random 64-bit sum, which collides once in 2^64.

    Bit 62 marks a candidate that is part of the way through a clause of several tokens. Without a group of its own,
    a rare word's first token would lose to common ones until the length limit forced it.
    """
    labels = (state.met * label_weights(state.met.shape[2], state.met.device)).sum(2)
    long = ((tables.cost.gather(1, tables.spellings.clause) > 1) & groups_started) | (tables.spellings.weight > 0)
    return labels + ((state.progress * long[:, None]).amax(2) > 0) * (1 << 62)


@functools.cache
def label_weights(clauses: int, device: torch.device) -> Tensor:
    weights = np.random.RandomState(0).randint(-(1 << 63), (1 << 63) - 1, clauses, dtype=np.int64)
    weights[:62] = 1 << np.arange(min(clauses, 62))
    return upload(torch.from_numpy(weights), device)
