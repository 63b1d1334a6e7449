"""The part of a running search's text that can no longer change."""

import functools
import itertools
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.threads import in_thread
from .parts import Parts
from .repair import Replay
from .state import EMPTY, State
from .task import Task

_QUICK = 20  # tokens. To find a longer way to an end would hold up the step.


class Contenders(NamedTuple):
    """What streams need of a table's state, [R, ...]. One read of it serves them all."""

    alive: Tensor
    length: Tensor
    tokens: Tensor
    unmet: Tensor  # these three are of the finished outputs
    finished_length: Tensor
    finished_tokens: Tensor

    @classmethod
    def of(cls, state: State) -> "Contenders":
        beams, finished = state.beams, state.finished
        return cls(beams.alive, state.length, beams.tokens, finished.unmet, finished.length, finished.tokens)


class FinalText:
    """The output will be a finished hypothesis or grow from a live one, and a repair may then back up from its end."""

    def __init__(self, task: Task, unusable: set[int]) -> None:
        self.task, self._replay = task, None if task.program.unconstrained else Replay(task, unusable)
        self._kept = self._asked = 0
        self._slow = max(task.options.min_new_tokens, task.program.tokens_needed) > _QUICK
        self._asking: Future[int] | None = None
        self.tokens = task.prompt[len(task.prompt) - task.written :]
        self._before = self.tokens
        self.text = task.text([], final=False)

    @property
    def parts(self) -> Parts:
        return self.task.parts(self.text)

    def update(self, table: Contenders, row: int) -> bool:
        """Whether the text grew. ``table`` is on the host."""
        contenders = table.tokens[row, table.alive[row], : int(table.length[row])].tolist()
        for place in range(table.unmet.shape[1] if self.task.rescorer else 1):  # a verdict can change their order
            if table.unmet[row, place] < EMPTY:
                contenders.append(table.finished_tokens[row, place, : table.finished_length[row, place]].tolist())
        shared = [
            same[0] for same in itertools.takewhile(lambda same: len(set(same)) == 1, zip(*contenders, strict=False))
        ]
        return self.settle(shared)

    def settle(self, shared: list[int]) -> bool:
        """The same, given the tokens that every output begins with."""
        if self._replay and len(shared) > len(self._replay.tokens):
            self._replay.extend(shared[len(self._replay.tokens) :])
            self._kept = max(self._kept, self._keeps(self._replay))
        shared = shared[: self._kept] if self._replay else shared
        text, self.tokens = self.task.text(shared, final=False), self._before + shared
        grew, self.text = len(text) > len(self.text), text
        return grew

    def _keeps(self, replay: Replay) -> int:
        """Tokens that no repair takes back. Where that is slow to prove, the answer comes some steps late."""
        if self._asking and not self._asking.done():
            return replay.satisfied
        earlier, self._asking = self._asking.result() if self._asking else 0, None
        ask, self._asked = functools.partial(replay.kept, self._asked), len(replay.tokens)
        if not self._slow or replay.satisfied == len(replay.tokens):
            return max(earlier, ask())
        self._asking = in_thread(torch.inference_mode()(ask))
        return max(earlier, replay.satisfied)
