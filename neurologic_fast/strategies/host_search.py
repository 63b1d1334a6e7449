"""Any strategy's searches under host rules, which the search itself knows nothing of."""

from typing import Any

from ..constraints.exits import Exits
from ..constraints.interface import Aim
from ..engine.calls import Calls, Score, Search, Strategy
from ..plugins.host_scores import HostProcessors, HostScores
from ..search.task import Hypothesis, Task
from .finish import finished

_MIN_WIDTH, _MAX_WIDTH, _DRAWN = 4, 8, 32  # likely tokens that a beam keeps; and that a sample is drawn from


def with_host_rules(strategy: Strategy) -> Strategy:
    answer: Any = None
    while True:
        try:
            call = strategy.send(answer)
        except StopIteration as end:
            return end.value
        if isinstance(call, Search) and not call.task.program.traits.dense:
            (answer,) = yield from _searched([call])
        elif isinstance(call, list):
            answer = yield from _searched(call)
        else:
            answer = yield call


def _searched(searches: list[Search]) -> Calls[list[list[Hypothesis]]]:
    pairs = [(search, None) if search.task.program.traits.dense else _scored(search.task) for search in searches]
    answers = yield [search for search, _ in pairs]
    for at, (_, scores) in enumerate(pairs):
        if scores:
            answers[at] = yield from _checked(searches[at].task, scores, answers[at])
    return answers


def _scored(task: Task) -> tuple[Search, HostScores]:
    """The search keeps the phrases, for its groups and its lookahead, where it can see them and has room for them."""
    program, options = task.program.for_search(), task.options
    tracker = task.tracker(steers=program.unconstrained)
    program = program.without_constraints() if tracker.aim is Aim.FORMAT else program
    width = max(_MIN_WIDTH, min(options.num_beams, _MAX_WIDTH), options.num_return_sequences)
    scores = HostScores(tracker, _DRAWN if options.do_sample else width)
    processors = (
        task.processors if isinstance(task.processors, HostProcessors) else HostProcessors(task.processors, task.pacer)
    )
    processors.add(task.row, scores)
    return Search(task._replace(program=program, processors=processors)), scores


def _checked(task: Task, scores: HostScores, found: list[Hypothesis]) -> Calls[list[Hypothesis]]:
    """Those that are whole. If there is none, or the limit has cut the best, that goes back to a place to end."""
    outputs = [_finished(task, scores, one) for one in found]
    whole = [one for one in outputs if one.token_logprobs]
    if whole and (outputs[0].token_logprobs or outputs[0].finish_reason == "stop"):
        return whole
    rows = yield Score(task, outputs[0].tokens)
    one = outputs[0]._replace(token_logprobs=[row[0] for row in rows])
    return [one.normalized(one.logprob, task.options.length_penalty), *whole[: task.outputs - 1]]


def _finished(task: Task, scores: HostScores, one: Hypothesis) -> Hypothesis:
    """It keeps its log-probabilities if its tokens stay."""
    tracker, tokens = scores.tracker, one.tokens
    positions = tracker.replay(tokens)
    cut = next((at for at in range(len(positions)) if tuple(tokens[:at]) in scores.late), None)
    if cut is not None and task.program.traits.structured:
        exits = Exits(tracker, [*tokens[:cut], scores.late[tuple(tokens[:cut])]], positions)
        if way := exits.best(0, invents=False):
            positions = tracker.replay(tokens := [*tokens[: way.at], *way.head])
    end = next((at for at in reversed(range(len(positions))) if tracker.completion(positions[at])), 0)
    own = finished(task, tracker, tokens[:end], positions[end], cut is not None)
    return one._replace(met=own.met, finish_reason=own.finish_reason) if own.tokens == one.tokens else own
