"""A hinted text is scored under the caller's own prompt. While its request runs alone, that shares its steps.

A step of one row waits for the weights to come from memory, so on a CPU a few more rows cost next to nothing.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan

from ..runtime.kv_pool import Held, Prompt
from ..runtime.prefix_cache import common_start
from ..runtime.rows import Rows
from ..runtime.runner import ModelRunner
from .prefill import Prefill
from .request import RequestSlot, Run

_FREE_ROWS = 4  # in one pass, the call's own included
_UNSURE = 12  # the last tokens of a text, which a branch may well replace, wait until they are settled
_UNKNOWN = -1  # holds a token's place in the pool


class EarlyScores(NamedTuple):
    run: Run
    number: int  # in the KV pool
    prompt: Prompt  # the caller's, with room for the text
    tokens: tuple[int, ...]  # of the prompt and the text. All but the last are stored.
    logprobs: tuple[float, ...] = ()  # of the text's

    @classmethod
    def of(cls, slot: RequestSlot, runner: ModelRunner, spare: int, live: list[Held]) -> Self | None:
        """None if it would take more than ``spare`` bytes."""
        task, pool = slot.task, runner.pool
        prompt = Prompt(
            (*task.unhinted, *[_UNKNOWN] * (task.written + task.options.max_new_tokens)),
            (),
            slot.handle.request.sharing,
        )
        if len(prompt.prefix) * runner.model.slot_bytes > spare:
            return None
        number = 1 + max(pool.placement.numbers)
        runner.place({number: prompt}, 0, 0, live)
        pool.copy_start(prompt, [slot.prompt])
        return cls(slot.call.run, number, prompt, tuple(task.unhinted[: pool.stored[prompt] + 1]))

    def next_rows(self, slot: RequestSlot, runner: ModelRunner) -> tuple[Self, tuple[int, ...], list[Rows]]:
        """Itself without what the text has taken back, the tokens that come next, and the rows that score those."""
        task, call = slot.task, slot.call.extend
        assert call
        likely = call.texts[0][: max(call.settled, len(call.texts[0]) - _UNSURE)]
        whole = (*task.unhinted, *task.prompt[len(task.prompt) - task.written :], *likely)
        known = common_start(self.tokens, whole)
        kept = self._replace(tokens=whole[:known], logprobs=self.logprobs[: max(0, known - len(task.unhinted))])
        new = whole[known : known + max(0, _FREE_ROWS - len(call.texts))]
        return kept, new, [runner.prompt_rows(self.prompt, known - 1, whole[known - 1 :][: len(new)])] if new else []

    def scored(self, new: tuple[int, ...], logits: Tensor, backend: str) -> Self:
        """``logits`` are [new tokens, vocab]."""
        picked = vocab_scan(logits, 0, pick=torch.tensor(new)[:, None], backend=backend).picked[:, 0].tolist()
        of_text = picked[max(0, self._prompt_length - len(self.tokens)) :]
        return self._replace(tokens=self.tokens + new, logprobs=(*self.logprobs, *of_text))

    def hand_over(self, slot: RequestSlot, waiting: Prefill, runner: ModelRunner) -> None:
        """What it has of a later call's prompt, and of a ``Score``'s answer."""
        same, score = common_start(self.tokens, waiting.prompt.prefix), slot.call.score
        runner.pool.copy(waiting.prompt, self.prompt, min(same, len(self.tokens) - 1))
        if score and not (score.alternatives or score.likeliest) and len(slot.task.prompt) == self._prompt_length:
            waiting.scores = [[one] for one in self.logprobs[: max(0, same - self._prompt_length)]]

    @property
    def _prompt_length(self) -> int:
        return self.prompt.prefix.index(_UNKNOWN)
