"""Launches the kernels of neurologic_kernels.step.expand."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from neurologic_kernels import Scan
from neurologic_kernels.building_blocks import (
    Closed,
    Repeats,
    Scratch,
    Tiles,
    absent,
    block,
    carve,
    count_tiles,
    launch,
    rows_a_program,
    scan_into,
    scan_penalized,
    scan_tiles,
)  # fmt: skip
from neurologic_kernels.constants import MAX_POPS
from neurologic_kernels.step.expand import required_kernel, shortlist_kernel
from neurologic_kernels.step.near_baseline import near_baseline_kernel

from ...constraints.matching import BatchMatcher, NextTokens
from ..expand import Offer, penalizes_logits
from ..noise import gumbel_rows
from ..settings import Layout, Settings, SpecialTokens
from ..state import State
from .common import ban_automata, widths

TOPS = (64, MAX_POPS)  # the room for a beam's likeliest tokens


class _Required(NamedTuple):
    tokens: Tensor  # [rows, n], filled up with -1
    under_way: Tensor  # [rows, n]: it continues a phrase
    early: Tensor  # [rows]: no end id is allowed yet


class Shortlist:
    """Fills the offer and ``faulty`` [R, 1], a chunk of rows at a time."""

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        special: SpecialTokens,
        matcher: BatchMatcher,
        state: State,
        active: Tensor,
    ) -> None:
        self._layout, self._settings, self._special, self._state = layout, settings, special, state
        match, tables, device = state.beams.match, matcher.tables, active.device
        (tasks, beams), (n_spellings, longest) = state.beams.alive.shape, tables.spellings.tokens.shape[1:]
        rows, n, clauses = tasks * beams, matcher.max_constraint_tokens, match.met.shape[2]
        width, f32 = layout.tokens_per_beam + n + (layout.forced_end is not None), torch.float32
        *parts, self._rescored, self.faulty = carve(
            state.length, *[(torch.int64, [tasks, beams, n_spellings])] * 2,
            (torch.int64, [rows, n]), (torch.bool, [rows, n]), (torch.bool, [rows]),
            (torch.int64, [rows, width]), *[(f32, [rows, width])] * 2,
            (f32, [rows]), (torch.int64, [rows, 1]), (f32, [rows, 1]), (f32, [rows, 0]),
            (f32, [rows, width * layout.objective.changes_scores]), (torch.bool, [tasks, 1]),
        )  # fmt: skip
        self.wanted, self._required, self._offer = NextTokens(*parts[:2]), _Required(*parts[2:5]), Offer(*parts[5:8])
        self._first = Scan(*parts[8:])  # for a sample near a baseline: the model's first choice, legal or not
        each, (flags, spellings) = rows_a_program(rows, 1, 256), widths(matcher)
        launch(
            required_kernel, (triton.cdiv(rows, each),), state.length, settings.min_new_tokens, match, tables,
            self.wanted, self._required, self._offer, self.faulty, rows, beams, clauses, n_spellings, longest, n, width,
            ROWS=each, CLAUSES=flags, SPELLINGS=spellings, num_warps=1 if spellings <= 64 else 4,
        )  # fmt: skip
        self._closed = Closed.of(
            device, special.blocked, None if layout.unconstrained else (match.carry, matcher.token_edges)
        )
        self._bans, self._active, self._scratch, self._raw = ban_automata(matcher), active, Scratch(), False

    def read(self, places: Tensor, logits: Tensor, processed: Tensor | None = None) -> None:
        """``processed`` has the scores that a caller's processors have made of the ``logits``."""
        layout, settings, closed = self._layout, self._settings, self._closed
        plain = scores = scan_tiles(logits, closed, places, self._scratch)
        if processed is not None:
            scores, self._raw = scan_tiles(processed, closed, places, Scratch()), True
        elif layout.penalizes_repeats:
            repeats = Repeats(settings.repetition_penalty, settings.history, self._state.beams.tokens.flatten(0, 1))
            self._raw = not penalizes_logits(layout)
            scores = scan_penalized(logits, plain if self._raw else None, closed, places, repeats)
        self._shortlist(places, scores, plain)
        if layout.objective.changes_scores and layout.do_sample:
            blocked, no_picks = Closed.of(places.device, self._special.blocked), self._first.top_ids[:, :0]
            scan_into(self._first, scores.logits, blocked, no_picks, places, self._scratch)

    def offer(self) -> Offer:
        """[rows, tokens], with the objective's scores, once every chunk has been read."""
        layout, settings, state, eos_ids = self._layout, self._settings, self._state, self._special.eos_ids
        if not layout.objective.changes_scores:
            return self._offer
        (rows, width), vocab, device = self._rescored.shape, len(self._special.blocked), eos_ids.device
        each, gumbel = (
            rows_a_program(rows, 1),
            gumbel_rows(vocab, device) if layout.do_sample else absent(torch.float32, device),
        )
        launch(
            near_baseline_kernel, (triton.cdiv(rows, each),), self._rescored, self._offer, self._first, self._active,
            state.length, state.beams.tokens, settings, eos_ids, gumbel, rows, layout.num_beams, width,
            state.beams.tokens.shape[2], settings.baseline.shape[1], len(eos_ids), int(self._raw),
            int(layout.do_sample), ROWS=each, maxnreg=255,
        )  # fmt: skip
        return self._offer._replace(scores=self._rescored)

    def _shortlist(self, places: Tensor, scores: Tiles, plain: Tiles) -> None:
        layout, settings, beams, eos_ids = self._layout, self._settings, self._state.beams, self._special.eos_ids
        (rows, vocab), k = scores.logits.shape, layout.tokens_per_beam
        each, tiles, top = rows_a_program(rows, 1), count_tiles(vocab), block(k, TOPS)
        launch(
            shortlist_kernel, (triton.cdiv(rows, each),), *scores, *plain, self._closed, places, self._active,
            self._state.length, beams.tokens, beams.match.nodes, self._bans, settings, eos_ids, self._required,
            self._offer, self.faulty, scores.logits.stride(0), plain.logits.stride(0), rows, vocab, tiles,
            layout.num_beams, k, self._required.tokens.shape[1], self._offer.tokens.shape[1], len(eos_ids),
            beams.match.nodes.shape[2], settings.history.shape[1], beams.tokens.shape[2], layout.no_repeat_ngram_size,
            -1 if layout.forced_end is None else layout.forced_end, int(self._raw),
            int(layout.do_sample), ROWS=each, TILES=triton.next_power_of_2(tiles), TOP=top,
            num_warps=2 if top <= 64 and tiles <= 32 else 4, maxnreg=255,
        )  # fmt: skip
