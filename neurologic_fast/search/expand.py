"""Expand: offer each beam its likeliest legal tokens, and those of the phrases that it wants."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Scan, vocab_scan

from ..common.tensors import flat, rows_of, scatter_rows, tree_cat, unflat
from ..constraints.matching import BatchMatcher, NextTokens
from ..runtime.rows import Branches
from ..runtime.runner import Chunks, reduce_chunks
from .noise import gumbel, sample_keys
from .ops import among, legal_topk, trim_padding
from .penalties import forbidden_tokens, history, penalize_counts, penalize_repeats
from .plugins import Plugins
from .settings import Layout, Settings, SpecialTokens
from .state import Expansion, State


class Forward(NamedTuple):
    """The beams' pass through the model, with R x K rows."""

    active: Tensor  # [R, K]: the beams that ran
    branches: Branches  # [R, K], with the slots of their last tokens
    logits: Chunks


class Offer(NamedTuple):
    """[rows, tokens]: the likeliest, then the required, then near a baseline the model's first choice."""

    tokens: Tensor
    scores: Tensor
    logprobs: Tensor


def expand(
    layout: Layout,
    settings: Settings,
    special: SpecialTokens,
    matcher: BatchMatcher,
    plugins: Plugins,
    backend: str,
    state: State,
    forward: Forward,
) -> Expansion:
    shape, active, k = state.beams.alive.shape, forward.active.flatten(), layout.drawn_from
    wanted = matcher.next_tokens(state.beams.match)
    required = trim_padding(flat(matcher.constraint_tokens(wanted)), active, backend)
    if layout.forced_end is not None:
        last = (state.length + 1 == settings.max_new_tokens).expand(shape).reshape(-1, 1)
        required = torch.cat([required.masked_fill(last, -1), torch.where(last, layout.forced_end, -1)], 1)
    forbidden = trim_padding(flat(forbidden_tokens(layout, settings, special.eos_ids, state)), active, backend)
    match, bans = flat(state.beams.match), None if layout.unconstrained else matcher

    def offer(rows: Tensor, logits: Tensor, changed: Tensor) -> tuple[Tensor, tuple[Tensor, Offer]]:
        own_forbidden, pick, own_match = rows_of((forbidden, required, match), rows)
        scan = legal_topk(changed, k, special.blocked, own_forbidden, pick, bans, own_match, backend)
        ids, scores = torch.cat([scan.top_ids, pick], 1), torch.cat([scan.top_logprobs, scan.picked], 1)
        lse, logprobs = scan.lse, scores
        if changed is not logits:
            own, shift = vocab_scan(logits, 0, pick=ids, backend=backend), lse.nan_to_num(neginf=0.0, nan=torch.nan)
            lse, scores, logprobs = own.lse + shift * 0, scores + shift[:, None], own.picked
        offered = Offer(ids, scores, logprobs)
        if layout.objective.changes_scores:
            token, score = first_choice(changed, changed is not logits, special.blocked, backend)
            offered = tree_cat([offered, Offer(token, score, score)], 1)
        return rows, (lse, offered)

    if layout.filtered:
        lse, offered = _filtered(forward.logits, plugins.allowed(state), k, special.eos_ids, backend)
    else:
        rows, parts = tree_cat(
            list(itertools.starmap(offer, changed_scores(layout, settings, plugins, state, forward)))
        )
        lse, offered = scatter_rows(parts, rows, len(active))

    top, picked, first = offered.scores.tensor_split([k, k + required.shape[1]], 1)
    if layout.do_sample:
        shares = (unflat(top, shape) / settings.temperature[..., None]).softmax(2)
        beyond = shares.cumsum(2) - shares >= settings.top_p[..., None]
        top = top.masked_fill(flat(beyond | (shares < layout.min_p * shares[..., :1])), -torch.inf)
        top = top.masked_fill(plugins.truncated(top), -torch.inf) if plugins.truncates else top
    if k > layout.tokens_per_beam:  # only the winners of the draw can matter
        keys = sample_keys(layout, settings, state.length).flatten()
        noise = gumbel(keys, len(special.blocked), offered.tokens[:, :k].clamp(min=0))
        best = (top + settings.temperature.expand(shape).reshape(-1, 1) * noise).topk(layout.tokens_per_beam).indices
        columns = torch.cat(
            [best, torch.arange(k, offered.tokens.shape[1], device=best.device).expand(len(best), -1)], 1
        )
        top, offered = top.gather(1, best), Offer(*(part.gather(1, columns) for part in offered))
    if not layout.filtered:
        # A required phrase outranks no_repeat_ngram_size once begun, or a phrase of the prompt could never recur.
        barred = (among(required, forbidden) & ~among(required, flat(wanted.continues))) | special.blocked[required]
        if layout.forced_end is not None:
            top, picked, barred = top.masked_fill(last, -torch.inf), picked.clone(), barred & ~last
            picked[:, -1:] = torch.where(last, 0.0, -torch.inf)
        likeliest = offered.tokens[:, : top.shape[1]].masked_fill(top == -torch.inf, -1)
        picked = picked.masked_fill(barred | among(required, likeliest), -torch.inf)
    scores = torch.cat([top, picked, first], 1).masked_fill_(~active[:, None], -torch.inf)
    offered = unflat(Offer(offered.tokens.clamp(min=0), scores, offered.logprobs), shape)
    faulty = (active & ~lse.isfinite()).view(shape).any(1, keepdim=True)
    return expanded(layout, settings, special, state, forward, wanted, offered, faulty)


