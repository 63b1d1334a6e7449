"""A thinking model thinks freely first. The constraints hold for its answer."""

import dataclasses
import functools
from collections.abc import Callable

from ..search.options import Options
from ..search.task import Hypothesis, Score, Task

Answer = Callable[[list[int]], Task]  # the first stage of the answer, after these tokens


def extended(task: Task, before: list[int]) -> Task:
    """``task`` after some tokens that count against its limits."""
    options, n = task.options, len(before)
    least, most = max(0, options.min_new_tokens - n), options.max_new_tokens - n
    return task._replace(
        prompt=task.prompt + before, options=dataclasses.replace(options, min_new_tokens=least, max_new_tokens=most)
    )


def after_thinking(task: Task, answer: Answer | None = None, constraints: Task | None = None) -> Task:
    """``task``, or a stage before it. If that is only a draft, ``constraints`` is the task that has them."""
    program, marks = (constraints or task).program, task.program.vocabulary.thinking
    if not marks or program.unconstrained or task.source or task.token_filter:
        return task
    (start, end), options = marks, task.options
    last = next((token for token in reversed(task.prompt[-4:]) if token in marks), None)
    room = options.max_new_tokens - max(options.max_new_tokens // 4, program.tokens_needed + 8)
    if last == end or (last is None and room < 2):
        return task
    sampling = {name: getattr(options, name) for name in ("do_sample", "temperature", "top_k", "top_p")}
    free = Options(max(1, room), num_beams=1, no_repeat_ngram_size=0, lookahead=None, **sampling)
    free = dataclasses.replace(free, eos_token_id=(end, *options.eos_token_id))
    thinks = Task(task.prompt, None, program.without_constraints(), free, task.seed, forced_end=end)
    thinks = thinks._replace(then=functools.partial(_then_answer, thinks, answer or functools.partial(extended, task)))
    if last == start or options.max_new_tokens < 2:
        return thinks if options.max_new_tokens > 1 else task
    first = thinks._replace(options=dataclasses.replace(free, max_new_tokens=1), forced_end=None, kept=lambda _: 0)
    return first._replace(then=lambda found, _: thinks if found[0].tokens == [start] else task)


def _then_answer(thinks: Task, answer: Answer, found: list[Hypothesis], score: Score) -> Task:
    thought, end = found[0], thinks.options.eos_token_id[0]
    if thought.tokens[-1] != end:  # it would have ended without an answer
        tokens = [*thought.tokens[:-1], end]
        thought = thought._replace(tokens=tokens, token_logprobs=score(thinks, tokens))
    return _behind(thought, answer(thought.tokens))


def _behind(thought: Hypothesis, stage: Task) -> Task:
    def then(found: list[Hypothesis], score: Score) -> Task | list[Hypothesis]:
        out = stage.then(found, score) if stage.then else found
        if isinstance(out, Task):
            return _behind(thought, out)
        return [
            one._replace(
                tokens=thought.tokens + one.tokens,
                token_logprobs=thought.token_logprobs + one.token_logprobs,
                thinking=len(thought.tokens),
            )
            for one in out
        ]

    return stage._replace(then=then, written=stage.written + len(thought.tokens))
