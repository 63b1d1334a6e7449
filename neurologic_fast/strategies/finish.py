"""From a text and its position to an output."""

from ..constraints.tracker import Position, Tracker
from ..search.task import Hypothesis, Task


def finished(task: Task, tracker: Tracker, tokens: list[int], position: Position, cut: bool) -> Hypothesis:
    """``tokens``, and their completion unless they have ended. ``cut`` says that the limit on tokens has changed them.

    It has no log-probabilities yet.
    """
    completion = None if position.ended else tracker.shortest(position)
    for token in completion.tokens if completion else ():
        if not position.ended and (after := tracker.advance(position, token)):
            tokens, position = [*tokens, token], after
    whole, options = position.ended or tracker.may_end(position.status), task.options
    if whole and not position.ended and len(tokens) < options.max_new_tokens:
        tokens = [*tokens, *(options.eos_token_id[:1] if task.forced_end is None else [task.forced_end])]
    closed = whole and task.program.traits.structured  # nothing of it was lost, even if it took the last token
    reason = "length" if cut else "stop" if closed else task.reason(tokens, whole)
    return Hypothesis(tokens, [], 0.0, [position.status.satisfied], reason)
