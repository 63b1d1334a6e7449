"""The four ways to continue a candidate: greedy, soft, beam and sampled. N candidates, W rollouts of each."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import AT_END, soft_embedding, vocab_scan

from ..models.cache import Branches
from ..tensors import choose, each, flat, take
from .noise import gumbel, mix
from .state import Memo, Setup


class Rollouts(NamedTuple):
    """[N, W, ...]. W is 1 until the first step has branched."""

    live: Tensor
    token: Tensor  # the next to run
    vector: Tensor | None  # soft rollouts run this in its place
    logprob: Tensor  # of the rollout's own tokens; -inf where there is no rollout
    branches: Branches
    stop_node: Tensor
    carry: Tensor


class Reading(NamedTuple):
    """What is kept of the logits after a step: [N, W, ...]."""

    tokens: Tensor  # [N, W, successors]
    logprobs: Tensor
    picked: Tensor
    vector: Tensor | None


def run(
    setup: Setup, rollouts: Rollouts, depth: int, picks: Tensor, keys: Tensor, known: Memo | None
) -> tuple[Rollouts, Reading]:
    """Run every live rollout's token through the model, as one batch.

    ``picks`` [N, m] are tokens to score, ``keys`` [N] seed the samples, and ``known`` is this step of rollouts that
    were run before.
    """
    options, cache, blocked = setup.options, setup.cache, setup.inputs.blocked
    shape, live = rollouts.live.shape, rollouts.live.flatten()
    successors = options.lookahead_width if options.lookahead == "beam" or depth == 0 else 1

    def read(logits: Tensor, rows: Tensor) -> Reading:
        candidate, sampled = rows // shape[1], options.lookahead == "sample"
        pick = picks.index_select(0, candidate)
        scan = vocab_scan(logits, 1 if sampled else successors, blocked=blocked, pick=pick, backend=setup.backend)
        tokens, logprobs, vector = scan.top_ids, scan.top_logprobs, None
        if sampled:
            draws = [mix(keys[candidate], depth, rows % shape[1] + extra) for extra in range(successors)]
            tokens = torch.cat([_sample(setup, logits, key) for key in draws], 1).clamp_(min=0)
            logprobs = logits.gather(1, tokens) - scan.lse[:, None]
        elif options.lookahead == "soft" and depth + 1 < options.lookahead_steps:
            table, open_logits = cache._model.embedding.weight, logits.masked_fill(blocked, -torch.inf)
            vector = soft_embedding(
                open_logits, table[: len(blocked)], options.lookahead_temperature, backend=setup.backend
            )
            vector = cache._model.scale_like_embedding(vector)
        return Reading(tokens.clamp(min=0), logprobs, scan.picked, vector)

    branches = cache._grow(flat(rollouts.branches), live, known.slots if known else None)
    inputs = flat(rollouts.token if rollouts.vector is None else rollouts.vector)
    reading = cache._run(branches, inputs, live & (known.slots < 0) if known else live, read, skip=not setup.fixed)
    if known:
        picked = torch.cat([known.starts, reading.picked[:, known.starts.shape[1] :]], 1)
        reading = choose(
            known.slots >= 0, Reading(known.tokens[:, None], known.logprobs[:, None], picked, None), reading
        )
    branches, reading = each(lambda x: x.unflatten(0, shape), (branches, reading))
    return rollouts._replace(branches=branches), reading


def _sample(setup: Setup, logits: Tensor, key: Tensor) -> Tensor:
    noisy = gumbel(key, logits.shape[1]).add_(logits, alpha=1 / setup.options.lookahead_temperature)
    return vocab_scan(noisy, blocked=setup.inputs.blocked, backend=setup.backend).top_ids


def follow(setup: Setup, rollouts: Rollouts, reading: Reading) -> Rollouts:
    """Move each rollout on to its successor. One that has ended stays as it is, with its log-probability."""
    successors = reading.tokens.shape[2]
    stay = torch.where(torch.arange(successors, device=reading.tokens.device) == 0, 0.0, -torch.inf)
    totals = (rollouts.logprob[..., None] + torch.where(rollouts.live[..., None], reading.logprobs, stay)).flatten(1)
    tokens = reading.tokens.flatten(1)
    if successors > 1:
        order = torch.arange(totals.shape[1], device=totals.device).expand_as(totals)
        if setup.options.lookahead == "beam":
            order = totals.argsort(dim=1, descending=True, stable=True)[:, :successors]
        totals, tokens = totals.gather(1, order), tokens.gather(1, order)
        rollouts = take(rollouts, order // successors)
    live = rollouts.live & (totals > -torch.inf) & ~(tokens[..., None] == setup.inputs.ends).any(2)
    node, carry = rollouts.stop_node, rollouts.carry
    if stop := setup.matcher._tables.stop:
        node, carry, first, _ = setup.matcher._walk(stop, node, carry, tokens[..., None])
        live &= first[..., 0] >= AT_END
    return Rollouts(live, tokens, reading.vector, totals, rollouts.branches, node, carry)
