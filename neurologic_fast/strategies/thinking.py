"""A thinking model thinks freely first. The constraints hold for its answer."""

import dataclasses

from ..engine.calls import Calls, Score, Search
from ..search.options import Options
from ..search.task import Task


def think(task: Task) -> Calls[tuple[list[int], list[float]]]:
    """The thought's tokens and their log-probabilities, or none."""
    program, marks, options = task.program, task.program.vocabulary.thinking, task.options
    if not marks or program.unconstrained or task.source or task.token_filter or task.processors:
        return [], []
    start, end = marks
    last = next((token for token in reversed(task.prompt[-4:]) if token in marks), None)
    room = options.max_new_tokens - max(options.max_new_tokens // 4, program.tokens_needed + 8)
    if last == end or options.max_new_tokens < 2 or (last is None and room < 2):
        return [], []
    sampling = {name: getattr(options, name) for name in ("do_sample", "temperature", "top_k", "top_p")}
    free = Options(max(1, room), num_beams=1, no_repeat_ngram_size=0, lookahead=None, **sampling)
    free = dataclasses.replace(free, eos_token_id=(end, *options.eos_token_id))
    thinks = Task(task.prompt, None, program.without_constraints(), free, task.seed, forced_end=end)
    if last != start:
        first = yield Search(thinks._replace(options=dataclasses.replace(free, max_new_tokens=1), forced_end=None))
        if first[0].tokens != [start]:
            return [], []
    thought = (yield Search(thinks, final=True))[0]
    if thought.tokens[-1] == end:
        return thought.tokens, thought.token_logprobs
    tokens = [*thought.tokens[:-1], end]  # it would have ended without an answer
    return tokens, [row[0] for row in (yield Score(thinks, tokens))]
