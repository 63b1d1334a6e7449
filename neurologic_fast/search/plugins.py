"""Call the tasks' plugins. They run on the host, between the model's passes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.profiling import Meter
from ..common.tensors import one_row, padded, upload
from .state import Candidates, Expansion, LookaheadResult, State, written
from .task import Task


class Trace(NamedTuple):
    """One task's step, for an observer. R is 1."""

    state: State  # before the step
    candidates: Candidates
    base_rank: Tensor  # before lookahead
    lookahead: LookaheadResult
    columns: Tensor  # the candidates that were selected, or -1


class Plugins:
    """A plugin that raises is passed over, so that the other tasks finish the step. Its error is kept in ``errors``."""

    def __init__(self, tasks: Sequence[Task], meter: Meter) -> None:
        self._tasks, self._meter, self._processors = tasks, meter, tasks[0].processors
        self.errors: dict[int, Exception] = {}  # by row
        self.changes_scores = bool(self._processors and self._processors.changes_scores)
        self.truncates = bool(self._processors and self._processors.truncates)
        self.rescores = any(task.rescorer for task in tasks)
        self.reserved = self._processors.reserved if self._processors else 0

    def allowed(self, state: State) -> Tensor:
        """[R x K, any]: the tokens that each beam's filter allows, in order, filled up with -1."""
        tokens, alive, length = state.beams.tokens.tolist(), state.beams.alive.tolist(), state.length.tolist()
        allowed: list[list[list[int]]] = [[[]] * len(beams) for beams in alive]
        for row, task in enumerate(self._tasks):
            assert task.token_filter
            with self._guard(row):
                allowed[row] = [
                    sorted(task.token_filter.allowed(ids[: length[row][0]])) if living else []
                    for ids, living in zip(tokens[row], alive[row], strict=True)
                ]
        rows = [ids for beams in allowed for ids in beams]
        return upload(padded(rows, max(1, *map(len, rows)), -1), state.length.device)

    def open(self, state: State, expansion: Expansion) -> Expansion:
        """A beam that is within its task's ``openings`` is offered their next tokens, and no others."""
        for row, task in enumerate(self._tasks):
            if task.openings and (length := int(state.length[row])) < len(task.openings[0]):
                following = [
                    list(dict.fromkeys(one[length] for one in task.openings if list(one[:length]) == so_far))
                    for so_far in state.beams.tokens[row, :, :length].tolist()
                ]
                tokens = upload(padded(following, expansion.tokens.shape[2], -1), state.length.device)
                offered = (tokens >= 0) & expansion.active[row, :, None]
                expansion.tokens[row], expansion.logprobs[row] = tokens.clamp(min=0), 0.0
                expansion.scores[row] = torch.where(offered, 0.0, -torch.inf)
        return expansion

    def process(self, state: State, logprobs: Tensor) -> Tensor:
        """[R, K, vocab]"""
        assert self._processors
        with self._guard(*range(len(self._tasks))):
            logprobs = self._processors.process([task.row for task in self._tasks], _so_far(state), logprobs)
        return logprobs

    def truncated(self, logprobs: Tensor) -> Tensor:
        assert self._processors
        return self._processors.truncated(logprobs)

    def stops(self, state: State, offered: Tensor) -> Tensor | bool:
        """[R, n]: the candidates that a caller's criteria end. ``offered`` is [R, K, tokens]."""
        if self._processors and self._processors.stops_outputs:
            before = _so_far(state).repeat_interleave(offered.shape[2], 1)
            tokens = torch.cat([before, offered.flatten(1)[..., None]], 2)
            with self._guard(*range(len(self._tasks))):
                return self._processors.stops([task.row for task in self._tasks], tokens)
        return False

    def rescore(self, state: State, candidates: Candidates) -> Candidates:
        """Between two calls of its scorer, a candidate has the last verdict on its beam."""
        for row, task in enumerate(self._tasks):
            every = task.options.scorer_every
            if task.rescorer and every and (length := int(state.length[row]) + 1) % every == 0:
                before, own = one_row((state, candidates), row)
                columns = own.valid.nonzero()[None, :, 1]
                outputs, complete = (
                    written(before, own, columns)[0][0, :, :length].tolist(),
                    own.ends[own.valid].tolist(),
                )
                with self._meter.phase("judge"), self._guard(row):
                    own.verdict[own.valid] = own.verdict.new_tensor(task.rescorer.rescore(outputs, complete))
        return candidates

    def observe(self, trace: Trace) -> None:
        for row, task in enumerate(self._tasks):
            if task.observer:
                with self._guard(row):
                    task.observer(task, one_row(trace, row))

    @contextlib.contextmanager
    def _guard(self, *rows: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors = dict.fromkeys(rows, error) | self.errors


def _so_far(state: State) -> Tensor:
    return state.beams.tokens[..., : int(state.length.max())].clamp(min=0)
