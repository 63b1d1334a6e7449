"""A translation, a summary or a beam search whose length or format is given: the baseline if it fits, else a search."""

import re

from ..engine.calls import Search, Strategy
from ..search.options import Options
from ..search.task import Hypothesis, Task
from .unconstrained import Checker, unconstrained, wanted


def reshaped(task: Task, options: Options) -> Strategy:
    """A baseline seldom has a format, so under one only a single beam is worth the try."""
    if (options.num_beams == 1 or not task.program.traits.structured) and not (checker := Checker(task)).rewards:
        baselines = yield Search(unconstrained(task))
        if kept := checker.kept([one for one in baselines if one.finish_reason == "stop" and not _recites(task, one)]):
            return kept
    search = task._replace(options=options.within(task.options))
    found = wanted(task, (yield Search(search)))
    if any(_recites(task, one) for one in found):
        return wanted(task, (yield Search(search.without_hint())))
    return found


def _recites(task: Task, one: Hypothesis) -> bool:
    text = task.program.vocabulary.decode(one.tokens)
    return bool(task.hint_wording and re.search(task.hint_wording, text, re.IGNORECASE))
