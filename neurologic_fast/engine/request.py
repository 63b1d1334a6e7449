"""A request on its way through the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..result import Result
from ..search.options import Options
from ..search.task import Hypothesis, Task
from .stream import FinalText


class Request(NamedTuple):
    tasks: list[Task]  # for each sample, one for each opener
    openers: list[str | None]
    options: Options


@dataclass(eq=False)
class Ticket:
    """What the engine has made of a request so far."""

    id: int
    request: Request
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


class Seat(NamedTuple):
    """A task that runs."""

    ticket: Ticket
    place: int  # among the request's tasks
    prompt: int  # its prompt's number in the KV pool

    @property
    def task(self) -> Task:
        return self.ticket.request.tasks[self.place]
