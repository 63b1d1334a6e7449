"""The four ways to continue a candidate: greedy, soft, beam and sampled. N candidates, W rollouts of each."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import AT_END, soft_embedding, vocab_scan

from ..common.tensors import take, tree_where
from ..constraints.matching import STOP, BatchMatcher
from ..runtime.families import Family
from ..runtime.rows import Branches
from .noise import gumbel, hash_combine
from .settings import Lookahead
from .state import RolloutCache


class Rollouts(NamedTuple):
    """[N, W, ...]. W is 1 until the first step has branched."""

    live: Tensor
    token: Tensor  # the next to run
    vector: Tensor | None  # soft rollouts run this in its place
    logprob: Tensor  # of the rollout's own tokens; -inf where there is no rollout
    branches: Branches
    stop_node: Tensor
    carry: Tensor


class RolloutOutput(NamedTuple):
    """What is kept of the logits after a step: [N, W, ...]."""

    tokens: Tensor  # [N, W, successors]
    logprobs: Tensor
    picked: Tensor
    vector: Tensor | None


@dataclass(frozen=True)
class RolloutStep:
    """Reads the logits of step ``depth``."""

    lookahead: Lookahead
    depth: int
    width: int  # W at this step
    picks: Tensor  # [N, m]: tokens to score
    keys: Tensor  # [N]: they seed the samples
    blocked: Tensor
    model: Family
    backend: str

    def __call__(self, rows: Tensor, logits: Tensor) -> RolloutOutput:
        lookahead, blocked, backend, candidate = self.lookahead, self.blocked, self.backend, rows // self.width
        successors = lookahead.width if lookahead.kind == "beam" or self.depth == 0 else 1
        sampled, pick = lookahead.kind == "sample", self.picks.index_select(0, candidate)
        scan = vocab_scan(logits, 1 if sampled else successors, blocked=blocked, pick=pick, backend=backend)
        tokens, logprobs, vector = scan.top_ids, scan.top_logprobs, None
        if sampled:
            keys = [hash_combine(self.keys[candidate], self.depth, rows % self.width + n) for n in range(successors)]
            tokens = torch.cat([self._sample(logits, key) for key in keys], 1).clamp_(min=0)
            logprobs = logits.gather(1, tokens) - scan.lse[:, None]
        elif lookahead.kind == "soft" and self.depth + 1 < lookahead.steps:
            table, open_logits = self.model.embedding.weight, logits.masked_fill(blocked, -torch.inf)
            table = table[: len(blocked)] if isinstance(table, Tensor) else table
            vector = soft_embedding(open_logits, table, lookahead.temperature, backend=backend, dtype=self.model.dtype)
            vector = self.model.scale_like_embedding(vector)
        return RolloutOutput(tokens.clamp(min=0), logprobs, scan.picked, vector)

    def _sample(self, logits: Tensor, key: Tensor) -> Tensor:
        noisy = gumbel(key, logits.shape[1]).add_(logits, alpha=1 / self.lookahead.temperature)
        return vocab_scan(noisy, blocked=self.blocked, backend=self.backend).top_ids


def with_cached(output: RolloutOutput, cached: RolloutCache) -> RolloutOutput:
    """Fill in the rows [N] whose step was run before."""
    picked = torch.cat([cached.starts, output.picked[:, cached.starts.shape[1] :]], 1)
    known = RolloutOutput(cached.tokens[:, None], cached.logprobs[:, None], picked, None)
    return tree_where(cached.slots >= 0, known, output)


def follow(kind: str, eos_ids: Tensor, matcher: BatchMatcher, rollouts: Rollouts, output: RolloutOutput) -> Rollouts:
    """Move each rollout on to its successor. One that has ended stays as it is, with its log-probability."""
    successors = output.tokens.shape[2]
    stay = torch.where(torch.arange(successors, device=output.tokens.device) == 0, 0.0, -torch.inf)
    totals = (rollouts.logprob[..., None] + torch.where(rollouts.live[..., None], output.logprobs, stay)).flatten(1)
    tokens = output.tokens.flatten(1)
    if successors > 1:
        order = torch.arange(totals.shape[1], device=totals.device).expand_as(totals)
        if kind == "beam":
            order = totals.argsort(dim=1, descending=True, stable=True)[:, :successors]
        totals, tokens = totals.gather(1, order), tokens.gather(1, order)
        rollouts = take(rollouts, order // successors)
    live = rollouts.live & (totals > -torch.inf) & ~(tokens[..., None] == eos_ids).any(2)
    node, carry = rollouts.stop_node, rollouts.carry
    if matcher.has_stop:
        node, carry, first, _ = matcher.walk(STOP, node, carry, tokens[..., None])
        live &= first[..., 0] >= AT_END
    return Rollouts(live, tokens, output.vector, totals, rollouts.branches, node, carry)
