"""What a search takes and gives, on the host."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from ..constraints.program import Program
from .options import Options

FinishReason = Literal["stop", "length"]


class Hypothesis(NamedTuple):
    """A finished output."""

    tokens: list[int]
    token_logprobs: list[float]  # the model's own
    score: float
    met: list[bool]
    finish_reason: FinishReason
    verdict: float | None = None
    thinking: int = 0  # tokens before the answer

    @property
    def logprob(self) -> float:
        return math.fsum(self.token_logprobs)

    def normalized(self, total: float, length_penalty: float) -> "Hypothesis":
        return self._replace(score=total / max(1, len(self.tokens)) ** length_penalty)


Score = Callable[["Task", list[int]], list[float]]  # the log-probability of each token after a task's prompt


class Regret(NamedTuple):
    """The settings of search/regret.py."""

    expected_length: int = 0  # beyond it, ending earns a bonus
    overrun: int = 1  # the tokens over which that bonus grows to its full size
    repeat_penalty: float = 0.0
    stray_penalty: float = 0.0  # for each token that does not go on as the draft does
    brevity_penalty: float = 0.0  # for each token by which it ends sooner than the draft
    baseline: float = 1.0  # the share of the first choice's score that is taken off; at 0 the likelihood counts
    spacing: float = 0.0  # tokens for each clause, before which it is early
    draft_length: int = 0  # after so many tokens, the task's draft may hold other text to follow


class TokenFilter(Protocol):
    def allowed(self, written: list[int]) -> list[int]:
        """The only tokens that may follow ``written``. Each must lead to an end."""


class Rescorer(Protocol):
    def rescore(self, outputs: list[list[int]], complete: list[bool]) -> list[float]:
        """A verdict on each output, or start of one."""

    def conclude(self, found: list[Hypothesis]) -> list[Hypothesis]:
        """The search's outputs, with their final scores."""


class Processors(Protocol):
    """A caller's rules for a whole batch, whose tasks move in step. ``rows`` are the places of those still running."""

    reserved: int  # tokens at the end of the budget that a processor fills itself
    changes_scores: bool
    stops_outputs: bool
    truncates: bool

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        """New scores [R, K, vocab] for the beams that have written ``tokens`` [R, K, length]."""

    def truncated(self, logprobs: Tensor) -> Tensor:
        """Which of each beam's likeliest tokens [rows, k] may not be drawn."""

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """[R, n]: which of the outputs ``tokens`` [R, n, length] are complete."""


class Task(NamedTuple):
    """One search: a request, or one of its openers or samples."""

    prompt: list[int]  # the decoder's
    source: Sequence[int] | None
    program: Program
    options: Options
    seed: int
    token_filter: TokenFilter | None = None
    rescorer: Rescorer | None = None
    observer: Callable[["Task", Any], None] | None = None  # takes the Trace of each step
    processors: Processors | None = None
    row: int = 0  # its place in the batch that the processors see
    regret: Regret | None = None
    draft: Sequence[int] = ()
    forced_end: int | None = None  # the end id that takes the last place within max_new_tokens
    counted: int = 0  # tokens of the prompt that the length penalty counts, as transformers does a forced start id
    hint: str = ""  # what was added to the caller's prompt
    written: int = 0  # tokens at the end of the prompt that an earlier stage wrote
    # A stage of a longer plan: from its outputs, the next stage or the final ones.
    then: Callable[[list[Hypothesis], Score], "Task | list[Hypothesis]"] | None = None
    beside: "Task | None" = None  # the next stage, if it is known and so likely to be needed that it runs at once
    kept: Callable[[list[int]], int] | None = None  # how many of these first tokens the later stages will keep

    @property
    def reads_back(self) -> bool:
        """Whether its steps wait for the device in any case."""
        return any((self.options.lookahead, self.token_filter, self.rescorer, self.observer, self.processors))

    def text(self, tokens: list[int], *, final: bool = True) -> str:
        cut = len(self.prompt) - self.written
        final = final and not self.program.stops  # the limit may cut a character that no constraint has guarded
        return self.program.vocabulary.continuation(self.prompt[:cut], self.prompt[cut:] + tokens, final=final)
