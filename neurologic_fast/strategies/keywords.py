"""Keywords in one sentence: the baseline if it has them, and else the likeliest sentence that does."""

import dataclasses

from ..engine.calls import Search, Strategy
from ..search.options import Options
from ..search.task import Task
from .single import rescored
from .unconstrained import Checker, unconstrained, wanted

_BY_CHANCE = 2  # the most clauses that one sentence is at all likely to meet unasked


def keywords(task: Task, wide: Options, prompt: list[int], hint: str) -> Strategy:
    """The search has the options ``wide``, and after a ``hint`` another ``prompt``."""
    search, checker, found = task._replace(options=wide.within(task.options)), Checker(task), None
    if hinted := bool(hint and not task.written):
        search = search._replace(prompt=prompt, hint=hint)
    if len(task.program.goals) > _BY_CHANCE:
        # The baseline then shares the passes of the search. The caller's width would double the rows for nothing.
        narrow = task._replace(options=dataclasses.replace(task.options, num_beams=task.outputs))
        baselines, found = yield [Search(unconstrained(narrow)), Search(search)]
    else:
        baselines = yield Search(unconstrained(task))
    kept = checker.kept(baselines)
    if kept and not checker.rewards:
        return kept
    found = checker.better(kept, wanted(task, found or (yield Search(search, final=not kept))))
    return (yield from rescored(task, found)) if hinted and found is not kept else found
