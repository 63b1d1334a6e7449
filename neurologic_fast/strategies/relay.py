"""A strategy inside another, which changes its calls on their way to the engine."""

from collections.abc import Callable
from typing import Any

from ..engine.calls import Calls, Search, Value


def relayed(
    calls: Calls[Value], ask: Callable[[Any], Any], answer: Callable[[Any, Any], Any] = lambda _, given: given
) -> Calls[Value]:
    """``ask`` changes each call, and ``answer`` what the engine gives for it."""
    given = None
    while True:
        try:
            call = calls.send(given)
        except StopIteration as end:
            return end.value
        given = answer(call, (yield ask(call)))


def unstreamed(calls: Calls[Value]) -> Calls[Value]:
    """For searches whose text may still be changed, so that no stream shows it."""
    return relayed(calls, lambda call: call._replace(final=False) if isinstance(call, Search) else call)
