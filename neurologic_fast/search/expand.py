"""Expand: offer each beam its likeliest legal tokens, and those of the phrases that it wants."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Scan, vocab_scan

from ..constraints.matching import BatchMatcher, NextTokens
from ..runtime.kv_pool import Branches
from ..runtime.runner import Chunks, reduce_chunks
from ..tensors import flat, rows_of, unflat
from .ops import among, legal_topk, trim_padding
from .plugins import Plugins
from .settings import Layout, Settings, SpecialTokens
from .state import Expansion, State


class Forward(NamedTuple):
    """The beams' pass through the model, with R x K rows."""

    active: Tensor  # the beams that ran
    branches: Branches  # with the slots of their last tokens
    logits: Chunks


def expand(
    layout: Layout,
    settings: Settings,
    special: SpecialTokens,
    matcher: BatchMatcher,
    plugins: Plugins,
    state: State,
    wanted: NextTokens,
    forward: Forward,
    backend: str,
) -> Expansion:
    shape, active, match = state.beams.alive.shape, forward.active, flat(state.beams.match)
    required = trim_padding(flat(matcher.constraint_tokens(wanted)), active, backend)
    forbidden = trim_padding(flat(_forbidden(layout, settings, special.eos_ids, state)), active, backend)

    def best(rows: Tensor, logits: Tensor) -> Scan:
        own_forbidden, pick, own_match = rows_of((forbidden, required, match), rows)
        bans = None if layout.unconstrained else matcher
        return legal_topk(
            logits, layout.tokens_per_beam, special.blocked, own_forbidden, pick, bans, own_match, backend
        )

    if layout.filtered:
        scan = _filtered(forward.logits, plugins.allowed(state), layout.tokens_per_beam, special.eos_ids, backend)
    elif plugins.changes_scores:
        logprobs = reduce_chunks(lambda _, logits: logits.float().log_softmax(1), forward.logits, len(active))
        scan = best(
            torch.arange(len(active), device=active.device), flat(plugins.process(state, unflat(logprobs, shape)))
        )
        shift = scan.lse.nan_to_num(neginf=0.0, nan=torch.nan)  # a processor's scores count as they are
        scan = Scan(shift, scan.top_ids, scan.top_logprobs + shift[:, None], scan.picked + shift[:, None])
    else:
        scan = reduce_chunks(best, forward.logits, len(active))

    top = scan.top_logprobs
    if layout.do_sample:
        shares = (unflat(top, shape) / settings.temperature[..., None]).softmax(2)
        top = top.masked_fill(flat(shares.cumsum(2) - shares >= settings.top_p[..., None]), -torch.inf)
    # A required phrase outranks no_repeat_ngram_size once it has begun, or a phrase of the prompt could never recur.
    barred = (among(required, forbidden) & ~among(required, flat(wanted.continues))) | special.blocked[required]
    barred |= among(required, scan.top_ids.masked_fill(top == -torch.inf, -1))
    logprobs = torch.cat([top, scan.picked.masked_fill(barred, -torch.inf)], 1).masked_fill_(
        ~active[:, None], -torch.inf
    )
    tokens = torch.cat([scan.top_ids, required], 1).clamp_(min=0)
    faulty = (active & ~scan.lse.isfinite()).view(shape).any(1, keepdim=True)
    return Expansion(*unflat((forward.branches, tokens, logprobs), shape), faulty)


def _filtered(chunks: Chunks, allowed: Tensor, k: int, eos_ids: Tensor, backend: str) -> Scan:
    """The best ``k`` of each row's ``allowed`` tokens."""

    def scores(rows: Tensor, logits: Tensor) -> Scan:
        return vocab_scan(logits, 0, pick=allowed[rows], backend=backend)

    scan = reduce_chunks(scores, chunks, len(allowed))
    logprobs, order = (part[:, :k] for part in scan.picked.sort(dim=1, descending=True, stable=True))
    tokens = allowed.gather(1, order)
    closes = torch.isin(tokens, eos_ids)  # a sentence closed by each end id would crowd the n-best list
    return Scan(scan.lse, tokens, logprobs.masked_fill(closes & (closes.cumsum(1) > 1), -torch.inf), logprobs[:, :0])


def _forbidden(layout: Layout, settings: Settings, eos_ids: Tensor, state: State) -> Tensor:
    """[R, K, any], filled up with -1: end ids while it is too early, and tokens that would repeat an n-gram."""
    beams, n = state.beams, layout.no_repeat_ngram_size
    early = ~beams.match.met.all(2) | (state.length < settings.min_new_tokens)
    forbidden = torch.where(early[..., None], eos_ids, -1)
    prompt = settings.history
    if not n or prompt.shape[1] + beams.tokens.shape[2] < n:
        return forbidden
    history = torch.cat([prompt.flip(1)[:, None].expand(-1, early.shape[1], -1), beams.tokens], 2)  # -1 at both ends
    at = (state.length[..., None] + torch.arange(prompt.shape[1] - n + 1, prompt.shape[1], device=early.device)).clamp_(
        min=0
    )
    recent, grams = history.gather(2, at.expand(-1, early.shape[1], -1)), history.unfold(2, n, 1)
    same = (grams[..., :-1] == recent[:, :, None]).all(3) & (grams[..., 0] >= 0)
    return torch.cat([forbidden, torch.where(same, grams[..., -1], -1)], 2)
