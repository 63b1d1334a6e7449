"""Keywords in one sentence: the baseline if it has them, and else the likeliest sentence that does."""

import dataclasses

from ..engine.calls import Search, Strategy
from ..search.task import Task
from .single import rescored
from .unconstrained import Checker, unconstrained, wanted

_BY_CHANCE = 2  # the most clauses that one sentence is at all likely to meet unasked
_WIDE = 16  # from so many beams on, a search hardly misses one


def keywords(task: Task, planned: Task) -> Strategy:
    """The search has the options of ``planned``, and its prompt if that has a hint."""
    search, checker, found = task._replace(options=planned.options.within(task.options)), Checker(task), None
    if hinted := bool(planned.hint and not task.written):
        search = search._replace(prompt=planned.prompt, hint=planned.hint)
    if len(task.program.goals) > _BY_CHANCE:
        # The baseline then shares the passes of the search. The caller's width would double the rows for nothing.
        narrow = task._replace(options=dataclasses.replace(task.options, num_beams=task.outputs))
        if task.outputs == 1 and search.options.num_beams >= _WIDE:
            # Its row is one of the beam's. Matmuls work in tiles of rows, and one too many costs a whole tile.
            search = search._replace(
                options=dataclasses.replace(search.options, num_beams=search.options.num_beams - 1)
            )
        baselines, found = yield [Search(unconstrained(narrow)), Search(search)]
    else:
        baselines = yield Search(unconstrained(task))
    kept = checker.kept(baselines)
    if kept and not checker.rewards:
        return kept
    found = checker.better(kept, wanted(task, found or (yield Search(search, final=not kept))))
    return (yield from rescored(task, found)) if hinted and found is not kept else found
