"""A thinking model thinks first. The caller's constraints hold for its answer."""

from collections.abc import Callable
from typing import NamedTuple

from ..constraints.check import check
from ..engine.calls import Calls, Search, Strategy
from ..search.task import Hypothesis, Task
from .host_search import with_host_rules
from .own_text import free_options, logprobs_of, own_text

# After a bare end mark, a model that was cut off goes on reasoning in its answer.
_TIME_IS_UP = "\n\nI have thought enough, and will now give my final answer directly.\n"


class Thought(NamedTuple):
    tokens: list[int]  # with its marks, and the white space after it
    logprobs: list[float]
    text: str = ""


def think(task: Task) -> Calls[Thought]:
    vocabulary, marks = task.program.vocabulary, task.program.vocabulary.thought_marks
    if not task.thinking or not marks:
        return Thought([], [])
    (limit, _, bans), (start, end) = task.thinking, vocabulary.thinking
    tokens, logprobs, closing = list[int](), list[float](), vocabulary.encode(marks.closing)
    if vocabulary.last_thinking_mark(task.prompt) != start:
        tokens = vocabulary.encode(marks.opening)
        # Every channel has the same first token. And there a thought without room can be left out.
        sign = tokens if marks.message_start else tokens[:1]
        if marks.message_start and limit <= len(tokens) + len(closing):
            return Thought([], [])
        first = yield from own_text(task, len(sign))
        if first.tokens != sign:
            return Thought([], [])
        logprobs = first.token_logprobs + (yield from logprobs_of(task.aside(sign), tokens[len(sign) :]))
    sentence = vocabulary.spell(_TIME_IS_UP) or []
    if 2 * len(sentence) > limit or check(bans, _TIME_IS_UP, "").unmet:
        sentence = []
    thinks, text, written = task.aside(tokens, writes="reasoning"), "", list[int]()
    if (room := limit - len(tokens) - len(sentence) - len(closing) - 1) > 0:
        options = free_options(task, room, dict.fromkeys((end, *task.options.eos_token_id)))
        thinks = thinks._replace(program=bans, options=options, hidden_stops=(), masks=(), rescorer=None)
        found = (yield from with_host_rules(_streamed(thinks)))[0]
        ended = found.tokens[-1] in options.eos_token_id
        written, sentence = found.tokens[: len(found.tokens) - ended], [] if ended else sentence
        text, logprobs = thinks.text(written, final=False), logprobs + found.token_logprobs[: len(written)]
    tokens += written
    logprobs += yield from logprobs_of(task.aside(tokens), sentence + closing)
    tokens += sentence + closing
    if not marks.message_start and len(tokens) < max(limit, 3):
        space = yield from own_text(task.aside(tokens), 1)
        if vocabulary.decode(space.tokens).isspace():
            tokens, logprobs = tokens + space.tokens, logprobs + space.token_logprobs
    return Thought(tokens, logprobs, text)


def in_answer_channel(task: Task, strategy: Callable[[Task], Strategy]) -> Strategy:
    """``strategy``, after the header of the answer if the model has channels."""
    vocabulary, marks = task.program.vocabulary, task.program.vocabulary.thought_marks
    header = vocabulary.encode(marks.answer_header) if marks and vocabulary.awaits_header(task.prompt) else []
    if not (task.thinking or task.tools) or not 0 < len(header) < task.options.max_new_tokens:
        return (yield from strategy(task))
    logprobs = yield from logprobs_of(task, header)
    rest = task.aside(header)
    return with_start(rest, (yield from strategy(rest)), header, logprobs)


def with_start(rest: Task, found: list[Hypothesis], tokens: list[int], logprobs: list[float]) -> list[Hypothesis]:
    """What ``rest`` has found, with the ``tokens`` before it, which are no part of the answer."""
    found = [one._replace(parts=one.parts or rest.parts(rest.text(one.tokens))) for one in found]
    return [one.after(tokens, logprobs)._replace(thinking=len(tokens) + one.thinking) for one in found]


def _streamed(task: Task) -> Calls[list[Hypothesis]]:
    return (yield Search(task, final=True))
