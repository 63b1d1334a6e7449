"""Select: which candidates finish, which form the next beam, and when the search is over."""

from typing import TypeVar

import torch
from torch import Tensor

from neurologic_kernels import grouped_topk

from ..tensors import each, take
from .options import Options
from .state import Candidates, Finished, Setup, State

Score = TypeVar("Score", Tensor, float)
_FREE_TOKENS = 6  # a longer output can win by its length, if the tokens that lengthen it are nearly certain


def places(options: Options, free: bool) -> int:
    """How many finished outputs are kept. Two of them can be the same text in other tokens, so n-best needs spares."""
    return max(options.num_beams, 1 if free else wanted(options, free))


def wanted(options: Options, free: bool) -> int:
    n = 1 if options.do_sample else options.num_return_sequences
    return n if free or n == 1 else 2 * n


def mixed(options: Options, logprob: Score, verdict: Score | None) -> Score:
    return logprob if verdict is None else options.alpha * logprob + (1 - options.alpha) * verdict


def select(setup: Setup, candidates: Candidates, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The next beam, round-robin over the sets of met clauses: [R, K] columns and their rounds, or -1."""
    scores = rank.masked_fill(~candidates.valid | candidates.ends, -torch.inf)
    return grouped_topk(scores, candidates.group, setup.options.num_beams, backend=setup.backend)


def bar(setup: Setup, candidates: Candidates, at_least: Tensor) -> Tensor:
    """[R, n]: the rank below which a candidate cannot be selected, given a lower bound on every rank.

    Fill the beam by the bounds, and let r be its last round. A candidate gets in by beating its group's member of
    round r - 1, or by beating both its member of round r and the last one taken. Raising others only lifts the bar.
    """
    columns, rounds = select(setup, candidates, at_least)
    ranks, groups = take((at_least, candidates.group), columns.clamp(min=0))
    own = candidates.group[:, :, None] == groups[:, None, :]  # [R, n, K]

    def member(round_: Tensor) -> Tensor:
        return torch.where(own & (rounds == round_)[:, None], ranks[:, None], -torch.inf).amax(2)

    last = rounds[:, -1:]
    earlier = torch.where(last > 0, member(last - 1), torch.inf)
    needed = torch.minimum(earlier, torch.maximum(member(last), ranks[:, -1:]))
    return needed.masked_fill_(last < 0, -torch.inf)  # the beam has room for all


def finish(setup: Setup, state: State, candidates: Candidates, rank: Tensor) -> Finished:
    """Add the candidates that end here. As in transformers, one counts only if it would have had a place in a beam
    of its rivals: here, the candidates that meet every clause.
    """
    finished, options = state.finished, setup.options
    if not setup.fixed and not (candidates.valid & candidates.ends).any():
        return finished
    length = (state.length + 1)[:, None]
    rivals = candidates.valid & (candidates.match.state.met.all(2) | (length == options.max_new_tokens))
    scores = rank.masked_fill(~rivals, -torch.inf)
    columns, _ = grouped_topk(
        scores, torch.zeros_like(candidates.group), finished.score.shape[1], backend=setup.backend
    )
    found, columns = columns >= 0, columns.clamp(min=0)
    parts = candidates.ends, candidates.logprob, candidates.verdict, candidates.match.state.met
    ends, logprob, verdict, met = take(parts, columns)
    found &= ends
    score = torch.where(found, mixed(options, logprob, verdict) / length**options.length_penalty, -torch.inf)
    tokens = written(state, candidates, columns)
    new = Finished(torch.where(found, met.sum(2), -1), score, logprob, length.expand_as(found), tokens, met)
    both = each(lambda old, more: torch.cat([old, more], 1), finished, new)
    order = both.score.argsort(dim=1, descending=True, stable=True)
    order = order.gather(1, both.clauses.gather(1, order).argsort(dim=1, descending=True, stable=True))
    return take(both, order[:, : finished.score.shape[1]])


def parents(state: State, candidates: Candidates, columns: Tensor) -> Tensor:
    return columns // (candidates.token.shape[1] // state.beams.alive.shape[1])


def written(state: State, candidates: Candidates, columns: Tensor) -> Tensor:
    """[R, m, T]: all the tokens of the candidates at ``columns`` [R, m]."""
    tokens = take(state.beams.tokens, parents(state, candidates, columns))
    at = state.length.clamp(max=tokens.shape[2] - 1)[:, None, None].expand(*columns.shape, 1)
    return tokens.scatter_(2, at, candidates.token.gather(1, columns)[..., None])


def trailing(setup: Setup, finished: Finished, hope: Tensor, length: Tensor) -> Tensor:
    """[R, K]: the beams whose hoped-for log-probability loses to the finished outputs, given a few free tokens."""
    penalty = setup.options.length_penalty
    score = hope / (length[:, None] + (_FREE_TOKENS if penalty > 0 else 0)) ** penalty
    return score < finished.score[:, wanted(setup.options, setup.free) - 1, None]


def settled(setup: Setup, finished: Finished, best_live: Tensor, length: Tensor) -> Tensor:
    """[R]: whether to stop, given the best log-probability among the live beams, which have ``length`` tokens."""
    options, penalty = setup.options, setup.options.length_penalty
    longest = torch.full_like(length, options.max_new_tokens)
    full = finished.clauses[:, -1] >= 0
    if options.early_stopping is True or finished.score.shape[1] == 1:  # one beam is greedy search or plain sampling
        return full
    hoped = longest if options.early_stopping == "never" and penalty > 0 else length
    done = full & (best_live / hoped**penalty <= finished.score[:, -1])  # transformers' rule
    if (setup.hooks and setup.hooks.process) or (options.alpha < 1 and not options.scorer_margin):
        return done  # a processor or a scorer can raise a score
    # A log-probability only falls, so this is the best score that a live beam could still reach.
    reach = best_live / (longest if penalty > 0 else length + 1) ** penalty
    needed = finished.score[:, wanted(options, setup.free) - 1] - options.alpha * options.scorer_margin
    return done | (reach < needed)
