"""Who runs now: first come, first served, within the memory budget."""

import itertools
from collections.abc import Iterable, Sequence

from ..errors import LimitError
from ..runtime.runner import ModelRunner
from ..search.task import Task
from .memory import Footprint, footprint
from .request import Seat, Ticket

MOST_TASKS = 1024  # beyond a few chunks of rows, a larger batch is no faster


def lockstep(seat: Seat) -> object:
    """Seats that agree in this start together and stay together: a caller's processors see their whole batch."""
    return seat.task.processors or (seat.ticket, seat.place)


def groups(seats: Iterable[Seat]) -> list[list[Seat]]:
    return [list(group) for _, group in itertools.groupby(seats, lockstep)]


class Scheduler:
    def __init__(self, runner: ModelRunner, budget: int) -> None:
        self._runner, self._budget = runner, budget
        self._room = budget  # lowered when tasks run out of memory all the same
        self._blocked: tuple[Sequence[Seat], object] | None = None  # who was running when a group last had to wait

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse ``tasks`` that cannot run together even with the engine to themselves."""
        needed = footprint(tasks, self._runner).size(self._runner)
        if needed > self._budget:
            raise LimitError(
                f"this search could take {needed / 2**20:,.1f} MiB, and max_memory is {self._budget / 2**20:,.1f} MiB. "
                "Lower num_beams, max_new_tokens or the lookahead, or raise max_memory"
            )

    def admit(self, tickets: Iterable[Ticket], running: Sequence[Seat]) -> list[Seat]:
        """Seats for the waiting tasks whose turn it is."""
        seated, taken = {(seat.ticket, seat.place) for seat in running}, {seat.prompt for seat in running}
        numbers = itertools.filterfalse(taken.__contains__, itertools.count())
        waiting = (
            Seat(ticket, place, task, next(numbers))
            for ticket in tickets
            for place, task in enumerate(ticket.tasks)
            if place not in ticket.found and (ticket, place) not in seated
        )
        admitted: list[Seat] = []
        total: Footprint | None = None
        for key, members in itertools.groupby(waiting, lockstep):
            if self._blocked == (running, key):
                break
            group, count = list(members), len(running) + len(admitted)
            total = (total or self.footprint(running)).merged(self.footprint(group))
            if count and (count + len(group) > MOST_TASKS or total.size(self._runner) > self._room):
                self._blocked = [*running, *admitted], key
                break
            admitted += group
        return admitted

    def footprint(self, seats: Iterable[Seat]) -> Footprint:
        return footprint((seat.task for seat in seats), self._runner)

    def back_off(self, seats: Sequence[Seat]) -> None:
        """These ran out of memory together."""
        self._room = min(self._room, self.footprint(seats).size(self._runner) * 3 // 4)

    def reset(self) -> None:
        self._room, self._blocked = self._budget, None
