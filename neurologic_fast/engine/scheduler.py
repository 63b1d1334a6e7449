"""Who runs now: first come, first served, within the memory budget."""

import itertools
from collections.abc import Iterable, Sequence

from ..errors import LimitError
from ..runtime.runner import ModelRunner
from ..search.task import Task
from .memory import Footprint, footprint
from .request import Call, RequestSlot

MAX_TASKS = 1024  # beyond a few chunks of rows, a larger batch is no faster


def lockstep(slot: RequestSlot) -> object:
    """Slots that agree in this start together and stay together: a caller's processors see their whole batch."""
    return slot.task.processors or slot.call


def groups(slots: Iterable[RequestSlot]) -> list[list[RequestSlot]]:
    return [list(group) for _, group in itertools.groupby(slots, lockstep)]


class Scheduler:
    def __init__(self, runner: ModelRunner, budget: int) -> None:
        self._runner, self._budget = runner, budget
        self._room = budget  # lowered when tasks run out of memory all the same
        self._blocked: tuple[Sequence[RequestSlot], object] | None = (
            None  # who was running when a group last had to wait
        )

    def fits(self, tasks: Sequence[Task]) -> bool:
        return footprint(tasks, self._runner).size(self._runner) <= self._budget

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse ``tasks`` that cannot run together even with the engine to themselves."""
        needed = footprint(tasks, self._runner).size(self._runner)
        if needed > self._budget:
            raise LimitError(
                f"this search could take {needed / 2**20:,.1f} MiB, and max_memory is {self._budget / 2**20:,.1f} MiB. "
                "Lower num_beams, max_new_tokens or the lookahead, or raise max_memory"
            )

    def admit(self, calls: Iterable[Call], running: Sequence[RequestSlot]) -> list[RequestSlot]:
        """Slots for the waiting calls whose turn it is."""
        started, taken = {slot.call for slot in running}, self._runner.pool.placement.numbers
        numbers = itertools.filterfalse(taken.__contains__, itertools.count())
        waiting = (RequestSlot(call, next(numbers)) for call in calls if call not in started and not call.ended)
        admitted: list[RequestSlot] = []
        total: Footprint | None = None
        for key, members in itertools.groupby(waiting, lockstep):
            if self._blocked == (running, key):
                break
            group, count = list(members), len(running) + len(admitted)
            total = (total or self.footprint(running)).merged(self.footprint(group))
            if count and (count + len(group) > MAX_TASKS or total.size(self._runner) > self._room):
                self._blocked = [*running, *admitted], key
                break
            admitted += group
        return admitted

    def footprint(self, slots: Iterable[RequestSlot]) -> Footprint:
        return footprint((slot.task for slot in slots), self._runner)

    def spare(self, footprint: Footprint) -> int:
        """The bytes of the budget that neither these tasks take, nor the pool, which may have grown beyond them."""
        runner = self._runner
        unused = max(0, runner.pool.size - footprint.slots - footprint.sums.prompt_slots)
        return self._budget - footprint.size(runner) - unused * runner.model.slot_bytes

    def back_off(self, slots: Sequence[RequestSlot]) -> None:
        """These ran out of memory together."""
        self._room = min(self._room, self.footprint(slots).size(self._runner) * 3 // 4)

    def reset(self) -> None:
        self._room, self._blocked = self._budget, None
