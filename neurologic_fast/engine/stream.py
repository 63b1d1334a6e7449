"""The part of a running search's text that can no longer change."""

import itertools

from ..search.repair import Replay
from ..search.state import EMPTY, State
from ..search.task import Task


class FinalText:
    """The output will be a finished hypothesis or grow from a live one, and a repair may then back up from its end."""

    def __init__(self, task: Task, unusable: set[int]) -> None:
        self.task, self._replay = task, None if task.program.unconstrained else Replay(task, unusable)
        self._kept = 0
        self.tokens = task.prompt[len(task.prompt) - task.written :]
        self._before = self.tokens
        self.text = task.text([], final=False)

    def update(self, state: State) -> bool:
        """Whether the text grew. ``state`` is the task's own row, on the host."""
        beams, finished = state.beams, state.finished
        rivals = beams.tokens[beams.alive][:, : int(state.length)].tolist()
        for place in range(finished.unmet.shape[1] if self.task.rescorer else 1):  # a verdict can change their order
            if finished.unmet[0, place] < EMPTY:
                rivals.append(finished.tokens[0, place, : finished.length[0, place]].tolist())
        shared = [same[0] for same in itertools.takewhile(lambda same: len(set(same)) == 1, zip(*rivals, strict=False))]
        return self.settle(shared)

    def settle(self, shared: list[int]) -> bool:
        """The same, given the tokens that every output begins with."""
        if self._replay and len(shared) > len(self._replay.tokens):
            known = len(self._replay.tokens)
            self._replay.extend(shared[known:])
            self._kept = max(self._kept, self._replay.kept(known))
        shared = shared[: self._kept] if self._replay else shared
        text, self.tokens = self.task.text(shared, final=False), self._before + shared
        grew, self.text = len(text) > len(self.text), text
        return grew
