"""Launches the kernels of neurologic_kernels.step.match."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from neurologic_kernels.building_blocks import absent, carve, launch, rows_a_program
from neurologic_kernels.step.match import filter_kernel, match_kernel

from ...constraints import matching
from ...constraints.matching import BatchMatcher, BatchState, Match
from .. import noise
from ..match import label_weights
from ..settings import Layout, Settings
from ..state import Candidates, Expansion, State
from .common import automaton, ban_automata, widths


class _Inputs(NamedTuple):
    length: Tensor
    total: Tensor
    verdict: Tensor
    scores: Tensor
    eos_ids: Tensor
    kinds: Tensor
    labels: Tensor
    stops: Tensor  # by a caller's criteria
    has_stops: bool
    gumbel: Tensor
    sampled: bool
    walks: bool  # any automaton


def match(
    layout: Layout,
    settings: Settings,
    eos_ids: Tensor,
    matcher: BatchMatcher,
    state: State,
    expansion: Expansion,
    stops: Tensor | None,
    reserved: int,
    vocab: int,
) -> tuple[Candidates, Tensor]:
    """Also their ranks, before lookahead."""
    old, (tasks, beams, width), device = state.beams.match, expansion.tokens.shape, state.length.device
    shape, (spellings, longest) = [tasks, beams * width], matcher.tables.spellings.tokens.shape[1:]
    types = {"?": torch.bool, "q": torch.int64, "f": torch.float32}
    parts = carve(
        state.length,
        *((x.dtype, [*shape, *x.shape[2:]]) for x in old),
        *((types[code], shape) for code in "????qf??ff?qqfq"),
    )
    *outcome, valid, total, verdict, ends, group, unmet, rank, shortfalls = parts[len(old) :]
    token, logprob = expansion.tokens.flatten(1), expansion.logprobs.flatten(1)
    out = Candidates(
        valid, token, logprob, total, verdict, Match(BatchState(*parts[: len(old)]), *outcome), ends, group, unmet
    )

    bans, formula = ban_automata(matcher), automaton(matcher, matching.FORMULA, matcher.has_formula)
    stop = automaton(matcher, matching.STOP, matcher.has_stop)
    clauses, flags, lanes = old.met.shape[2], old.seen.shape[2], token.numel()
    sampled = layout.do_sample and not layout.objective.changes_scores
    given = _Inputs(
        state.length, state.beams.total, state.beams.verdict, expansion.scores, eos_ids,
        matcher.vocabulary.kinds(device), label_weights(clauses, device),
        absent(torch.bool, device) if stops is None else stops, stops is not None,
        noise.gumbel_rows(vocab, device) if sampled else absent(torch.float32, device), sampled,
        any(one.used for one in (*bans, formula, stop)),
    )  # fmt: skip
    narrow, wide = widths(matcher)
    each = rows_a_program(lanes, max(1, 512 // wide), (1 << 16) // wide)
    launch(
        match_kernel, (triton.cdiv(lanes, each),), token, given, old, expansion.wanted, matcher.tables,
        settings, bans, formula, stop, out, rank, shortfalls, lanes, beams, width, old.nodes.shape[2], clauses, flags,
        formula.trie.flags.shape[1], matcher.tables.negates.shape[2], spellings, longest,
        len(eos_ids), reserved, int(not layout.unconstrained), int(matcher.programs[0].opens_anywhere),
        ROWS=each, FLAGS=narrow, SPELLINGS=wide, num_warps=8 if narrow > 16 else 4, maxnreg=255,
    )  # fmt: skip
    if not layout.unconstrained:
        launch(filter_kernel, (tasks,), shortfalls, settings.max_clauses_behind, valid, beams * width)
    return out, rank
