"""Score phrases of several tokens on forks of the rollouts, but only where that could still change the beam."""

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan

from ..models.cache import Branches
from ..tensors import flat, rows_of
from .lookahead import Outlook, ranks
from .selection import bar
from .state import Candidates, Setup, State

# Phrases scored at a time, the most promising first, so that each lot raises the bar for the next.
LOTS = {False: (128,), True: (64, 256, 1024)}  # by Setup.fixed, where each size is a CUDA graph


def lot_size(setup: Setup, pending: int) -> int:
    sizes = LOTS[setup.fixed]
    return next((size for size in sizes if size >= pending), sizes[-1])


def prune(setup: Setup, state: State, candidates: Candidates, outlook: Outlook) -> None:
    """Strike out the sites that cannot matter, and count the others."""
    assert outlook.sites
    first, estimate = outlook.sites.first, outlook.estimate
    bound = _bounds(setup, candidates, first).view(*estimate.shape, -1)
    needed = bar(setup, candidates, ranks(setup, state, candidates, estimate))
    matters = (bound > estimate[..., None]) & (ranks(setup, state, candidates, bound) >= needed[..., None])
    first.masked_fill_(~matters.view_as(first), -torch.inf)
    outlook.sites.pending.copy_(matters.sum())


def score_lot(setup: Setup, state: State, candidates: Candidates, outlook: Outlook, size: int) -> None:
    """Write out up to ``size`` pending phrases, a token at a time, and raise the estimates by those that complete."""
    assert outlook.sites
    sites, cache, spellings = outlook.sites, setup.cache, setup.matcher._tables.spellings
    (_, n_sites, n_spellings), longest = sites.first.shape, spellings.tokens.shape[2]
    estimate, shape = outlook.estimate.view(-1), outlook.estimate.shape
    bounds = _bounds(setup, candidates, sites.first).view(-1)
    item = bounds.topk(min(size, len(bounds) if setup.fixed else int(sites.pending))).indices.sort().values
    total = sites.first.view(-1)[item]
    sites.first.view(-1).index_fill_(0, item, -torch.inf)

    site, spelling = item // n_spellings, item % n_spellings
    candidate = site // n_sites
    request = candidate // shape[1]
    at = flat(candidates.match.state.progress)[candidate, spelling] * (site % n_sites == 0).long()
    end = spellings.length[request, spelling]
    divisor = end - at if setup.options.lookahead_score == "mean" else 1
    branches = rows_of(flat(sites.branches), site)
    needed = bar(setup, candidates, ranks(setup, state, candidates, outlook.estimate)).view(-1)[candidate]
    own = candidates._replace(rank=candidates.rank.view(-1)[candidate][None])
    picks = spellings.tokens.flatten(1)

    def read(logits: Tensor, rows: Tensor) -> Tensor:
        return vocab_scan(logits, 0, pick=picks[request[rows]], backend=setup.backend).picked

    used = cache._used.clone()
    for _ in range(longest - 1):
        bound = total / divisor
        live = (at + 1 < end) & (bound > estimate[candidate]) & (ranks(setup, state, own, bound[None])[0] >= needed)
        if not setup.fixed and not live.any():
            break
        token = spellings.tokens[request, spelling, at.clamp(max=longest - 1)].clamp(min=0)
        leader = _leaders(setup, branches, token, live)
        runs = live & (leader == torch.arange(len(live), device=live.device))
        branches = cache._grow(branches, runs)
        picked = cache._run(branches, token, runs, read, skip=not setup.fixed)
        branches, at = rows_of(branches, leader), at + 1
        following = picked[leader, spelling * longest + at.clamp(max=longest - 1)]
        total = torch.where(live, total + following, -torch.inf)
        estimate.scatter_reduce_(0, candidate, torch.where(at + 1 == end, total / divisor, -torch.inf), "amax")
    cache._used.copy_(used)  # the forks' slots serve the next lot
    prune(setup, state, candidates, outlook)


def _bounds(setup: Setup, candidates: Candidates, first: Tensor) -> Tensor:
    """[N, P, S]: each phrase's score if its other tokens were certain."""
    if setup.options.lookahead_score != "mean":
        return first
    length = setup.matcher._tables.spellings.length[:, None].expand_as(candidates.match.state.progress)
    rest, length = flat((length - candidates.match.state.progress, length))
    return torch.cat([first[:, :1] / rest.clamp(min=1)[:, None], first[:, 1:] / length.clamp(min=1)[:, None]], 1)


def _leaders(setup: Setup, branches: Branches, token: Tensor, live: Tensor) -> Tensor:
    """Phrases that begin alike at one site share a row. With fixed shapes that would save nothing."""
    index = torch.arange(len(token), device=token.device)
    if setup.fixed:
        return index
    tip = branches.path.gather(1, (branches.length - 1).clamp(min=0)[:, None])[:, 0]
    _, same = torch.where(live, tip << 32 | token, -1 - index).unique(return_inverse=True)
    return torch.full_like(index, len(index)).scatter_reduce_(0, same, index, "amin")[same]
