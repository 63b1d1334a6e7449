"""What the model writes next without constraints, so that a strategy can see what it means to do."""

from collections.abc import Iterable, Sequence

from ..constraints.program import Program
from ..engine.calls import Calls, Score, Search
from ..search.options import SAMPLING, Options
from ..search.task import Hypothesis, Task


def own_text(task: Task, tokens: int, ends: Sequence[int] | None = None, stop: Sequence[str] = ()) -> Calls[Hypothesis]:
    program = Program(task.program.tokenizer, stop=stop) if stop else task.program.without_constraints()
    options = free_options(task, tokens, task.options.eos_token_id if ends is None else ends)
    return (yield Search(Task(task.prompt, None, program, options, task.seed + task.written)))[0]


def free_options(task: Task, tokens: int, ends: Iterable[int]) -> Options:
    sampling = {name: getattr(task.options, name) for name in SAMPLING}
    return Options(tokens, num_beams=1, no_repeat_ngram_size=0, lookahead=None, eos_token_id=tuple(ends), **sampling)


def logprobs_of(task: Task, tokens: Sequence[int]) -> Calls[list[float]]:
    return [row[0] for row in (yield Score(task, tokens))] if tokens else []
