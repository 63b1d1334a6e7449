"""What a search holds between its steps. R requests, K beams each, n candidates each, T new tokens at most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..constraints.compiled import Constraints
from ..constraints.matcher import Match, Matcher, MatchState
from ..models.cache import Branches, ForkedCache
from ..profiling import Meter
from .options import Options
from .steering import Guide, Judge


class Task(NamedTuple):
    """One search: a request, or one of its openers or samples."""

    prompt: list[int]  # the decoder's
    source: list[int] | None
    constraints: Constraints
    seed: int
    guide: Guide | None = None
    judge: Judge | None = None

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        """Tasks can share a search if they agree in this."""
        return self.constraints._free, self.guide is not None, self.judge is not None

    def text(self, tokens: list[int]) -> str:
        vocabulary = self.constraints._vocabulary
        text = vocabulary.decode(tokens)
        opens = vocabulary.drops_first_space and not vocabulary.last_character(self.prompt)
        return text.removeprefix(" ") if opens else text


class Hooks(NamedTuple):
    """A caller's transformers logits processors and stopping criteria. Both see ``prefix`` before the new tokens."""

    prefix: Tensor  # [R, padded prompt]
    process: Callable[[Tensor, Tensor], Tensor] | None
    stops: Callable[[Tensor, None], Tensor] | None
    reserved: int  # tokens at the end of the budget that a processor fills itself


class Inputs(NamedTuple):
    """What differs between two batches of the same shapes, besides the matcher's tables and the cache."""

    history: Tensor  # [R, longest prompt]: the prompts, with -1 before them
    seeds: Tensor  # [R]
    blocked: Tensor  # [vocab] bool: never generated
    ends: Tensor  # [end ids]


@dataclass(frozen=True)
class Setup:
    """What every step works with."""

    options: Options
    cache: ForkedCache
    matcher: Matcher
    inputs: Inputs
    hooks: Hooks | None
    meter: Meter
    backend: str
    free: bool  # no constraints
    fixed: bool  # keep every shape fixed and read nothing back, as a CUDA graph needs; otherwise skip idle rows
    tasks: Sequence[Task] = ()  # only where they have guides or judges


class Memo(NamedTuple):
    """A greedy rollout of L steps, kept for the child that follows it."""

    slots: Tensor  # [..., L]: -1 where the step was not run
    tokens: Tensor  # [..., L]: the token chosen after each step
    logprobs: Tensor  # [..., L]
    starts: Tensor  # [..., L, S]: the log-probability of each spelling's first token


class Beams(NamedTuple):
    """The live hypotheses, [R, K, ...]. The last token of each has not been through the model yet."""

    alive: Tensor
    last: Tensor
    tokens: Tensor  # [R, K, T]
    logprob: Tensor
    match: MatchState
    branches: Branches
    memo: Memo | None
    verdict: Tensor | None = None  # a scorer's last


class Expansion(NamedTuple):
    """The beams after their forward pass, and the tokens offered to each: [R, K, tokens]."""

    branches: Branches
    tokens: Tensor
    logprobs: Tensor  # -inf for padding


class Candidates(NamedTuple):
    """[R, n], where candidate i continues beam ``i // (n / K)``."""

    valid: Tensor
    token: Tensor
    logprob: Tensor
    match: Match
    ends: Tensor  # the output is complete with this token
    group: Tensor  # a label for the set of clauses that it meets
    rank: Tensor  # before lookahead
    verdict: Tensor | None = None


class Finished(NamedTuple):
    """The best complete outputs so far, best first: [R, places, ...]."""

    clauses: Tensor  # how many it meets; -1 for an empty place
    score: Tensor
    logprob: Tensor
    length: Tensor
    tokens: Tensor
    met: Tensor


class State(NamedTuple):
    beams: Beams
    finished: Finished
    length: Tensor  # [R]: tokens in each live hypothesis
    faulty: Tensor  # [R] bool: the model gave NaN or infinite logits


class Hypothesis(NamedTuple):
    """A finished output, back on the host."""

    tokens: list[int]
    logprob: float
    score: float
    met: list[bool]
    verdict: float | None = None
