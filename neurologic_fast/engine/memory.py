"""What tasks take besides the weights, known before anything large is allocated."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from neurologic_kernels.constants import GUESSES

from ..common import limits
from ..runtime.recurrent_states import RECENT
from ..runtime.runner import ModelRunner
from ..search.settings import layout_of
from ..search.task import Task

_FED_BEAMS = 3  # the most texts of an Extend


class _Sums(NamedTuple):
    slots: int = 0  # in the trees
    prompt_slots: int = 0
    beams: int = 0
    candidates: int = 0
    phrase_starts: int = 0
    rows: int = 0  # of one forward pass
    kept_rows: int = 0  # whose logits outlive it
    states: int = 0  # of recurrent layers


class _Maxima(NamedTuple):
    """Tasks are padded to these, or share them."""

    scratch_slots: int = 0
    spellings: int = 0
    depth: int = 0
    num_beams: int = 0


class Footprint(NamedTuple):
    sums: _Sums = _Sums()
    maxima: _Maxima = _Maxima()

    @property
    def slots(self) -> int:
        """The most that the trees hold at one time."""
        return self.sums.slots + self.maxima.scratch_slots

    @property
    def states(self) -> int:
        return RECENT + self.sums.states

    def merged(self, other: "Footprint") -> "Footprint":
        sums = (ours + theirs for ours, theirs in zip(self.sums, other.sums, strict=True))
        return Footprint(_Sums(*sums), _Maxima(*map(max, self.maxima, other.maxima)))

    def size(self, runner: ModelRunner) -> int:
        """An estimate from above, in bytes."""
        sums, maximum, model = self.sums, self.maxima, runner.model
        cache = (self.slots + sums.prompt_slots) * model.slot_bytes + self.states * model.state_bytes
        search = sums.candidates * 64 * (4 + maximum.spellings) + sums.beams * 64 * maximum.depth
        lookahead = sums.phrase_starts * (24 * (maximum.depth + maximum.spellings) + 8 * maximum.num_beams)
        graphs = runner.graphs.nbytes if runner.graphs else 0
        logits = (12 * min(runner.chunk_rows, sums.rows) + 8 * sums.kept_rows) * model.vocab
        return cache + search + lookahead + graphs + logits


def footprint(tasks: Iterable[Task], runner: ModelRunner) -> Footprint:
    return functools.reduce(Footprint.merged, (_footprint(task, runner) for task in tasks), Footprint())


def _footprint(task: Task, runner: ModelRunner) -> Footprint:
    layout, widths, depth = layout_of(task, runner.model.vocab), task.program.widths, task.options.max_new_tokens
    beams, lookahead = layout.num_beams, layout.lookahead
    candidates = beams * (layout.tokens_per_beam + widths["constraint_tokens"])
    limits.check("the number of candidates in a step (beams x tokens offered to each)", candidates, limits.CANDIDATES)
    slots, rows, starts, scratch = beams * depth, beams, 0, 0
    slots += 2 * (GUESSES * beams * bool(runner.queue) + min(depth, runner.row_cost.max_guesses))  # of two passes
    if lookahead:
        starts, rows = candidates * (1 + (lookahead.steps - 1) * lookahead.width), candidates * lookahead.width
        slots += starts + beams * lookahead.steps
        scratch = runner.chunk_rows * (widths["longest"] - 1)
    prompt, kept = len(task.prompt) + len(task.source or ()), beams if beams <= _FED_BEAMS else 0
    # A beam reads one state and writes one. A lookahead with fewer than that for its rows only takes more passes.
    states = 3 + 2 * max(beams, min(rows, runner.budget // 4 // max(1, runner.model.state_bytes)))
    sums = _Sums(slots, prompt, beams, candidates + beams * layout.drawn_from // 8, starts, rows, kept, states)
    return Footprint(sums, _Maxima(scratch, widths["spellings"], depth, beams))


def out_of_memory(error: Exception) -> bool:
    """The CPU allocator, cuBLAS and Triton say so only in words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)
