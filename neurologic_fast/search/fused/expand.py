"""Launches the kernels of neurologic_kernels.step.expand."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from neurologic_kernels.building_blocks import (
    Closed,
    Scratch,
    block,
    carve,
    launch,
    rows_a_program,
    scan_tiles,
)  # fmt: skip
from neurologic_kernels.step.expand import required_kernel, shortlist_kernel

from ...constraints.matching import BatchMatcher, NextTokens
from ...runtime.runner import Chunks
from ..expand import Offer
from ..settings import Layout, Settings, SpecialTokens
from ..state import State
from .common import automaton


class _Required(NamedTuple):
    tokens: Tensor  # [rows, n], filled up with -1
    under_way: Tensor  # [rows, n]: it continues a phrase
    early: Tensor  # [rows]: no end id is allowed yet


class Shortlist:
    """Fills ``offer`` and ``faulty`` [R, 1], a chunk of rows at a time."""

    def __init__(
        self, layout: Layout, settings: Settings, special: SpecialTokens, matcher: BatchMatcher, state: State
    ) -> None:
        self._layout, self._settings, self._special, self._state = layout, settings, special, state
        match, tables = state.beams.match, matcher.tables
        (tasks, beams), (n_spellings, longest) = state.beams.alive.shape, tables.spellings.tokens.shape[1:]
        rows, n, clauses = tasks * beams, matcher.most_constraint_tokens, match.met.shape[2]
        width = layout.tokens_per_beam + n + (layout.forced_end is not None)
        *parts, self.faulty = carve(
            state.length, *[(torch.int64, [tasks, beams, n_spellings])] * 2,
            (torch.int64, [rows, n]), (torch.bool, [rows, n]), (torch.bool, [rows]),
            (torch.int64, [rows, width]), *[(torch.float32, [rows, width])] * 2, (torch.bool, [tasks, 1]),
        )  # fmt: skip
        self.wanted, self._required, self.offer = NextTokens(*parts[:2]), _Required(*parts[2:5]), Offer(*parts[5:])
        each = rows_a_program(rows, 1, 256)
        launch(
            required_kernel, (triton.cdiv(rows, each),), state.length, settings.min_new_tokens, match, tables,
            self.wanted, self._required, self.offer, self.faulty, rows, beams, clauses, n_spellings, longest, n, width,
            ROWS=each, CLAUSES=block(clauses), SPELLINGS=block(n_spellings), num_warps=1 if n_spellings <= 64 else 4,
        )  # fmt: skip
        self._bans = tuple(automaton(matcher, column) for column in matcher.ban_columns)
        self._closed = Closed(special.blocked)
        if not layout.unconstrained:
            self._closed = Closed(special.blocked, match.carry, matcher.token_edges)

    def read(self, chunks: Chunks, active: Tensor, raw: bool, scratch: Scratch) -> None:
        layout, settings, beams, eos_ids = self._layout, self._settings, self._state.beams, self._special.eos_ids
        for places, logits in chunks:
            (rows, vocab), (parts, tiles) = logits.shape, scan_tiles(logits, self._closed, places, scratch)
            each, k = rows_a_program(rows, 1), layout.tokens_per_beam
            launch(
                shortlist_kernel, (triton.cdiv(rows, each),), logits, self._closed, places, parts, active,
                self._state.length, beams.tokens, beams.match.nodes, self._bans, settings, eos_ids, self._required,
                self.offer, self.faulty, logits.stride(0), rows, vocab, tiles, layout.num_beams, k,
                self._required.tokens.shape[1], self.offer.tokens.shape[1], len(eos_ids), beams.match.nodes.shape[2],
                settings.history.shape[1], beams.tokens.shape[2], layout.no_repeat_ngram_size,
                -1 if layout.forced_end is None else layout.forced_end,
                RAW=raw, SAMPLED=layout.do_sample, ROWS=each, TILES=triton.next_power_of_2(tiles), TOP=block(k),
                num_warps=2 if k <= 64 and tiles <= 32 else 4, maxnreg=255,
            )  # fmt: skip
