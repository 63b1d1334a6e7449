"""Score the wanted phrases along rollouts. Those of several tokens run on forks, and only where that can matter.

A phrase can start at any step of a rollout. The rest of a phrase under way starts at the candidate itself.
N = R x n candidates, W rollouts and P phrase starts of each, S spellings.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.constants import FLOOR

from ..common.tensors import flat, rows_of
from ..constraints.matching import BatchMatcher
from ..constraints.tables import Spellings
from ..runtime.rows import Branches
from ..runtime.runner import ModelRunner, reduce_chunks
from .ranking import Ranking
from .rollouts import RolloutOutput
from .state import Candidates

_FIRST_CHUNK = 128  # on a GPU, fewer rows would take as long


class PhraseStarts(NamedTuple):
    """Phrases of several tokens, of which only the first has been scored."""

    branches: Branches  # [N, P]; start 0 is the rest of a phrase under way
    first: Tensor  # [N, P, S] log-probability; -inf where the phrase is not wanted there


class WantedPhrases(NamedTuple):
    """The spellings that each candidate wants, [N, S], and what a step of its rollouts says of them."""

    wanted: Tensor
    length: Tensor
    starts: Tensor
    progress: Tensor
    continues: Tensor
    remaining: Tensor  # [N, 1]: tokens

    @classmethod
    def of(cls, matcher: BatchMatcher, candidates: Candidates, remaining: Tensor) -> "WantedPhrases":
        spellings, match, n = matcher.tables.spellings, candidates.match.state, candidates.valid.shape[1]
        of_clause = (spellings.weight == 0)[:, None]
        return cls(
            flat(matcher.wanted(match.met) & ~spellings.opening[:, None] & of_clause),
            spellings.length.repeat_interleave(n, 0),
            spellings.tokens[..., 0].repeat_interleave(n, 0),
            flat(match.progress * of_clause),
            flat(matcher.next_tokens(match).continues),
            remaining,
        )

    def picks(self, depth: int) -> Tensor:
        return self.starts if depth else torch.cat([self.starts, self.continues], 1)

    def read(self, depth: int, live: Tensor, output: RolloutOutput, as_reward: bool) -> tuple[Tensor, list[Tensor]]:
        """The best phrase that is complete in one token [N], and for each kind of start [N, W, S] for the others."""
        picked = output.picked.split(self.starts.shape[1], 2)
        kinds = [(picked[0], self.starts, self.wanted, self.length)]
        if depth == 0:
            kinds.insert(0, (picked[1], self.continues, self.progress > 0, self.length - self.progress))
        best, unfinished = [], []
        for logprob, token, wanted, length in kinds:
            counts = live[..., None] & (wanted & (depth + length <= self.remaining))[:, None]
            if as_reward:
                counts &= (token[:, None, :, None] == output.tokens[:, :, None, :]).any(3)
            best.append(torch.where(counts & (length == 1)[:, None], logprob, FLOOR).amax((1, 2)))
            unfinished.append(torch.where(counts & (length > 1)[:, None], logprob, -torch.inf))
        return torch.stack(best).amax(0), unfinished


def complete_phrases(
    spellings: Spellings, runner: ModelRunner, ranking: Ranking, starts: PhraseStarts, estimate: Tensor, mean: bool
) -> Tensor:
    """``estimate`` [R, n], raised by the phrases of several tokens.

    They run a chunk at a time, the most promising first, so that each chunk raises the threshold for the next.
    """
    bound = starts.first  # a phrase's score if its other tokens were certain
    if mean:
        progress = ranking.candidates.match.state.progress
        length = spellings.length[:, None].expand_as(progress)
        rest, length = flat((length - progress, length))
        bound = torch.cat([bound[:, :1] / rest.clamp(min=1)[:, None], bound[:, 1:] / length.clamp(min=1)[:, None]], 1)
    bound, size = bound.view(*estimate.shape, -1), _FIRST_CHUNK
    while True:
        threshold = ranking.threshold(estimate)
        matters = (bound > estimate[..., None]) & (ranking.ranks(bound) >= threshold[..., None])
        pending = int(matters.sum())
        if not pending:
            return estimate
        bound = bound.masked_fill(~matters, -torch.inf)
        chunk = bound.view(-1).topk(min(pending, size, runner.chunk_rows)).indices.sort().values
        size *= 2
        bound.view(-1).index_fill_(0, chunk, -torch.inf)
        with runner.pool.scratch():
            estimate = _write_out(spellings, runner, ranking, starts, chunk, estimate, threshold, mean)


def _write_out(
    spellings: Spellings,
    runner: ModelRunner,
    ranking: Ranking,
    starts: PhraseStarts,
    chunk: Tensor,
    estimate: Tensor,
    threshold: Tensor,
    mean: bool,
) -> Tensor:
    """Run the phrases at ``chunk`` (places in [N, P, S]) a token at a time, while they could still matter."""
    (_, n_starts, n_spellings), longest = starts.first.shape, spellings.tokens.shape[2]
    start, spelling = chunk // n_spellings, chunk % n_spellings
    candidate = start // n_starts
    task = candidate // estimate.shape[1]
    at = flat(ranking.candidates.match.state.progress)[candidate, spelling] * (start % n_starts == 0).long()
    end = spellings.length[task, spelling]
    divisor = end - at if mean else 1
    total, branches = starts.first.view(-1)[chunk], rows_of(flat(starts.branches), start)
    base, weight, needed = ranking.base.view(-1)[candidate], ranking.weight[task, 0], threshold.view(-1)[candidate]
    picks, best = spellings.tokens.flatten(1), estimate.flatten().clone()

    def read(rows: Tensor, logits: Tensor) -> Tensor:
        return vocab_scan(logits, 0, pick=picks[task[rows]], backend=runner.backend).picked

    for _ in range(longest - 1):
        bound = total / divisor
        live = (at + 1 < end) & (bound > best[candidate]) & (base + weight * ranking.gain(bound) >= needed)
        token = spellings.tokens[task, spelling, at.clamp(max=longest - 1)].clamp(min=0)
        leader = _leaders(branches, token, live)
        runs = live & (leader == torch.arange(len(live), device=live.device))
        count = int(runs.sum())  # the one read of this pass
        if not count:
            break
        branches, rows = runner.pool.extend(branches, runs, token, count)
        picked = reduce_chunks(read, runner.forward(rows), len(runs))
        branches, at = rows_of(branches, leader), at + 1
        following = picked[leader, spelling * longest + at.clamp(max=longest - 1)]
        total = torch.where(live, total + following, -torch.inf)
        best.scatter_reduce_(0, candidate, torch.where(at + 1 == end, total / divisor, -torch.inf), "amax")
    return best.view_as(estimate)


def _leaders(branches: Branches, token: Tensor, live: Tensor) -> Tensor:
    """Phrases that begin alike at one start share the row of the first."""
    tip = branches.path.gather(1, (branches.length - 1).clamp(min=0)[:, None])[:, 0]
    key = torch.where(live, tip << 32 | token, -1 - torch.arange(len(token), device=token.device))
    keys, order = key.sort(stable=True)
    return order[torch.searchsorted(keys, key)]
