"""From the last state of a search to its hypotheses."""

from typing import NamedTuple

from neurologic_kernels.constants import EMPTY

from ..errors import ModelError
from .state import State
from .task import Hypothesis, Task


class Searched(NamedTuple):
    found: list[Hypothesis]  # best first
    tokens: list[int]  # of its first beam, when it ended
    stored: list[int]  # those of them that have been through the model


def searched(task: Task, state: State) -> Searched:
    """``state`` is the task's own row, on the host."""
    rows = zip(*(part[0].tolist() for part in state.finished), strict=True)
    found = [
        Hypothesis(tokens[:n], logprobs[:n], score, met[: len(task.program.clauses)], task.reason(tokens[:n], True))
        for unmet, score, n, tokens, logprobs, met in rows
        if unmet < EMPTY
    ]
    if task.token_filter and not found:  # the repair knows nothing of filters
        raise ModelError("the model gives no chance to any sentence of the forest that the search reached")
    tokens = state.beams.tokens[0, 0, : int(state.length)].tolist()
    return Searched(found, tokens, tokens[: max(0, int(state.beams.branches.length[0, 0]) - 1)])
