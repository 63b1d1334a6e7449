"""Launches the kernels of neurologic_kernels.step.match."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from neurologic_kernels.building_blocks import (
    block,
    carve,
    launch,
    rows_a_program,
)
from neurologic_kernels.step.match import filter_kernel, match_kernel

from ...constraints import matching
from ...constraints.matching import BatchMatcher, Match, MatchState
from .. import noise
from ..match import label_weights
from ..settings import Layout, Settings
from ..state import Candidates, Expansion, State
from .common import automaton


class _Inputs(NamedTuple):
    length: Tensor
    total: Tensor
    verdict: Tensor
    scores: Tensor
    stops: Tensor | None  # by a caller's criteria
    eos_ids: Tensor
    edges: Tensor | None  # None if no automaton is walked
    kinds: Tensor
    labels: Tensor
    gumbel: Tensor | None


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
        valid, token, logprob, total, verdict, Match(MatchState(*parts[: len(old)]), *outcome), ends, group, unmet
    )

    bans = tuple(automaton(matcher, column) for column in matcher.ban_columns)
    formula = automaton(matcher, matching.FORMULA) if matcher.has_formula else None
    stop, clauses, flags = (
        automaton(matcher, matching.STOP) if matcher.has_stop else None,
        old.met.shape[2],
        old.seen.shape[2],
    )
    sampled = layout.do_sample and not layout.objective.changes_scores
    given = _Inputs(
        state.length, state.beams.total, state.beams.verdict, expansion.scores, stops, eos_ids,
        matcher.token_edges if bans or formula or stop else None, matcher.vocabulary.kinds(device),
        label_weights(clauses, device), noise.gumbel_rows(vocab, device) if sampled else None,
    )  # fmt: skip
    sizes, lanes = {"FLAGS": block(flags), "SPELLINGS": block(spellings)}, token.numel()
    widest = max(sizes.values())
    each = rows_a_program(lanes, max(1, 256 // widest), (1 << 16) // widest)
    launch(
        match_kernel, (triton.cdiv(lanes, each),), token, given, old, expansion.wanted, matcher.tables,
        settings, bans, formula, stop, out, rank, shortfalls, lanes, beams, width, old.nodes.shape[2], clauses, flags,
        formula.trie.flags.shape[1] if formula else 0, matcher.tables.negates.shape[2], spellings, longest,
        len(eos_ids), reserved, int(not layout.unconstrained), int(matcher.programs[0].opens_anywhere),
        OWN_BANS=matching.BANS in matcher.ban_columns, ROWS=each, **sizes, num_warps=4, maxnreg=255,
    )  # fmt: skip
    if not layout.unconstrained:
        launch(filter_kernel, (tasks,), shortfalls, settings.max_clauses_behind, valid, beams * width)
    return out, rank
