"""Do before the first request what it would otherwise wait for: build tables, compile kernels and capture graphs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from neurologic_kernels.forward import PATH

from ..engine.calls import Strategy
from ..engine.engine import Engine
from ..errors import InputError
from ..runtime.graphs import Phase
from ..runtime.rows import Rows
from ..search.task import Task
from .session import Session

_COMMON = {"exclude": "cat", "stop": ".", "min_new_tokens": 2, "max_new_tokens": 3, "seed": 0}
_STEERED = {"bias": {"red wine": 1.0}}  # no baseline can settle it, so the default strategy runs to its end
_PHASES = [
    Phase(head, independent, shares)
    for head, independent in ((True, True), (True, False), (False, False))  # a step, a scoring pass and a prefill
    for shares in (False, True)
]


def warm_up(session: Session) -> None:
    """Its requests go through the engine like any others, so it may run beside them."""
    prompt = np.zeros(1600, np.float32) if session.model.is_speech_model else "The"
    for options in _variants() if session.backend == "triton" else ():
        try:
            request = session.parse({"prompt": prompt}, _COMMON | options)
        except InputError:  # what this model or its memory cannot take, no caller can ask for either
            continue
        session.run([request])
    request = session.parse({"prompt": prompt}, _COMMON | _STEERED)
    if session.engine.runner.graphs:  # last, since a pool that grows takes the graphs with it
        request = request._replace(strategies=[functools.partial(_then_capture, session.engine, request.strategies[0])])
    session.run([request])


def _variants() -> Iterator[dict[str, Any]]:
    """Options that between them launch every variant of the search's kernels."""
    from neurologic_kernels.building_blocks import CANDIDATE_BLOCKS  # these import triton

    from ..search.fused.common import WIDTHS
    from ..search.fused.expand import TOPS

    search = {"preset": "fast", "include": "red wine", "num_beams": 2}
    for flags in [0, *(flags for flags, _ in WIDTHS)]:  # with the clause, one too many for each; at last, for all
        bias = {f"w{at}": -1.0 for at in range(flags)}
        yield search | {"lookahead": "greedy", "lookahead_steps": 2, "bias": bias}
    for top, penalty in itertools.product(TOPS, (1.0, 1.1)):
        yield search | {"tokens_per_beam": top, "repetition_penalty": penalty}
    for candidates in CANDIDATE_BLOCKS[:-1]:
        yield search | {"tokens_per_beam": TOPS[0], "num_beams": candidates // TOPS[0] + 1}
    yield search | {"do_sample": True, "top_k": 0}
    yield _STEERED | {"do_sample": True, "repetition_penalty": 1.1}
    yield _STEERED | {"do_sample": True, "repetition_penalty": 1.1, "num_beams": 2}


def _then_capture(engine: Engine, strategy: Callable[[Task], Strategy], task: Task) -> Strategy:
    """A strategy runs inside a step, where it has the runner to itself. Rows of zeros store nothing."""
    found, runner = (yield from strategy(task)), engine.runner
    assert runner.graphs
    if runner.pool.grow_to_maximum(engine.held()):
        runner.graphs.captured.clear()
    for phase in _PHASES:
        for size in runner.graphs.missing(phase) or (2, 1):  # a model without graphs has its attention to compile
            table = torch.zeros(size, PATH + 1, dtype=torch.int64, device=runner.model.device)
            runner._run(Rows(table[:, 0], table), phase)  # noqa: SLF001
    runner.pool.fitting(torch.ones(1, 1, dtype=torch.bool, device=runner.model.device), 1)  # no lone request needs it
    return found
