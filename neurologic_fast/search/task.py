"""What a search takes and gives, on the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..constraints.program import Program
from .options import Options


class Hypothesis(NamedTuple):
    """A finished output."""

    tokens: list[int]
    logprob: float
    score: float
    met: list[bool]
    verdict: float | None = None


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

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        """New scores [R, K, vocab] for the beams that have written ``tokens`` [R, K, length]."""

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """[R, n]: which of the outputs ``tokens`` [R, n, length] are complete."""


class Task(NamedTuple):
    """One search: a request, or one of its openers or samples."""

    prompt: list[int]  # the decoder's
    source: list[int] | None
    program: Program
    options: Options
    seed: int
    token_filter: TokenFilter | None = None
    rescorer: Rescorer | None = None
    observer: Callable[[Any], None] | None = None  # takes the Trace of each step
    processors: Processors | None = None
    row: int = 0  # its place in the batch that the processors see

    @property
    def reads_back(self) -> bool:
        """Whether its steps wait for the device in any case."""
        return any((self.options.lookahead, self.token_filter, self.rescorer, self.observer, self.processors))

    def text(self, tokens: list[int], *, final: bool = True) -> str:
        return self.program.vocabulary.continuation(self.prompt, tokens, final=final)
