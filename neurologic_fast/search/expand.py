"""Expand: run the beams through the model, and offer each its likeliest tokens and those of wanted phrases."""

import sys

import torch
from torch import Tensor

from neurologic_kernels import Scan, vocab_scan

from ..constraints.matcher import MatchState
from ..tensors import each, flat, rows_of
from .options import Options
from .state import Beams, Expansion, Setup, State


def tokens_per_beam(options: Options, free: bool) -> int:
    if options.tokens_per_beam:
        return options.tokens_per_beam
    if options.do_sample:
        return options.top_k or sys.maxsize
    # Plain beam search looks at enough tokens to fill the beam even if every end id is among them.
    return options.num_beams * (max(2, 1 + len(options.eos_token_id)) if free and not options.lookahead else 1)


def expand(setup: Setup, state: State) -> Expansion:
    beams, cache, options = state.beams, setup.cache, setup.options
    shape, alive = beams.alive.shape, beams.alive.flatten()
    width = min(tokens_per_beam(options, setup.free), len(setup.inputs.blocked))
    guides, forbidden = setup.matcher.guides(beams.match).flatten(0, 1), _forbidden(setup, state).flatten(0, 1)
    if not setup.fixed:  # the padding is at the end, and every later phase would pay for it
        guides = guides[:, : int(((guides >= 0).sum(1) * alive).max())]
    match, only = flat(beams.match), _only(setup, state)
    if only:
        width = min(width, max(map(len, only)))

    def read(logits: Tensor, rows: Tensor) -> Scan:
        if only:
            closed = torch.ones_like(logits, dtype=torch.bool)
            for place, row in enumerate(rows.tolist()):
                closed[place, only[row]] = False
            return vocab_scan(logits, width, blocked=closed, pick=guides[rows], backend=setup.backend)
        return _scan(setup, logits, width, *rows_of((match, forbidden, guides), rows))

    branches = cache._grow(flat(beams.branches), alive)
    if setup.hooks and setup.hooks.process:
        logits = cache._run(branches, beams.last.flatten(), alive, lambda logits, _: logits, skip=True)
        scores = setup.hooks.process(sequences(setup, state).flatten(0, 1), logits.float().log_softmax(1))
        scan = read(scores, torch.arange(len(alive), device=alive.device))
        shift = scan.lse.nan_to_num(neginf=0.0, nan=torch.nan)  # a processor's scores count as they are
        scan = Scan(shift, scan.top_ids, scan.top_logprobs + shift[:, None], scan.picked + shift[:, None])
    else:
        scan = cache._run(branches, beams.last.flatten(), alive, read, skip=not setup.fixed)
    state.faulty.logical_or_((alive & ~scan.lse.isfinite()).view(shape).any(1))

    top = scan.top_logprobs
    if options.do_sample and options.top_p < 1:
        shares = (top / options.temperature).softmax(1)
        top = top.masked_fill(shares.cumsum(1) - shares >= options.top_p, -torch.inf)
    if only and len(options.eos_token_id) > 1:  # a sentence closed by each end id would crowd the n-best list
        closes = torch.isin(scan.top_ids, setup.inputs.ends)
        top = top.masked_fill(closes & (closes.cumsum(1) > 1), -torch.inf)
    # A required phrase outranks no_repeat_ngram_size once it has begun, or a phrase of the prompt could never recur.
    continues = setup.matcher._next_tokens(beams.match)[1].flatten(0, 1)
    barred = (_among(guides, forbidden) & ~_among(guides, continues)) | setup.inputs.blocked[guides]
    offered = scan.top_ids.masked_fill(top == -torch.inf, -1)
    logprobs = torch.cat([top, scan.picked.masked_fill(barred | _among(guides, offered), -torch.inf)], 1)
    tokens = torch.cat([scan.top_ids, guides], 1).clamp_(min=0)
    expansion = Expansion(branches, tokens, logprobs.masked_fill_(~alive[:, None], -torch.inf))
    return each(lambda x: x.unflatten(0, shape), expansion)


def sequences(setup: Setup, state: State) -> Tensor:
    """[R, K, prompt + generated], as transformers' processors and criteria expect them."""
    assert setup.hooks
    beams = state.beams
    prefix = setup.hooks.prefix[:, None].expand(-1, beams.alive.shape[1], -1)
    return torch.cat([prefix, beams.tokens[..., : int(state.length.max())].clamp(min=0)], 2)


