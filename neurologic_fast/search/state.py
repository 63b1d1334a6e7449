"""What a search holds. R tasks, K beams each, n candidates each, T new tokens at most, S spellings.

A step makes a new state and changes nothing in the old one, so a step that fails or is interrupted has no effect.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels.constants import EMPTY

from ..common.tensors import Widths, pad, take, tree_map
from ..constraints.matching import MATCH_PADDING, BatchState, Match, NextTokens
from ..runtime.kv_pool import Held
from ..runtime.rows import Branches
from .settings import Layout


class RolloutCache(NamedTuple):
    """A greedy rollout of L steps, kept for the child that follows it."""

    slots: Tensor  # [..., L]: -1 where the step was not run
    tokens: Tensor  # [..., L]: the token chosen after each step
    logprobs: Tensor  # [..., L]
    starts: Tensor  # [..., L, S]: the log-probability of each spelling's first token


class Beams(NamedTuple):
    """The live hypotheses, [R, K, ...]. The last token of each has not been through the model yet."""

    alive: Tensor
    last: Tensor
    tokens: Tensor  # [R, K, T]
    token_logprobs: Tensor  # [R, K, T]: the model's own
    total: Tensor  # their sum, as penalties, processors or regret have changed it
    verdict: Tensor  # a scorer's last; 0 without one
    match: BatchState
    branches: Branches
    rollout: RolloutCache | None


class Finished(NamedTuple):
    """The best complete outputs so far, best first: [R, places, ...]."""

    unmet: Tensor  # how many clauses
    score: Tensor
    length: Tensor
    tokens: Tensor
    token_logprobs: Tensor
    met: Tensor


class State(NamedTuple):
    beams: Beams
    finished: Finished
    length: Tensor  # [R, 1]: tokens in each live hypothesis
    faulty: Tensor  # [R, 1] bool: the model gave NaN or infinite logits


STATE_PADDING = State(
    Beams(
        alive=pad(), last=pad(), tokens=pad(-1, "tokens"), token_logprobs=pad(0, "tokens"), total=pad(),
        verdict=pad(), match=MATCH_PADDING,
        branches=Branches(pad(), pad(0, "tokens"), pad()),
        rollout=RolloutCache(pad(), pad(), pad(), pad(0, "spellings")),
    ),
    Finished(pad(), pad(), pad(), tokens=pad(-1, "tokens"), token_logprobs=pad(0, "tokens"), met=pad(True, "clauses")),
    length=pad(),
    faulty=pad(),
)  # fmt: skip


class Expansion(NamedTuple):
    """The beams after their forward pass, and the tokens offered to each: [R, K, tokens]."""

    active: Tensor  # [R, K]: the beams that ran
    branches: Branches
    wanted: NextTokens
    tokens: Tensor
    scores: Tensor  # what each adds to its beam's total; -inf for padding
    logprobs: Tensor  # the model's own
    faulty: Tensor  # [R, 1]


class Candidates(NamedTuple):
    """[R, n], where candidate i continues beam ``i // (n / K)``."""

    valid: Tensor
    token: Tensor
    token_logprob: Tensor
    total: Tensor
    verdict: Tensor
    match: Match
    ends: Tensor  # the output is complete with this token
    group: Tensor  # a label for the set of clauses that it meets
    unmet: Tensor  # the number of the others


class LookaheadResult(NamedTuple):
    rank: Tensor  # [R, n]; exact for every candidate that can be selected
    estimate: Tensor | None = None
    rollout: RolloutCache | None = None  # [R, n]: each candidate's first


def first_state(layout: Layout, widths: Widths, match: BatchState, prompt: Tensor, last: Tensor) -> State:
    """Every beam is a copy of its prompt, and only the first is alive.

    ``prompt`` [R, 1] holds the prompts' numbers in the KV pool, and ``last`` [R, 1] their last tokens.
    """
    zeros = last.new_zeros(len(last), layout.num_beams)
    logprob, path = zeros.float(), zeros.new_zeros(*zeros.shape, widths["tokens"])
    alive = zeros + torch.arange(layout.num_beams, device=last.device) == 0
    rollout = None
    if layout.lookahead and layout.lookahead.cached:
        none = zeros.new_full((*zeros.shape, layout.lookahead.steps), -1)
        rollout = RolloutCache(none, none, none.float(), logprob.new_zeros(*none.shape, widths["spellings"]))
    branches = Branches(zeros + prompt, path, zeros)
    beams = Beams(alive, zeros + last, path - 1, path.float(), logprob, logprob, match.select(zeros), branches, rollout)
    places = last.new_zeros(len(last), layout.places)
    blank = take((beams.tokens, beams.token_logprobs, beams.match.met), places)
    finished = Finished(places + EMPTY, places - torch.inf, places, *blank)
    return State(beams, finished, torch.zeros_like(last), torch.zeros_like(last, dtype=torch.bool))


def held_slots(beams: Beams) -> list[Held]:
    """What the KV pool must retain."""
    held = [Held(beams.branches.path, beams.branches.length, beams.alive)]
    return [*held, Held(beams.rollout.slots, None, beams.alive)] if beams.rollout else held


def parents(beams: Beams, candidates: Candidates, columns: Tensor) -> Tensor:
    return columns // (candidates.token.shape[1] // beams.alive.shape[1])


def written(state: State, candidates: Candidates, columns: Tensor) -> tuple[Tensor, Tensor]:
    """[R, m, T]: all the tokens of the candidates at ``columns`` [R, m], and their log-probabilities."""
    before = take((state.beams.tokens, state.beams.token_logprobs), parents(state.beams, candidates, columns))
    at = state.length.clamp(max=before[0].shape[2] - 1)[..., None].expand(*columns.shape, 1)
    last = candidates.token, candidates.token_logprob
    return tree_map(lambda old, new: old.scatter_(2, at, new.gather(1, columns)[..., None]), before, last)
