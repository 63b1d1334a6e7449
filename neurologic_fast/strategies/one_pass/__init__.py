"""A long text in one pass: follow the model, and take each missing phrase where it is cheap.

The main row writes the model's own choices. Where a phrase costs less than a price that rises with each token, a branch
takes it. A few tokens later the branch replaces the main row, unless that has come to the phrase by itself.
"""

import dataclasses
import itertools
import math
import operator

from torch import Tensor

from ...constraints.tracker import Tracker
from ...engine.calls import Compute, Strategy
from ...search.task import Task
from ..single import rescored
from .branches import BRANCHES
from .reply import ReplyLoop
from .text import ReplyRules

__all__ = ["BRANCHES", "ReplyRules", "one_pass"]
_DEFAULT_RULES = ReplyRules()


def one_pass(
    task: Task, blocked: Tensor, backend: str, rules: ReplyRules = _DEFAULT_RULES, steered: bool = False
) -> Strategy:
    """``blocked`` [vocab] has the tokens that are never written. If ``steered``, repeats cost from the start."""
    options = dataclasses.replace(task.options, num_beams=1 + BRANCHES)
    task = task._replace(program=task.program.anywhere(), options=options)

    def planned() -> Tracker:
        tracker = task.tracker(recase=True)
        tracker.completion(tracker.first)
        return tracker

    if task.program.traits.dense:
        tracker = planned()
    else:  # the choices need whole rows. So one copy brings them all to the host, which then scans them itself.
        blocked, backend = blocked.cpu(), "auto" if backend == "triton" else backend
        tracker = yield Compute(planned)
    if task.observer:
        task.observer(task, "It follows the model, but for these:")
    main, found = yield from ReplyLoop(task, tracker, blocked, backend, rules).write(steered)

    spelled = [tracker.respell(token) if tracker.respell else [token] for token in main.tokens]
    regrets = [one.regret / len(own) for one, own in zip(main.choices, spelled, strict=True) for _ in own]
    own = sum(itertools.takewhile(bool, map(operator.eq, itertools.chain(*spelled), found.tokens)))
    regrets = regrets[:own] + [math.inf] * (len(found.tokens) - own)  # the model did not choose the others
    found = found._replace(token_logprobs=[one.logprob for one in main.choices], regrets=regrets)
    # After a hint it will be scored, later.
    penalized = options.repetition_penalty != 1 or options.count_penalties
    scored = task.hint or (found.tokens == list(main.tokens) and not penalized)
    return [found] if scored else (yield from rescored(task, [found]))
