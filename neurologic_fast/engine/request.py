"""A request on its way through the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..api.result import Result, Term
from ..constraints.program import Program
from ..search.options import Options
from ..search.task import Hypothesis, Task
from .stream import FinalText


class Request(NamedTuple):
    tasks: list[Task]  # for each sample, one for each opener
    openers: list[str | None]
    options: Options
    program: Program
    later: Sequence[Task] = ()  # stages that may follow, for their size
    terms: Sequence[Term] = ()

    @property
    def starting(self) -> list[Task]:
        """Its tasks, and then what runs beside each. Either all have that or none."""
        return self.tasks + [task.beside for task in self.tasks if task.beside]


@dataclass(eq=False)
class Ticket:
    """What the engine has made of a request so far."""

    id: int
    request: Request
    tasks: list[Task]  # the stage that each of the request's starting tasks has reached
    stream: FinalText | None = None
    found: dict[int, list[Hypothesis]] = field(default_factory=dict)  # by task, for those that have ended
    outcome: Result | Exception | None = None

    @property
    def text(self) -> str:
        """As much of the result's text as can no longer change."""
        return self.outcome.text if isinstance(self.outcome, Result) else self.stream.text if self.stream else ""

    def result(self) -> Result:
        assert self.outcome is not None
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


@dataclass(frozen=True, eq=False)
class Seat:
    """A task that runs."""

    ticket: Ticket
    place: int  # among the request's tasks
    task: Task
    prompt: int  # its prompt's number in the KV pool

    @property
    def ended(self) -> bool:
        return self.place in self.ticket.found or self.ticket.tasks[self.place] is not self.task
