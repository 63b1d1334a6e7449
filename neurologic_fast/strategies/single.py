"""One search for the likeliest text, and what every strategy has around it."""

from collections.abc import Callable

from ..engine.calls import Score, Search, Strategy
from ..search.task import Hypothesis, Task
from .spec_search import with_spec
from .thinking import think


def single_search(task: Task) -> Strategy:
    return (yield Search(task, final=True))


def answer(task: Task, strategy: Callable[[Task], Strategy] = single_search) -> Strategy:
    """``strategy``, after a thinking model's thought."""
    thought, logprobs = yield from think(task)
    writing = strategy(task.after(thought))
    found = yield from with_spec(writing) if task.program.spec else writing
    return [one.after(thought, logprobs)._replace(thinking=len(thought)) for one in found]


def steered(
    task: Task, strategy: Callable[[Task], Strategy], prompt: list[int], hint: str, length_penalty: float
) -> Strategy:
    """``answer`` after a ``prompt`` that may have a hint, with the log-probabilities and scores of the caller's own."""
    found = yield from answer(task._replace(prompt=prompt, hint=hint, unhinted=task.prompt if hint else ()), strategy)
    if hint:
        found = yield from rescored(task, found)
    return [one.normalized(one.logprob, length_penalty) for one in found]


def rescored(task: Task, found: list[Hypothesis]) -> Strategy:
    scored = []
    for one in found:
        rows = yield Score(task, one.tokens)
        scored.append(one._replace(token_logprobs=[row[0] for row in rows]))
    return scored
