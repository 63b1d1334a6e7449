"""What a strategy may ask of the engine. It yields one of these, or a list of searches to run side by side."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from ..search.guess import ScanRequest
from ..search.task import Hypothesis, Task


class Search(NamedTuple):
    """Gives the task's hypotheses, best first."""

    task: Task
    final: bool = False  # the best will be the output, or its start, so a stream may show it


class Score(NamedTuple):
    """Gives for each of ``tokens`` its log-probability after the task's prompt, and then those of ``alternatives``.

    Each row ends with a pair of a token and its log-probability for so many of the ``likeliest``.
    """

    task: Task
    tokens: Sequence[int]
    alternatives: Sequence[int] = ()
    likeliest: int = 0


class Extend(NamedTuple):
    """Gives the logits [texts, vocab] that follow each text, in one pass of the model.

    The first call for a task has one empty text. In each later one, a text is one token longer than a start of one of
    the last call's. There are at most ``num_beams`` of them.
    """

    task: Task
    texts: Sequence[tuple[int, ...]]
    settled: int = 0  # so many tokens of the first text will be in the output, unless a repair takes them back
    scans: Sequence[ScanRequest] = ()  # one for each text in every call for the task, or never any. See feed.py.
    expected: Sequence[Sequence[int]] = ()  # for each text, tokens that the constraints will probably add
    on_host: bool = False  # the logits come there, and the strategy uses no device before its next call


class Compute(NamedTuple):
    """Gives what ``work`` returns. It may take long, so it gets a thread of its own while a stream is open."""

    work: Callable[[], Any]  # on the host, without the model


Value = TypeVar("Value")
Calls = Generator[Search | list[Search] | Score | Extend | Compute, Any, Value]
Strategy = Calls[list[Hypothesis]]
