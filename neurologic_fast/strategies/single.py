"""One search for the likeliest text, and what every strategy has around it."""

from collections.abc import Callable
from typing import NamedTuple

from ..engine.calls import Score, Search, Strategy
from ..search.task import Hypothesis, Task
from .host_search import with_host_rules
from .thinking import think


class Hint(NamedTuple):
    text: str = ""
    wording: str = ""  # an expression for those of its words that a text must not recite


def single_search(task: Task) -> Strategy:
    return (yield Search(task, final=True))


def answer(task: Task, strategy: Callable[[Task], Strategy] = single_search) -> Strategy:
    """``strategy``, after a thinking model's thought."""
    thought, logprobs = yield from think(task)
    writing = strategy(task.after(thought))
    found = yield from writing if task.program.traits.dense else with_host_rules(writing)
    return [one.after(thought, logprobs)._replace(thinking=len(thought)) for one in found]


def steered(
    task: Task, strategy: Callable[[Task], Strategy], prompt: list[int], hint: Hint, length_penalty: float
) -> Strategy:
    """``answer`` after a ``prompt`` that may have a hint, with the log-probabilities and scores of the caller's own."""
    unhinted = task.prompt if hint.text else ()
    found = yield from answer(
        task._replace(prompt=prompt, hint=hint.text, hint_wording=hint.wording, unhinted=unhinted), strategy
    )
    if hint.text:
        found = yield from rescored(task, found)
    return [one.normalized(one.logprob, length_penalty) for one in found]


def rescored(task: Task, found: list[Hypothesis]) -> Strategy:
    scored = []
    for one in found:
        rows = yield Score(task, one.tokens)
        scored.append(one._replace(token_logprobs=[row[0] for row in rows]))
    return scored
