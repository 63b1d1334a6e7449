"""A thinking model thinks first. The caller's constraints hold for its answer."""

import dataclasses
from typing import NamedTuple

from ..constraints.check import check
from ..engine.calls import Calls, Score, Search
from ..search.options import SAMPLING, Options
from ..search.task import Hypothesis, Task
from .host_search import with_host_rules

# After a bare end mark, a model that was cut off goes on reasoning in its answer.
_TIME_IS_UP = "\n\nI have thought enough, and will now give my final answer directly.\n"


class Thought(NamedTuple):
    tokens: list[int]  # with its marks, and the white space after it
    logprobs: list[float]
    text: str = ""


def think(task: Task) -> Calls[Thought]:
    if not task.thinking:
        return Thought([], [])
    vocabulary, (limit, _, bans) = task.program.vocabulary, task.thinking
    (start, end), tokens, logprobs = vocabulary.thinking, list[int](), list[float]()
    if vocabulary.last_thinking_mark(task.prompt) != start:
        first = yield from own_token(task)
        if first.tokens != [start]:
            return Thought([], [])
        tokens, logprobs = [start], first.token_logprobs
    closing = vocabulary.spell(_TIME_IS_UP) or []
    if 2 * len(closing) > limit or check(bans, _TIME_IS_UP, "").unmet:
        closing = []
    thinks, text, written = task.aside(tokens, writes="reasoning"), "", list[int]()
    if (room := limit - len(tokens) - len(closing) - 2) > 0:
        options = dataclasses.replace(_free(task, room), eos_token_id=(end, *task.options.eos_token_id))
        thinks = thinks._replace(program=bans, options=options, hidden_stops=(), masks=(), rescorer=None)
        found = (yield from with_host_rules(_streamed(thinks)))[0]
        ended = found.tokens[-1] in options.eos_token_id
        written, closing = found.tokens[: len(found.tokens) - ended], [] if ended else closing
        text, logprobs = thinks.text(written, final=False), logprobs + found.token_logprobs[: len(written)]
    tokens += written
    logprobs += [row[0] for row in (yield Score(task.aside(tokens), [*closing, end]))]
    tokens += [*closing, end]
    space = yield from own_token(task.aside(tokens))
    if len(tokens) < max(limit, 3) and vocabulary.decode(space.tokens).isspace():
        tokens, logprobs = tokens + space.tokens, logprobs + space.token_logprobs
    return Thought(tokens, logprobs, text)


def own_token(task: Task) -> Calls[Hypothesis]:
    """The one that the model writes next, without constraints."""
    program, seed = task.program.without_constraints(), task.seed + task.written
    return (yield Search(Task(task.prompt, None, program, _free(task, 1), seed)))[0]


def _free(task: Task, tokens: int) -> Options:
    sampling = {name: getattr(task.options, name) for name in (*SAMPLING, "eos_token_id")}
    return Options(tokens, num_beams=1, no_repeat_ngram_size=0, lookahead=None, **sampling)


def _streamed(task: Task) -> Calls[list[Hypothesis]]:
    return (yield Search(task, final=True))
