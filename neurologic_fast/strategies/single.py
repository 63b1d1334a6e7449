"""One search for the likeliest text, and what every strategy has around it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ..engine.calls import Score, Search, Strategy
from ..search.parts import Parts
from ..search.task import Hypothesis, Task
from .host_search import with_host_rules
from .thinking import in_answer_channel, think, with_start
from .tools import words_or_calls


class Hint(NamedTuple):
    text: str = ""
    wording: str = ""  # an expression for those of its words that a text must not recite


def single_search(task: Task) -> Strategy:
    return (yield Search(task, final=True))


def answer(task: Task, strategy: Callable[[Task], Strategy] = single_search) -> Strategy:
    """``strategy`` for the words of a reply, which may have a thought before them, and calls."""
    thought = yield from think(task.without_hint() if task.tools else task)
    rest = task.aside(thought.tokens, Parts().extended("reasoning", thought.text)) if thought.tokens else task
    if task.thinking:
        room = min(task.options.max_new_tokens, task.thinking.total - len(thought.tokens))
        rest = rest._replace(options=dataclasses.replace(rest.options, max_new_tokens=room))
    writing = words_or_calls(rest, strategy) if task.tools else in_answer_channel(rest, strategy)
    found = yield from writing if task.program.traits.dense else with_host_rules(writing)
    return with_start(rest, found, thought.tokens, thought.logprobs) if thought.tokens else found


def steered(
    task: Task, strategy: Callable[[Task], Strategy], prompt: list[int], hint: Hint, length_penalty: float
) -> Strategy:
    """``answer`` after a ``prompt`` that may have a hint, with the log-probabilities and scores of the caller's own."""
    unhinted = task.prompt if hint.text else ()
    found = yield from answer(
        task._replace(prompt=prompt, hint=hint.text, hint_wording=hint.wording, unhinted=unhinted), strategy
    )
    # A text with regrets needs no log-probabilities to tell which phrases were forced.
    if hint.text and (task.scored or len(found) != 1 or found[0].regrets is None):
        found = yield from rescored(task, found)
    return [one.normalized(one.logprob, length_penalty) for one in found]


def rescored(task: Task, found: list[Hypothesis]) -> Strategy:
    scored = []
    for one in found:
        own = task._replace(prompt=one.prompt) if one.prompt else task
        rows = (yield Score(own, one.tokens)) if one.tokens else []
        scored.append(one._replace(token_logprobs=[row[0] for row in rows]))
    return scored