def changed_scores(
    layout: Layout, settings: Settings, plugins: Plugins, state: State, forward: Forward
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each chunk's rows and logits, and either those again or the scores that count in place of log-probabilities."""
    shape, chunks, penalizes = forward.active.shape, forward.logits, layout.penalizes_repeats or layout.count_penalties
    seen, on_logits = flat(history(settings, state)) if layout.penalizes_repeats else None, penalizes_logits(layout)

    def penalized(rows: Tensor, logits: Tensor) -> Tensor:
        if seen is None:
            scores = logits.log_softmax(1, dtype=torch.float32)
        else:
            scores = penalize_repeats(logits, seen[rows], settings.repetition_penalty[rows // shape[1]], on_logits)
        if not layout.count_penalties:
            return scores
        scores = penalize_counts(scores, flat(state.beams.tokens)[rows], *layout.count_penalties)
        return scores.log_softmax(1) if on_logits else scores

    if not plugins.changes_scores:
        return itertools.starmap(lambda rows, own: (rows, own, penalized(rows, own) if penalizes else own), chunks)
    # As in transformers, processors see the logits with one beam, and the log-probabilities with more.
    # Each chunk is copied, since under graphs the next one is written to the same buffer.
    logits = reduce_chunks(lambda _, logits: logits.clone(), chunks, shape.numel())
    rows = torch.arange(len(logits), device=logits.device)
    scores = penalized(rows, logits) if penalizes or shape[1] > 1 else logits.to(torch.float32, copy=True)
    changed = flat(plugins.process(state, unflat(scores, shape)))
    if shape[1] == 1:
        changed = changed - changed.logsumexp(1, keepdim=True).nan_to_num(neginf=0.0)
    return iter([(rows, logits, changed.contiguous())])


def penalizes_logits(layout: Layout) -> bool:
    """Or else the log-probabilities. Near a baseline the penalty is the one that the baseline's single beam had."""
    return layout.num_beams == 1 or layout.objective.changes_scores


def first_choice(scores: Tensor, raw: bool, blocked: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """[rows, 1]: the best token, legal or not, and its score, which unless ``raw`` is normalised."""
    scan = vocab_scan(scores, 1, blocked=blocked, backend=backend)
    return scan.top_ids.clamp(min=0), scan.top_logprobs + scan.lse.nan_to_num()[:, None] if raw else scan.top_logprobs


def expanded(
    layout: Layout,
    settings: Settings,
    special: SpecialTokens,
    state: State,
    forward: Forward,
    wanted: NextTokens,
    offer: Offer,
    faulty: Tensor,
) -> Expansion:
    """``offer`` is [R, K, tokens]."""
    if layout.objective.changes_scores:
        ends, noise = (offer.tokens[..., None] == special.eos_ids).any(3), None
        if layout.do_sample:
            noise = gumbel(sample_keys(layout, settings, state.length), len(special.blocked), offer.tokens)
        scores = layout.objective.scores(settings, state, offer.tokens, ends, offer.scores, noise)
        offer = Offer(offer.tokens[..., :-1], scores[..., :-1], offer.logprobs[..., :-1])
    return Expansion(forward.active, forward.branches, wanted, *offer, faulty)


def _filtered(chunks: Chunks, allowed: Tensor, k: int, eos_ids: Tensor, backend: str) -> tuple[Tensor, Offer]:
    """The best ``k`` of each row's ``allowed`` tokens, after its log-sum-exp."""

    def read(rows: Tensor, logits: Tensor) -> Scan:
        return vocab_scan(logits, 0, pick=allowed[rows], backend=backend)

    scan = reduce_chunks(read, chunks, len(allowed))
    logprobs, order = (part[:, :k] for part in scan.picked.sort(dim=1, descending=True, stable=True))
    tokens = allowed.gather(1, order)
    closes = torch.isin(tokens, eos_ids)  # a sentence closed by each end id would crowd the n-best list
    return scan.lse, Offer(tokens, logprobs.masked_fill(closes & (closes.cumsum(1) > 1), -torch.inf), logprobs)
