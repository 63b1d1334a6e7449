"""Drives a strategy from one call to the next."""

from collections.abc import Callable
from typing import Any

from ..common.threads import in_thread
from .calls import Compute, Extend, Score, Search, Strategy
from .request import Call, Run


def resume(run: Run, wrap: Callable[[Strategy], Strategy], interactive: Callable[[], bool]) -> None:
    """Give it the answers to its calls. It then has new ones, or a job, or has found its outputs."""
    request, interrupted = run.handle.request, run.resuming
    run.resuming = True
    answers: Any = [call.answer for call in run.calls]
    if interrupted or run.strategy is None:
        run.strategy, answers = wrap(request.strategies[run.place](request.tasks[run.place])), None
    elif run.job:
        answers = run.job.result()
    elif not run.several:
        answers = answers[0]
    run.job = None
    try:
        while isinstance(asked := run.strategy.send(answers), Compute) and not interactive():
            answers = asked.work()
    except StopIteration as end:
        run.found, asked = end.value, []
    if isinstance(asked, Compute):
        run.job, asked = in_thread(asked.work), []
    last = run.calls[0] if run.calls and not interrupted else None
    if isinstance(asked, Extend) and last and last.extend and last.extend.task is asked.task:
        last.extend, last.answer = asked, None
    else:
        for call in run.calls:
            call.ended = True
        run.several = isinstance(asked, list)
        run.calls = [_call(run, one) for one in (asked if isinstance(asked, list) else [asked])]
    run.resuming = False


def _call(run: Run, asked: Search | Extend | Score) -> Call:
    task = asked.task._replace(observer=run.handle.request.tasks[run.place].observer)
    if isinstance(asked, Score):
        return Call(run, task, streams=False, score=asked)
    streams = run.handle.streams and not run.place and (isinstance(asked, Extend) or asked.final)
    return Call(run, task, streams, asked if isinstance(asked, Extend) else None)
