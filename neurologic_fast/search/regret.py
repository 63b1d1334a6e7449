"""Score a token by how far it falls short of the model's first choice there.

Summed log-probabilities favour short text, and their mean favours loops. Summed regret favours neither: the model's own
choices cost nothing, however many. So the search finds the cheapest places at which to depart from them.
"""

import torch
from torch import Tensor

from ..constraints.matching import BatchMatcher, MatchState
from .noise import gumbel, sample_keys
from .settings import Layout, Settings
from .state import Expansion, State

# In nats.
_END_BONUS = 16.0  # for an end id, once the text has overrun its expected length
_AFTERTHOUGHT = 4.0  # for going on where the model would end
_HASTE = 5.0  # for a phrase at the very start
_LISTING = 4.0  # for a phrase on the heels of another
_AGEING = 0.4
# A token's run is the number of tokens before it that also stand before an earlier use of it.
_FREE_RUN, _FULL_RUN, _LONGEST_RUN = 2, 2, 8


def regret(
    layout: Layout, settings: Settings, eos_ids: Tensor, state: State, tokens: Tensor, logprobs: Tensor, vocab: int
) -> Tensor:
    """[R, K, n], at most 0. The last of ``tokens`` is the model's first choice, legal or not."""
    overdue = (state.length - settings.expected_length).clamp(min=0) / settings.overrun
    ends = (tokens[..., None] == eos_ids).any(3)
    repeats = (_runs(state, tokens, state.beams.tokens) - _FREE_RUN).clamp_(min=0)
    strays = 1 - _runs(state, tokens, settings.draft[:, None]).clamp_(max=_FULL_RUN) / _FULL_RUN
    lacking = (settings.draft_length - 1 - state.length).clamp(min=0)
    scores = logprobs + (_END_BONUS * overdue - settings.brevity_penalty * lacking)[..., None] * ends
    scores = scores - settings.repeat_penalty[..., None] * repeats - settings.stray_penalty[..., None] * strays
    if layout.do_sample:
        scores = scores + settings.temperature[..., None] * gumbel(
            sample_keys(layout, settings, state.length), vocab, tokens
        )
    peak, first = scores.max(2, keepdim=True)
    scores = scores - _AFTERTHOUGHT * (ends.gather(2, first) & ~ends)
    return (scores - settings.baseline[..., None] * peak.nan_to_num(neginf=0.0)).clamp_(max=0)


def crowding(
    settings: Settings, matcher: BatchMatcher, state: State, expansion: Expansion, after: MatchState
) -> Tensor:
    """[R, K x n]: the cost of a phrase that comes sooner than an even spread would have it, or right after another.

    A text's first words, and a list, are the cheapest places for any phrase, and seldom the right ones.
    """
    tables, beams, tokens = matcher.tables, state.beams, expansion.tokens
    before, now = ((match.met & ~tables.padding[:, None]).sum(2) for match in (beams.match, after))
    before = before.repeat_interleave(tokens.shape[2], 1)
    due = (torch.maximum(before, now) * settings.spacing).clamp_(min=1e-3)
    haste = (now - before) * (1 - (state.length + 1) / due).clamp_(min=0)

    spellings = tables.spellings
    last_tokens = spellings.tokens.gather(2, (spellings.length[..., None] - 1).clamp(min=0))[..., 0]
    at = (state.length[..., None] - torch.arange(2, 4, device=tokens.device)).clamp_(min=0)
    recent = beams.tokens.gather(2, at.expand(-1, tokens.shape[1], -1))
    close = ((recent[..., None] == last_tokens[:, None, None]).any(3) & (recent >= 0)).any(2, keepdim=True)
    listed = close & (tokens[..., None] == expansion.wanted.starts[:, :, None]).any(3)
    return _HASTE * haste + _LISTING * (listed.flatten(1) & (settings.spacing > 0))


def ageing(settings: Settings, groups: Tensor, columns: Tensor) -> Tensor:
    """[R, K]: a cost for each of the candidates at ``columns`` that is not the first of its group.

    An old near tie would otherwise stay for ever, and keep out the recent alternatives that a ban may call for.
    """
    groups = groups.gather(1, columns.clamp(min=0))
    return _AGEING * settings.baseline * (groups[:, :, None] == groups[:, None, :]).tril(-1).any(2)


def _runs(state: State, tokens: Tensor, text: Tensor) -> Tensor:
    """[R, K, n]: each token's longest run in ``text`` [R, K or 1, any]."""

    def windows(ids: Tensor) -> Tensor:
        return torch.nn.functional.pad(ids, (_LONGEST_RUN, 0), value=-2).unfold(2, _LONGEST_RUN, 1)

    at = state.length[..., None, None].expand(-1, tokens.shape[1], 1, _LONGEST_RUN)
    runs = (windows(text)[:, :, :-1] == windows(state.beams.tokens).gather(2, at)).flip(3).cumprod(3).sum(3)
    return ((tokens[..., None] == text[:, :, None]) * runs[:, :, None].to(torch.int8)).amax(3)