def _only(setup: Setup, state: State) -> list[list[int]]:
    """For each of the R x K beams, the tokens that its task's guide allows. Empty without guides."""
    options, beams = setup.options, state.beams
    if not setup.tasks or not setup.tasks[0].guide:
        return []
    rows = zip(setup.tasks, beams.tokens.tolist(), beams.alive.tolist(), state.length.tolist(), strict=True)
    return [
        task.guide.next_tokens(tokens[:length], options.min_new_tokens, options.max_new_tokens)
        if alive and task.guide
        else []
        for task, several, living, length in rows
        for tokens, alive in zip(several, living, strict=True)
    ]


def _among(tokens: Tensor, others: Tensor) -> Tensor:
    return (tokens[:, :, None] == others[:, None, :]).any(2)


def _forbidden(setup: Setup, state: State) -> Tensor:
    """[R, K, any], filled up with -1: end ids while it is too early, and tokens that would repeat an n-gram."""
    beams, options = state.beams, setup.options
    early = ~beams.match.met.all(2) | (state.length < options.min_new_tokens)[:, None]
    forbidden = torch.where(early[..., None], setup.inputs.ends, -1)
    if options.no_repeat_ngram_size:
        forbidden = torch.cat([forbidden, _repeats(setup, beams, state.length)], 2)
    if setup.fixed:
        return forbidden
    return forbidden[..., (forbidden >= 0).flatten(0, 1).any(0)]


def _repeats(setup: Setup, beams: Beams, length: Tensor) -> Tensor:
    n, prompt = setup.options.no_repeat_ngram_size, setup.inputs.history
    history = torch.cat([prompt[:, None].expand(-1, beams.alive.shape[1], -1), beams.tokens], 2)  # -1 at both ends
    if history.shape[2] < n:
        return history[..., :0]
    at = (prompt.shape[1] + length[:, None, None] - torch.arange(n - 1, 0, -1, device=length.device)).clamp_(min=0)
    recent = history.gather(2, at.expand(-1, history.shape[1], -1))
    grams = history.unfold(2, n, 1)
    same = (grams[..., :-1] == recent[:, :, None]).all(3) & (grams[..., 0] >= 0)
    return torch.where(same, grams[..., -1], -1)


def _scan(setup: Setup, logits: Tensor, width: int, match: MatchState, forbidden: Tensor, guides: Tensor) -> Scan:
    """The best ``width`` tokens of each row that are not blocked, forbidden or banned."""
    vocab, matcher = logits.shape[1], setup.matcher
    if setup.fixed:
        blocked = torch.zeros(len(logits), vocab + 1, dtype=torch.bool, device=logits.device)
        blocked = blocked.scatter_(1, forbidden % (vocab + 1), True)[:, :vocab] | setup.inputs.blocked
        if not setup.free:
            banned = matcher.banned(each(lambda x: x[None], match))[0, :, :vocab]
            blocked[:, : banned.shape[1]] |= banned
        return vocab_scan(logits, width, blocked=blocked, pick=guides, backend=setup.backend)

    # Walking the whole vocabulary would cost a CPU as much as the model does. Look at a few more tokens than are
    # needed, and at many more only in the rows where too few of them pass.
    def search(logits: Tensor, match: MatchState, forbidden: Tensor, pick: Tensor | None, wide: int) -> Scan:
        scan = vocab_scan(logits, min(wide, vocab), blocked=setup.inputs.blocked, pick=pick, backend=setup.backend)
        out = _among(scan.top_ids, forbidden) | (scan.top_ids < 0)
        if not setup.free:
            out |= matcher.banned(each(lambda x: x[None], match), scan.top_ids.clamp(min=0)[None])[0]
        order = out.argsort(dim=1, stable=True)[:, :width]
        gap = out.gather(1, order)
        ids = scan.top_ids.gather(1, order).masked_fill_(gap, -1)
        logprobs = scan.top_logprobs.gather(1, order).masked_fill_(gap, -torch.inf)
        short = (gap[:, -1] & (scan.top_ids[:, -1] >= 0)).nonzero()[:, 0]
        if len(short) and wide < vocab:
            more = search(*rows_of((logits, match, forbidden), short), None, 8 * wide)
            ids[short], logprobs[short] = more.top_ids, more.top_logprobs
        return Scan(scan.lse, ids, logprobs, scan.picked)

    return search(logits, match, forbidden, guides, width + 4 + width // 4)
