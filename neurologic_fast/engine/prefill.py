"""The calls that have been admitted and wait for their prompts. A ``Score`` is done here from first to last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..runtime.kv_pool import Prompt
from ..runtime.prefix_cache import common_start
from ..runtime.runner import ModelRunner
from .request import RequestSlot


@dataclass
class Prefill:
    prompt: Prompt
    needed: int  # so many of its tokens, before the call can begin
    ran: int = 0  # of those, through the model
    scores: list[list[Any]] = field(default_factory=list)

    @classmethod
    def of(cls, slot: RequestSlot) -> "Prefill":
        """The tokens to score lengthen the prompt, so that the prefix cache has them for the chat's next turn."""
        task, score = slot.task, slot.call.score
        source = task.source if isinstance(task.source, tuple) else tuple(task.source or ())
        tokens, sharing = (*task.prompt, *(score.tokens if score else ()))[:-1], slot.handle.request.sharing
        if sharing.cuts is not None:  # what an earlier part of the reply has stored is a whole piece
            own = (len(text) for text in slot.call.run.stored if tokens[: len(text)] == text)
            sharing = sharing._replace(cuts=(*sharing.cuts, *own))
        return cls(Prompt(tokens, source, sharing), len(task.prompt) - 1)

    def done(self, runner: ModelRunner) -> bool:
        return runner.pool.stored[self.prompt] >= self.needed


def advance(runner: ModelRunner, waiting: Sequence[tuple[RequestSlot, Prefill]], rows: int) -> None:
    """Run at most so many ``rows`` of them."""
    needed: dict[Prompt, int] = {}
    for _, one in waiting:
        needed[one.prompt] = max(one.needed, needed.get(one.prompt, 0))
    ran = runner.fill(needed, rows // 2 if any(slot.call.score for slot, _ in waiting) else rows)
    rows -= sum(ran.values())
    for slot, one in waiting:
        one.ran += ran[one.prompt]
        handle, score = slot.handle, slot.call.score
        if not one.done(runner):
            continue
        if handle.cached_tokens is None:  # a hint is no part of the caller's prompt
            own = 0 if one.prompt.source else common_start(handle.request.tasks[0].prompt, slot.task.prompt)
            handle.cached_tokens = max(0, min(own, one.needed - one.ran))
        if score:
            tokens = score.tokens[len(one.scores) : len(one.scores) + rows]
            one.scores += runner.score(
                one.prompt, one.needed + len(one.scores), tokens, score.alternatives, score.likeliest
            )
            rows -= len(tokens)
            if len(one.scores) == len(score.tokens):
                slot.call.answer, slot.call.ended = one.scores, True
