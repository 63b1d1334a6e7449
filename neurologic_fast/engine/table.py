"""The request table: the running tasks of one layout, a row each. A change makes a new table."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..common.tensors import resize, rows_of, tree_cat, upload, widest
from ..constraints.arena import ConstraintArena
from ..constraints.matching import BatchMatcher
from ..constraints.tables import TABLES_PADDING, Tables, build_tables
from ..runtime.kv_pool import Held
from ..runtime.runner import ModelRunner
from ..search.settings import (
    SETTINGS_PADDING,
    Layout,
    Settings,
    SpecialTokens,
    build_settings,
    special_tokens,
    widths_of,
)
from ..search.state import STATE_PADDING, State, first_state, held_slots
from ..search.task import Task
from .request import RequestSlot
from .texts import ones


class TableRows(NamedTuple):
    """[R, ...], on the device."""

    settings: Settings
    tables: Tables
    state: State


_PADDING = TableRows(SETTINGS_PADDING, TABLES_PADDING, STATE_PADDING)


class Progress(NamedTuple):
    """What the host knows of a task."""

    beams: int = 0  # live at the last read
    rows: int = 1  # expected of the next step
    exact: bool = True  # the last read came after the last step
    tokens: int = 0  # written at the last read


class Table(NamedTuple):
    layout: Layout
    special: SpecialTokens
    slots: tuple[RequestSlot, ...]
    progress: tuple[Progress, ...]
    rows: TableRows
    matcher: BatchMatcher  # of ``rows.tables``

    @classmethod
    def of(
        cls,
        slots: Sequence[RequestSlot],
        layout: Layout,
        arena: ConstraintArena,
        runner: ModelRunner,
        suppressed: list[int],
    ) -> Self:
        """Tasks before their first step. Their programs are in ``arena``."""
        tasks, widths = [slot.task for slot in slots], _widths(slots)
        programs = [task.program for task in tasks]
        on_host = (
            special_tokens(layout, runner.model.vocab, suppressed),
            build_settings(tasks, layout, widths),
            build_tables(programs, widths),
            torch.tensor([[slot.prompt, slot.task.prompt[-1]] for slot in slots]),
        )
        special, settings, tables, roots = upload(on_host, arena.device)
        matcher = BatchMatcher(programs, tables, arena, runner.backend)
        state = first_state(layout, widths, matcher.start([task.prompt for task in tasks]), roots[:, :1], roots[:, 1:])
        return cls(
            layout, special, tuple(slots), (Progress(),) * len(slots), TableRows(settings, tables, state), matcher
        )

    @property
    def tasks(self) -> list[Task]:
        return [slot.task for slot in self.slots]

    @property
    def state(self) -> State:
        return self.rows.state

    @property
    def held(self) -> list[Held]:
        """A lone beam keeps its path after its end, until the prefix cache has had it."""
        beams = self.state.beams
        held = held_slots(beams)
        if self.layout.num_beams == 1:
            held[0] = held[0]._replace(alive=ones(len(self.slots), beams.alive.device)[:, None])
        return held

    def joined(self, other: "Table") -> "Table":
        slots = self.slots + other.slots
        rows = tree_cat([resize(table.rows, _PADDING, _widths(slots)) for table in (self, other)])
        return self._with_slots(slots, self.progress + other.progress, rows)

    def only(self, places: Sequence[int]) -> "Table":
        """The other tasks leave, and with them the padding that they needed."""
        if len(places) == len(self.slots):
            return self
        slots, index = tuple(self.slots[at] for at in places), upload(torch.tensor(places), self.state.length.device)
        rows = resize(rows_of(self.rows, index), _PADDING, _widths(slots))
        return self._with_slots(slots, tuple(self.progress[at] for at in places), rows)

    def _with_slots(self, slots: tuple[RequestSlot, ...], progress: tuple[Progress, ...], rows: TableRows) -> "Table":
        matcher = self.matcher.for_others([slot.task.program for slot in slots], rows.tables)
        return Table(self.layout, self.special, slots, progress, rows, matcher)

    def runnable(self, runner: ModelRunner) -> tuple[Tensor, int]:
        """The beams that run in the next step [R, K], and a bound on their number that takes no read.

        If there are more than the host expected, the last tasks sit the step out.
        """
        alive, expected = self.state.beams.alive, sum(progress.rows for progress in self.progress)
        if all(progress.exact for progress in self.progress):
            return alive, expected
        count = min(runner.round_up(max(expected, self.layout.num_beams)), alive.numel())
        return alive if count == alive.numel() else runner.pool.fitting(alive, count), count

    def advanced(self, state: State) -> "Table":
        progress = tuple([Progress(beams, rows, False, tokens) for beams, rows, _, tokens in self.progress])
        return Table(self.layout, self.special, self.slots, progress, TableRows(*self.rows[:2], state), self.matcher)

    def informed(self, alive: Tensor, length: Tensor, late: bool) -> "Table":
        """After a read of the state. A ``late`` one is of the state before the last step."""
        layout, progress = self.layout, []
        for task, known, beams, tokens in zip(
            self.tasks, self.progress, map(sum, alive.tolist()), length.tolist(), strict=True
        ):
            rows = beams
            if late and tokens[0] + 1 >= task.options.max_new_tokens:
                rows = 0
            elif late and beams > 2 * known.beams:  # the beam is still filling up
                rows = min(
                    layout.num_beams, beams * (layout.tokens_per_beam + task.program.widths["constraint_tokens"])
                )
            progress.append(Progress(beams, rows, not late, tokens[0]))
        return Table(layout, self.special, self.slots, tuple(progress), self.rows, self.matcher)


def _widths(slots: Sequence[RequestSlot]) -> dict[str, int]:
    return widest(widths_of(slot.task) for slot in slots)
