"""From the last state of a task to its hypotheses, and from those of a request to its result."""

import dataclasses
from collections.abc import Callable

from ..errors import ModelError
from ..result import Result
from ..search.repair import Replay
from ..search.state import EMPTY, State
from ..search.task import Hypothesis, Task
from .request import Request


def finished(task: Task, state: State) -> list[Hypothesis]:
    """Best first. ``state`` is the task's own row, on the host."""
    rows = zip(*(part[0].tolist() for part in state.finished), strict=True)
    found = [
        Hypothesis(tokens[:length], logprob, score, met[: len(task.program.clauses)])
        for unmet, score, logprob, length, tokens, met in rows
        if unmet < EMPTY
    ]
    if task.token_filter and not found:  # the repair knows nothing of filters
        raise ModelError("the model gives no chance to any sentence of the forest that the search reached")
    return found


def repaired(
    task: Task, state: State, found: list[Hypothesis], unusable: set[int], score: Callable[[list[int]], float]
) -> list[Hypothesis]:
    """One that meets every clause if it can be made; else those found; else the text up to the dead end."""
    replay = Replay(task, unusable)
    replay.extend(found[0].tokens if found else state.beams.tokens[0, 0, : int(state.length)].tolist())
    # A caller's processors and criteria may have closed the other ways, and cannot be overruled.
    better = None if task.processors else replay.repaired()
    if found and better is None:
        return found
    tokens = better or replay.tokens[: replay.clean]
    met, logprob = [True] * len(task.program.clauses) if better else replay.met(replay.clean), score(tokens)
    return [Hypothesis(tokens, logprob, logprob / max(1, len(tokens)) ** task.options.length_penalty, met)]


def result(request: Request, found: list[list[Hypothesis]]) -> Result:
    """``found`` has each task's hypotheses."""
    options, n, first = request.options, len(request.openers), request.tasks[0]
    best: list[Result] = []
    for at in range(0, len(found), n):  # each sample, or the one search
        searches = zip(request.tasks[at : at + n], request.openers, found[at : at + n], strict=True)
        results = [_output(task, opener, one) for task, opener, several in searches for one in several]
        results.sort(key=lambda result: (len(result.unmet), -result.score))
        if first.token_filter or not first.program.unconstrained:
            distinct: dict[tuple[str | None, str], Result] = {}
            for one in results:
                distinct.setdefault((one.opener, one.text), one)
            results = list(distinct.values())
        best += results[: 1 if options.do_sample else options.num_return_sequences]
    return dataclasses.replace(best[0], nbest=best)


def _output(task: Task, opener: str | None, found: Hypothesis) -> Result:
    unmet = [list(clause) for clause, met in zip(task.program.clauses, found.met, strict=True) if not met]
    text = task.text(found.tokens)
    return Result(text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict)
