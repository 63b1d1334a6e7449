"""Any strategy's searches under a spec, which the search itself knows nothing of."""

from typing import Any

from ..constraints.spec.completion import Aim
from ..constraints.spec.matcher import Position, SpecMatcher
from ..engine.calls import Calls, Score, Search, Strategy
from ..plugins.spec import SpecProcessors, SpecScores
from ..search.task import Hypothesis, Task

_FEWEST, _MAX, _DRAWN = 4, 8, 32  # likely tokens that a beam keeps; and that a sample is drawn from


def with_spec(strategy: Strategy) -> Strategy:
    answer: Any = None
    while True:
        try:
            asked = strategy.send(answer)
        except StopIteration as end:
            return end.value
        if isinstance(asked, Search) and asked.task.program.spec:
            (answer,) = yield from _searched([asked])
        else:
            answer = yield from _searched(asked) if isinstance(asked, list) else _passed(asked)


def finished(task: Task, matcher: SpecMatcher, tokens: list[int], position: Position) -> Hypothesis:
    """``tokens``, and the plan of their ``position`` unless they have ended. It has no log-probabilities yet."""
    rest = () if position.ended or not (plan := matcher.fresh_plan(position)) else plan.tokens
    for token in rest:
        if not position.ended:
            tokens, position = [*tokens, token], matcher.advance(position, token, allow_pending=True).state
    whole = position.ended or matcher.plans.may_end(position.state)
    if whole and not position.ended and len(tokens) < task.options.max_new_tokens:
        tokens = [*tokens, *([task.forced_end] if task.forced_end is not None else task.options.eos_token_id[:1])]
    met = matcher.reader.kept(position.state)[: len(task.program.clauses)]
    closed = whole and bool(matcher.spec.format)  # nothing of it was cut, even if it took the last token
    return Hypothesis(tokens, [], 0.0, met, "stop" if closed else task.reason(tokens, whole))


def _passed(asked: Any) -> Calls[Any]:
    return (yield asked)


def _searched(searches: list[Search]) -> Calls[list[list[Hypothesis]]]:
    matchers = [search.task.spec_matcher() if search.task.program.spec else None for search in searches]
    pairs = list(zip(searches, matchers, strict=True))
    answers = yield [Search(_plain(search.task, matcher)) if matcher else search for search, matcher in pairs]
    for at, (search, matcher) in enumerate(pairs):
        if matcher:
            answers[at] = yield from _checked(search.task, matcher, answers[at])
    return answers


def _plain(task: Task, matcher: SpecMatcher) -> Task:
    """The search keeps the phrases, for its groups and its lookahead, where it can see them and has room for them."""
    whole, options = matcher.spec.is_json or matcher.plans.aim is Aim.FORMAT, task.options
    processors = task.processors if isinstance(task.processors, SpecProcessors) else SpecProcessors(task.processors)
    width = _DRAWN if options.do_sample else max(_FEWEST, min(options.num_beams, _MAX), options.num_return_sequences)
    processors.add(task.row, SpecScores(matcher, width, whole))
    program = task.program.without_constraints() if whole else task.program.tensors_only()
    return task._replace(program=program, processors=processors)


def _checked(task: Task, matcher: SpecMatcher, found: list[Hypothesis]) -> Calls[list[Hypothesis]]:
    """Those that are whole. If the search met a dead end, its text gets its plan."""
    outputs = []
    for one in found:
        positions = matcher.replay(one.tokens)
        own = finished(task, matcher, one.tokens[: len(positions) - 1], positions[-1])
        outputs.append(one._replace(met=own.met, finish_reason=own.finish_reason) if own.tokens == one.tokens else own)
    if whole := [one for one in outputs if one.token_logprobs]:
        return whole
    rows = yield Score(task, outputs[0].tokens)
    one = outputs[0]._replace(token_logprobs=[row[0] for row in rows])
    return [one.normalized(one.logprob, task.options.length_penalty)]
