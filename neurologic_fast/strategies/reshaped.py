"""A translation, a summary or a beam search whose length or format is given: the baseline if it fits, else a search."""

from ..engine.calls import Search, Strategy
from ..search.options import Options
from ..search.task import Task
from .unconstrained import Checker, unconstrained, wanted


def reshaped(task: Task, options: Options) -> Strategy:
    assert task.program.spec
    if not task.program.spec.format and not (checker := Checker(task)).hopes:
        baselines = yield Search(unconstrained(task))
        if kept := checker.kept([one for one in baselines if one.finish_reason == "stop"]):
            return kept
    return wanted(task, (yield Search(task._replace(options=options.after(task.written)))))
