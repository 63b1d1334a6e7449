"""From the last state of a task to its hypotheses, and from those of a request to its result."""

import copy
import dataclasses

from ..api.result import FinishReason, Result
from ..errors import ModelError
from ..search.repair import Replay
from ..search.state import EMPTY, State
from ..search.task import Hypothesis, Score, Task
from .request import Request


def finished(task: Task, state: State) -> list[Hypothesis]:
    """Best first. ``state`` is the task's own row, on the host."""
    rows = zip(*(part[0].tolist() for part in state.finished), strict=True)
    found = [
        Hypothesis(tokens[:n], logprobs[:n], score, met[: len(task.program.clauses)], _reason(task, tokens[:n], True))
        for unmet, score, n, tokens, logprobs, met in rows
        if unmet < EMPTY
    ]
    if task.token_filter and not found:  # the repair knows nothing of filters
        raise ModelError("the model gives no chance to any sentence of the forest that the search reached")
    return found


def repaired(task: Task, state: State, found: list[Hypothesis], unusable: set[int], score: Score) -> list[Hypothesis]:
    """One that meets every clause if it can be made; else those found; else the text up to the dead end."""
    replay = Replay(task, unusable)
    replay.extend(found[0].tokens if found else state.beams.tokens[0, 0, : int(state.length)].tolist())
    # A caller's processors and criteria may have closed the other ways, and cannot be overruled.
    better = None if task.processors else replay.repaired()
    if found and better is None:
        return found
    tokens = better or replay.tokens[: replay.clean]
    if better and task.forced_end is not None and len(better) < task.options.max_new_tokens:
        tokens = better + [task.forced_end] * (better[-1] not in task.options.eos_token_id)
    met = [True] * len(task.program.clauses) if better else replay.met(replay.clean)
    one = Hypothesis(tokens, score(task, tokens), 0.0, met, _reason(task, tokens, False))
    return [one.normalized(one.logprob, task.options.length_penalty)]


def _reason(task: Task, tokens: list[int], finished: bool) -> FinishReason:
    """``finished`` says that the search ended it, and no repair."""
    at_limit = len(tokens) == task.options.max_new_tokens
    if tokens and tokens[-1] in task.options.eos_token_id:
        return "length" if at_limit and task.forced_end is not None else "stop"
    text, before = task.text(tokens), task.text(tokens[:-1], final=False)
    stopped = any(stop in text[max(0, len(before) - len(stop) + 1) :] for stop in task.program.stops)
    return "stop" if stopped or (finished and not at_limit) else "length"


def result(request: Request, found: list[list[Hypothesis]]) -> Result:
    """``found`` has each task's hypotheses."""
    options, n, first = request.options, len(request.openers), request.tasks[0]
    best: list[Result] = []
    for at in range(0, len(found), n):  # each sample, or the one search
        searches = zip(request.tasks[at : at + n], request.openers, found[at : at + n], strict=True)
        results = [_output(request, task, opener, one) for task, opener, several in searches for one in several]
        results.sort(key=lambda result: (len(result.unmet), -result.score))
        if first.token_filter or not request.program.unconstrained:
            distinct: dict[tuple[str | None, str], Result] = {}
            for one in results:
                distinct.setdefault((one.opener, one.text), one)
            results = list(distinct.values())
        best += results[: 1 if options.do_sample else options.num_return_sequences]
    return dataclasses.replace(best[0], nbest=best)


def _output(request: Request, task: Task, opener: str | None, found: Hypothesis) -> Result:
    program = request.program
    unmet = [copy.copy(clause) for clause, met in zip(program.clauses, found.met, strict=False) if not met]
    text = task.text(found.tokens)
    thought = task.text(found.tokens[: found.thinking]) if found.thinking else ""
    before, n = thought[-1:] or program.vocabulary.last_character(task.prompt), len(thought)
    matches = [span and (span[0] + n, span[1] + n) for span in program.matches(text[n:], before)]
    return Result(
        text, found.tokens, found.logprob, not unmet, unmet, found.score, opener, verdict=found.verdict,
        finish_reason=found.finish_reason, token_logprobs=found.token_logprobs, terms=list(request.terms),
        matches=matches,
    )  # fmt: skip
