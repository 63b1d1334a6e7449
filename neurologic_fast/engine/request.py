"""A request on its way through the engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.pacing import PacedWork
from ..constraints.program import Program
from ..runtime.sharing import Sharing
from ..search.final_text import FinalText
from ..search.options import Options
from ..search.task import Deferring, Hypothesis, Task
from .calls import Extend, Score, Strategy
from .logit_bias import LogitBias


class Request(NamedTuple):
    tasks: list[Task]  # for each sample, one for each opener
    strategies: Sequence[Callable[[Task], Strategy]]  # one for each task
    conclude: Callable[["Request", list[list[Hypothesis]]], Any]  # the result, from what each has found
    openers: list[str | None]
    options: Options
    program: Program
    largest: Sequence[Task] = ()  # searches that the strategies may ask for, for their size
    logit_bias: LogitBias | None = None
    sharing: Sharing = Sharing()

    @property
    def widest(self) -> Task:
        return max(self.largest, key=lambda task: len(task.prompt))


@dataclass(eq=False)
class Call:
    """A search or a ``Score`` that a strategy waits for, or a run of ``Extend`` calls for one task."""

    run: "Run"
    task: Task
    streams: bool
    extend: Extend | None = None
    score: Score | None = None
    answer: Any = None
    ended: bool = False


@dataclass(eq=False)
class Run:
    """One task's strategy."""

    handle: "RequestHandle"
    place: int  # among the request's tasks
    strategy: Strategy | None = None
    calls: list[Call] = field(default_factory=list)
    job: Future[Any] | None = None  # its work on another thread
    paced: PacedWork | None = None  # the same, under a pacer
    slow: bool = False  # its last work on the host was too long for a step to wait for
    stored: list[tuple[int, ...]] = field(default_factory=list)  # texts of its own that the prefix cache has
    several: bool = False  # it has yielded a list
    prompts: set[int] = field(default_factory=set)  # of its earlier calls, which the KV pool holds for the later ones
    resuming: bool = False  # if it still is at the next step, an interrupt has broken the generator
    found: list[Hypothesis] | None = None

    @property
    def answered(self) -> bool:
        return self.job.done() if self.job else all(call.answer is not None for call in self.calls)


@dataclass(eq=False)
class RequestHandle:
    """What the engine has made of a request so far."""

    id: int
    request: Request
    streams: bool = False
    interactive: bool = False  # its caller minds how long a step takes
    stream: FinalText | None = None
    cached_tokens: int | None = None  # of its prompt, that needed no prefill. It is known once the prompt is stored.
    predicted: int = 0  # tokens of its prediction that have been guessed
    accepted: int = 0  # and those of them that were right
    concluding: bool = False  # its runs have all found their outputs, and a job checks those
    outcome: Any = None  # the result, or an exception

    def __post_init__(self) -> None:
        self.runs = [Run(self, place) for place in range(len(self.request.tasks))]

    @property
    def text(self) -> str:
        """As much of the result's text as can no longer change."""
        if self.outcome is not None and not isinstance(self.outcome, Exception):
            return self.outcome.text
        return self.stream.parts.text if self.stream else ""

    def result(self) -> Any:
        assert self.outcome is not None
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


@dataclass(frozen=True, eq=False)
class RequestSlot:
    """A call that runs."""

    call: Call
    prompt: int  # its prompt's number in the KV pool

    @property
    def task(self) -> Task:
        return self.call.task

    @property
    def handle(self) -> RequestHandle:
        return self.call.run.handle

    @property
    def scoring_job(self) -> Future[Any] | None:
        return self.task.processors.job if isinstance(self.task.processors, Deferring) else None

    @property
    def waits_for_host(self) -> bool:
        return bool(self.call.run.job or (self.scoring_job and not self.scoring_job.done()))
