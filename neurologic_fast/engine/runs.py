"""Drives a strategy from one call to the next."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..common.threads import in_thread
from ..search.options import Options
from .calls import Compute, Extend, Score, Search, Strategy
from .request import Call, Run

PATIENCE = 0.01  # seconds that a step waits for one request's work on the host


class _Computed(NamedTuple):
    value: Any


class _Found(NamedTuple):
    outputs: Any


def resume(run: Run, wrap: Callable[[Strategy], Strategy], interactive: Callable[[], bool], on_host: bool) -> None:
    """Give it the answers to its calls. It then has new ones, or a job, or has found its outputs.

    ``on_host`` says that the model is, so that another thread may use its tensors.
    """
    request, interrupted, job = run.handle.request, run.resuming, run.job
    run.resuming, run.job, task = True, None, request.tasks[run.place]
    last = run.calls[0] if run.calls and not interrupted else None
    answers: Any = [call.answer for call in run.calls]
    if interrupted or run.strategy is None:
        run.strategy, asked = wrap(request.strategies[run.place](task)), _Computed(None)
    else:
        asked = job.result() if job else _Computed(answers if run.several else answers[0])
    strategy, rows_on_host = run.strategy, bool(last and last.extend and last.extend.on_host)
    if not isinstance(asked, _Computed):
        _follow(run, asked, last)
    elif task.pacer and (rows_on_host or (on_host and (run.slow or not task.program.traits.dense))):
        start_job(run, lambda: _next_call(strategy, asked.value, lambda: False))
    else:
        began = time.perf_counter()
        _follow(run, _next_call(strategy, asked.value, interactive), last)
        run.slow = time.perf_counter() - began > 5 * PATIENCE
    run.resuming = False


def start_job(run: Run, work: Callable[[], Any]) -> None:
    def timed() -> Any:
        began = time.thread_time()
        with torch.inference_mode():
            value = work()
        run.slow = time.thread_time() - began > PATIENCE
        return value

    pacer = run.handle.request.tasks[run.place].pacer
    run.paced = pacer.start(timed) if pacer else None
    run.job = run.paced.future if run.paced else in_thread(timed)


def _next_call(strategy: Strategy, answers: Any, interactive: Callable[[], bool]) -> Any:
    try:
        while isinstance(asked := strategy.send(answers), Compute) and not interactive():
            answers = asked.work()
    except StopIteration as end:
        return _Found(end.value)
    return asked


def _follow(run: Run, asked: Any, last: Call | None) -> None:
    if isinstance(asked, Extend) and last and last.extend and last.extend.task is asked.task:
        last.extend, last.answer = asked, None
        return
    for call in run.calls:
        call.ended = True
    run.several, run.calls = isinstance(asked, list), []
    if isinstance(asked, _Found):
        run.found = asked.outputs
    elif isinstance(asked, Compute):
        start_job(run, lambda: _Computed(asked.work()))
    else:
        run.calls = [_call(run, one) for one in (asked if isinstance(asked, list) else [asked])]


def _call(run: Run, asked: Search | Extend | Score) -> Call:
    task = asked.task._replace(observer=run.handle.request.tasks[run.place].observer)
    if isinstance(asked, Score):
        task = task._replace(options=Options(len(asked.tokens), num_beams=1, lookahead=None))
        return Call(run, task, False, score=asked) if asked.tokens else Call(run, task, False, answer=[], ended=True)
    streams = run.handle.streams and not run.place and (isinstance(asked, Extend) or asked.final)
    return Call(run, task, streams, asked if isinstance(asked, Extend) else None)
