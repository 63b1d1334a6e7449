"""Requests join, share steps, and leave.

All that runs is in ``tables``, which is replaced whole. What the KV pool and the arena hold is worked out from it, so
an error or a Ctrl-C at any point leaves the engine as it was before or after that step.
"""

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from ..api.result import Result
from ..common.tensors import one_row
from ..constraints.arena import ConstraintArena
from ..errors import LimitError, ModelError
from ..runtime.cuda import Read
from ..runtime.kv_pool import Held, Prompt
from ..runtime.runner import ModelRunner
from ..search.settings import Layout, layout_of, unusable_tokens
from ..search.state import State, held_slots
from ..search.task import Hypothesis, Task
from . import outputs
from .memory import out_of_memory
from .request import Request, Seat, Ticket
from .scheduler import Scheduler, groups
from .stepper import Stepper
from .stream import FinalText
from .table import Table


class Engine:
    """One thread at a time may call ``step`` or ``release``. Any thread may add and abort."""

    def __init__(self, runner: ModelRunner, budget: int, suppressed: Sequence[int]) -> None:
        self.runner, self.arena, self._suppressed = runner, ConstraintArena(runner.model.device), list(suppressed)
        self.scheduler, self.stepper = Scheduler(runner, budget), Stepper(runner, self.arena)
        self.tables: list[Table] = []
        self._tickets: dict[int, Ticket] = {}  # those without an outcome, in the order of their coming
        self._ids = itertools.count()
        self._events: list[Ticket] = []

    @property
    def idle(self) -> bool:
        return not self._tickets and not self.tables

    def add(self, request: Request, *, stream: bool = False) -> Ticket:
        """With ``stream``, the ticket's text grows as the request runs."""
        # Which opener wins is not known before the end.
        first = request.tasks[0]
        final = FinalText(first, self._unusable(first)) if stream and len(request.openers) == 1 else None
        ticket = Ticket(next(self._ids), request, request.starting, final)
        self._tickets[ticket.id] = ticket
        return ticket

    def add_all(self, requests: Sequence[Request]) -> list[Ticket]:
        """No step comes between them."""
        tickets = [Ticket(next(self._ids), request, request.starting) for request in requests]
        self._tickets |= {ticket.id: ticket for ticket in tickets}
        return tickets

    def abort(self, id: int) -> None:
        """Its rows are freed by the next ``step`` or ``release``."""
        self._tickets.pop(id, None)

    def step(self) -> list[Ticket]:
        """Move every running request on by a token. Returns the tickets that have new text or an outcome."""
        runner = self.runner
        with runner.active(), runner.meter.phase("other"):
            self._release()
            new = self.scheduler.admit(list(self._tickets.values()), self._seats())
            if new:
                self._isolate(new, self._start, set(new))
            late = bool(runner.queue) and not any(seat.task.reads_back for seat in self._seats())
            progress = [one for table in self.tables for one in table.progress]
            if not all(one.exact for one in progress) and not (late and any(one.rows for one in progress)):
                self._collect(self.tables, runner.checkpoint(), late=False)
            if self.tables:
                before, read = self.tables, runner.checkpoint()
                self._isolate(self._seats(), self._advance, set(new))
                runner.meter.count(steps=1)
                # The device has this step to work on while the host waits for the last one.
                if late and [table.seats for table in before] == [table.seats for table in self.tables]:
                    self._collect(before, read, late=True)
                else:
                    self._collect(self.tables, runner.checkpoint(), late=False)
            else:
                self._release()
        events, self._events = list(dict.fromkeys(self._events)), []
        return events

    def release(self) -> None:
        """Free the rows, the cache and the constraints of the tasks that have ended or been aborted."""
        with self.runner.active():
            self._release()

    def _release(self) -> None:
        self._keep(lambda seat: seat.ticket.id in self._tickets and not seat.ended)
        if self.idle:
            self.scheduler.reset()

    def _seats(self) -> list[Seat]:
        return [seat for table in self.tables for seat in table.seats]

    def _held(self) -> list[Held]:
        return [branches for table in self.tables for branches in held_slots(table.state.beams)]

    def _unusable(self, task: Task) -> set[int]:
        return unusable_tokens(layout_of(task, self.runner.model.vocab), self._suppressed)

    def _keep(self, stays: Callable[[Seat], bool]) -> None:
        seats, pool = self._seats(), self.runner.pool
        if not all(map(stays, seats)):
            self.tables = _narrowed(self.tables, stays)
            seats = self._seats()
        if not seats or len(seats) != len(pool.placement.numbers):
            self.arena.retain([seat.task.program for seat in seats])
            pool.retain_prompts([seat.prompt for seat in seats])

    def _start(self, seats: list[Seat]) -> None:
        runner, tasks = self.runner, [seat.task for seat in seats]
        with runner.meter.phase("prepare"):
            prompts = {seat.prompt: _stored(seat.task) for seat in seats}
            slots = self.scheduler.footprint([*self._seats(), *seats]).slots
            runner.prefill(prompts, slots, max(task.options.max_new_tokens for task in tasks), self._held())
            self.arena.add([task.program for task in tasks])
            layouts: dict[Layout, list[Seat]] = {}
            for seat in seats:
                layouts.setdefault(layout_of(seat.task, runner.model.vocab), []).append(seat)
            tables = list(self.tables)
            for layout, alike in layouts.items():
                new = Table.of(alike, layout, self.arena, runner, self._suppressed)
                at = next((at for at, table in enumerate(tables) if table.layout == layout), len(tables))
                tables[at : at + 1] = [tables[at].joined(new) if at < len(tables) else new]
            self.tables = tables

    def _advance(self, seats: list[Seat]) -> None:
        chosen = set(seats)
        self.runner.pool.retain(*self._held())
        everyone = len(chosen) == sum(len(table.seats) for table in self.tables)
        stepped, errors = self.stepper.step(self.tables if everyone else _narrowed(self.tables, chosen.__contains__))
        for seat, error in errors.items():
            self._end(seat.ticket, error)
        self.tables = stepped if everyone else _narrowed(self.tables, lambda seat: seat not in chosen) + stepped

    def _collect(self, tables: list[Table], read: Read[Any], late: bool) -> None:
        """Learn from ``tables``, which have the seats of ``self.tables``, who has new text and who has ended."""
        informed = []
        for table, current in zip(tables, self.tables, strict=True):
            alive, length = read((table.state.beams.alive, table.state.length))
            informed.append(current.informed(alive, length, late))
            for row, (seat, progress) in enumerate(zip(table.seats, informed[-1].progress, strict=True)):
                stream = seat.ticket.stream
                if seat.ticket.id not in self._tickets:
                    continue
                if not progress.beams:
                    self._isolate([seat], functools.partial(self._conclude, read(one_row(table.state, row))))
                elif stream and not seat.place and stream.update(read(one_row(table.state, row))):
                    self._events.append(seat.ticket)
        self.tables = informed
        self._release()

    def _conclude(self, state: State, seats: list[Seat]) -> None:
        (seat,), runner = seats, self.runner
        task, ticket = seat.task, seat.ticket
        if state.faulty:
            advice = " float16 overflows in some models; try bfloat16 or float32." * (
                runner.model.dtype == torch.float16
            )
            raise ModelError(f"the model gave NaN or infinite logits.{advice}")
        found = outputs.finished(task, state)
        if not found or not all(found[0].met):
            with runner.meter.phase("repair"):
                found = outputs.repaired(task, state, found, self._unusable(task), self._score)
        if task.rescorer:
            with runner.meter.phase("judge"):
                found = task.rescorer.conclude(found)
        n = len(ticket.request.tasks)
        following = task.then(found, self._score) if task.then else found
        if isinstance(following, Task) and not task.beside:
            if ticket.stream and not seat.place:
                ticket.stream = FinalText(following, self._unusable(following))
            ticket.tasks[seat.place] = following._replace(observer=task.observer)
            return
        found = [] if isinstance(following, Task) else following
        needless: dict[int, list[Hypothesis]] = {seat.place + n: []} if found and task.beside else {}
        everything = ticket.found | needless | {seat.place: found}
        if len(everything) < len(ticket.tasks):
            ticket.found = everything
        else:
            chosen = [everything[place] or everything.get(place + n, []) for place in range(n)]
            self._end(ticket, outputs.result(ticket.request, chosen))

    def _score(self, task: Task, tokens: list[int]) -> list[float]:
        """It uses the slots of the task that has just ended, and a prompt number that the next release frees."""
        runner, held = self.runner, self._held()
        number = 1 + max(seat.prompt for seat in self._seats())
        runner.prefill({number: _stored(task)}, 0, len(tokens), held)
        runner.pool.retain(*held)
        return runner.score(number, task.prompt[-1], tokens)

    def _end(self, ticket: Ticket, outcome: Result | Exception) -> None:
        if ticket.outcome is None:
            ticket.outcome = outcome
        self._tickets.pop(ticket.id, None)
        self._events.append(ticket)

    def _isolate(self, seats: list[Seat], work: Callable[[list[Seat]], None], new: Set[Seat] = frozenset()) -> None:
        """Do ``work``. If it raises, do it by halves, until the seats at fault stand alone and fail.

        Without memory, those that are ``new`` go back to wait, since they have nothing to lose.
        """
        try:
            return work(seats)
        except Exception as caught:
            error = caught
        if out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            error = LimitError("the search ran out of memory. Lower num_beams, max_new_tokens or the lookahead")
            everyone, waiting = list(dict.fromkeys([*self._seats(), *seats])), new & set(seats)
            if waiting:
                self._keep(lambda seat: seat not in waiting)
                self.runner.pool.shrink()
            torch.cuda.empty_cache()
            if waiting and len(groups(everyone)) > 1:
                self.scheduler.back_off(everyone)
                rest = [seat for seat in seats if seat not in waiting]
                return self._isolate(rest, work) if rest else None
        parts = groups(seats)
        if len(parts) > 1:
            for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
                self._isolate([seat for group in half for seat in group], work, new)
        else:
            for seat in seats:
                self._end(seat.ticket, error)


def _stored(task: Task) -> Prompt:
    return Prompt(tuple(task.prompt[:-1]), task.source if isinstance(task.source, tuple) else tuple(task.source or ()))


def _narrowed(tables: Sequence[Table], stays: Callable[[Seat], bool]) -> list[Table]:
    places = [[at for at, seat in enumerate(table.seats) if stays(seat)] for table in tables]
    return [table.only(some) for table, some in zip(tables, places, strict=True) if some]
