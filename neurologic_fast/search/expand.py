"""Expand: offer each beam its likeliest legal tokens, and those of the phrases that it wants."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Scan, vocab_scan

from ..constraints.matching import BatchMatcher, NextTokens
from ..runtime.kv_pool import Branches
from ..runtime.runner import Chunks, ModelRunner, reduce_chunks
from ..tensors import flat, rows_of, unflat
from .ops import among, legal_topk, trim_padding
from .penalties import forbidden_tokens, history, penalize_repeats
from .plugins import Plugins
from .regret import regret
from .settings import Layout, Settings, SpecialTokens
from .state import Expansion, State


class Forward(NamedTuple):
    """The beams' pass through the model, with R x K rows."""

    active: Tensor  # the beams that ran
    branches: Branches  # with the slots of their last tokens
    logits: Chunks


class _Offer(NamedTuple):
    """[rows, tokens]: the likeliest, then the required, then under regret the model's first choice."""

    lse: Tensor  # [rows]
    tokens: Tensor
    scores: Tensor
    logprobs: Tensor


def expand(
    layout: Layout,
    settings: Settings,
    special: SpecialTokens,
    matcher: BatchMatcher,
    plugins: Plugins,
    runner: ModelRunner,
    state: State,
    wanted: NextTokens,
    forward: Forward,
) -> Expansion:
    shape, active, backend = state.beams.alive.shape, forward.active, runner.backend
    required = trim_padding(flat(matcher.constraint_tokens(wanted)), active, backend)
    if layout.forced_end is not None:
        last = (state.length + 1 == settings.max_new_tokens).expand(shape).reshape(-1, 1)
        required = torch.cat([required.masked_fill(last, -1), torch.where(last, layout.forced_end, -1)], 1)
    forbidden = trim_padding(flat(forbidden_tokens(layout, settings, special.eos_ids, state)), active, backend)
    match, bans = flat(state.beams.match), None if layout.unconstrained else matcher
    seen = flat(history(settings, state)) if layout.penalizes_repeats else None

    def offer(rows: Tensor, logits: Tensor, changed: Tensor | None = None) -> _Offer:
        """``changed`` scores count as they are, in place of the log-probabilities."""
        own_forbidden, pick, own_match = rows_of((forbidden, required, match), rows)
        if seen is not None:
            penalty = settings.repetition_penalty[rows // shape[1]]
            changed = penalize_repeats(logits, seen[rows], penalty, on_logits=shape[1] == 1 or layout.regret)
        scores, k = logits if changed is None else changed, layout.tokens_per_beam
        scan = legal_topk(scores, k, special.blocked, own_forbidden, pick, bans, own_match, backend)
        tokens, values = [scan.top_ids, pick], [scan.top_logprobs, scan.picked]
        if layout.regret:
            first = vocab_scan(scores, 1, blocked=special.blocked, backend=backend)
            tokens, values = [*tokens, first.top_ids], [*values, first.top_logprobs]
        ids, normalized = torch.cat(tokens, 1), torch.cat(values, 1)
        if changed is None:
            return _Offer(scan.lse, ids, normalized, normalized)
        own = vocab_scan(logits, 0, pick=ids, backend=backend)
        shift = scan.lse.nan_to_num(neginf=0.0, nan=torch.nan)
        return _Offer(own.lse + shift * 0, ids, normalized + shift[:, None], own.picked)

    if layout.filtered:
        offered = _filtered(forward.logits, plugins.allowed(state), layout.tokens_per_beam, special.eos_ids, backend)
    elif plugins.changes_scores:
        logprobs = reduce_chunks(lambda _, logits: logits.float().log_softmax(1), forward.logits, len(active))
        changed = flat(plugins.process(state, unflat(logprobs.clone(), shape)))
        offered = offer(torch.arange(len(active), device=active.device), logprobs, changed)
    else:
        offered = reduce_chunks(offer, forward.logits, len(active))

    top, picked, first = offered.scores.tensor_split(
        [layout.tokens_per_beam, layout.tokens_per_beam + required.shape[1]], 1
    )
    if layout.do_sample:
        shares = (unflat(top, shape) / settings.temperature[..., None]).softmax(2)
        top = top.masked_fill(flat(shares.cumsum(2) - shares >= settings.top_p[..., None]), -torch.inf)
    if not layout.filtered:
        # A required phrase outranks no_repeat_ngram_size once begun, or a phrase of the prompt could never recur.
        barred = (among(required, forbidden) & ~among(required, flat(wanted.continues))) | special.blocked[required]
        if layout.forced_end is not None:
            top, picked, barred = top.masked_fill(last, -torch.inf), picked.clone(), barred & ~last
            picked[:, -1:] = torch.where(last, 0.0, -torch.inf)
        likeliest = offered.tokens[:, : top.shape[1]].masked_fill(top == -torch.inf, -1)
        picked = picked.masked_fill(barred | among(required, likeliest), -torch.inf)
    scores = torch.cat([top, picked, first], 1).masked_fill_(~active[:, None], -torch.inf)
    tokens, scores, logprobs = unflat((offered.tokens.clamp(min=0), scores, offered.logprobs), shape)
    if layout.regret:
        scores = regret(layout, settings, special.eos_ids, state, tokens, scores, runner.model.vocab)
        tokens, scores, logprobs = (part[..., :-1] for part in (tokens, scores, logprobs))
    faulty = (active & ~offered.lse.isfinite()).view(shape).any(1, keepdim=True)
    return Expansion(unflat(forward.branches, shape), tokens, scores, logprobs, faulty)


def _filtered(chunks: Chunks, allowed: Tensor, k: int, eos_ids: Tensor, backend: str) -> _Offer:
    """The best ``k`` of each row's ``allowed`` tokens."""

    def read(rows: Tensor, logits: Tensor) -> Scan:
        return vocab_scan(logits, 0, pick=allowed[rows], backend=backend)

    scan = reduce_chunks(read, chunks, len(allowed))
    logprobs, order = (part[:, :k] for part in scan.picked.sort(dim=1, descending=True, stable=True))
    tokens = allowed.gather(1, order)
    closes = torch.isin(tokens, eos_ids)  # a sentence closed by each end id would crowd the n-best list
    return _Offer(scan.lse, tokens, logprobs.masked_fill(closes & (closes.cumsum(1) > 1), -torch.inf), logprobs)
