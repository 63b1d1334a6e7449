"""The calls that have been admitted and wait for their prompts."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..runtime.kv_pool import Prompt
from ..runtime.prefix_cache import common_start
from ..runtime.runner import ModelRunner
from .request import RequestSlot


@dataclass
class Prefill:
    prompt: Prompt
    ran: int = 0  # of its tokens, through the model

    @classmethod
    def of(cls, slot: RequestSlot) -> "Prefill":
        task = slot.task
        source = task.source if isinstance(task.source, tuple) else tuple(task.source or ())
        tokens, sharing = tuple(task.prompt[:-1]), slot.handle.request.sharing
        if sharing.cuts is not None:  # what an earlier part of the reply has stored is a whole piece
            own = (len(text) for text in slot.call.run.stored if tokens[: len(text)] == text)
            sharing = sharing._replace(cuts=(*sharing.cuts, *own))
        return cls(Prompt(tokens, source, sharing))

    def done(self, runner: ModelRunner) -> bool:
        return runner.pool.stored[self.prompt] == len(self.prompt.prefix)


def advance(runner: ModelRunner, waiting: Mapping[RequestSlot, Prefill], rows: int) -> None:
    """Run at most so many ``rows`` of them."""
    ran = runner.fill([one.prompt for one in waiting.values()], rows)
    for slot, one in waiting.items():
        handle, one.ran = slot.handle, one.ran + ran[one.prompt]
        if one.done(runner) and handle.cached_tokens is None:  # a hint is no part of the caller's prompt
            own = 0 if one.prompt.source else common_start(handle.request.tasks[0].prompt, slot.task.prompt)
            handle.cached_tokens = max(0, min(own, len(one.prompt.prefix) - one.ran))
