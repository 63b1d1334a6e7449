"""The public face of matching. Shapes: R requests, H hypotheses each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.tensors import take
from ..errors import ConstraintError
from . import matching
from .compiled import Constraints
from .matching import BatchMatcher, Match


class MatchState(NamedTuple):
    """All that the matcher knows of each hypothesis, [R, H, ...]. The search's own state has a bias's accounts too."""

    nodes: Tensor
    carry: Tensor
    seen: Tensor
    met: Tensor  # [R, H, clauses] bool: those that would hold if the output ended here
    progress: Tensor
    opening: Tensor

    def select(self, hypotheses: Tensor) -> "MatchState":
        """Fork, drop or reorder: ``hypotheses`` is [R, new H]."""
        return take(self, hypotheses)


def _own(state: MatchState) -> matching.BatchState:
    return matching.BatchState(*state, earned=(unread := state.carry.float()), credit=unread)


class Matcher:
    """The compiled constraints of one or more requests, on a device."""

    def __init__(
        self,
        constraints: Constraints | Sequence[Constraints],
        device: torch.device | str = "cpu",
        *,
        backend: str = "auto",
    ) -> None:
        programs = [one.__wrapped__ for one in ([constraints] if isinstance(constraints, Constraints) else constraints)]
        if len({(program.vocabulary, program.normalization) for program in programs}) != 1:
            raise ConstraintError("a matcher needs one or more constraints with the same tokenizer and ignore_case")
        for program in programs:
            program.refuse_host_rules(
                "does not fit a Matcher, which has only tensors. Use BitmaskMatcher or ConstraintProcessor"
            )
        self._matcher = BatchMatcher.of(programs, torch.device(device), backend)

    def start(self, prompts: Sequence[Sequence[int]]) -> MatchState:
        """One hypothesis for each request. Of a prompt's token ids only the last character matters."""
        return MatchState(*self._matcher.start(prompts)[:-2])

    def guides(self, state: MatchState) -> Tensor:
        """[R, H, n]: the tokens that start or continue a wanted phrase, each once, filled up with -1."""
        return self._matcher.constraint_tokens(self._matcher.next_tokens(_own(state)))

    def banned(self, state: MatchState, tokens: Tensor | None = None) -> Tensor:
        """Which of ``tokens`` [R, H, n], or of the whole vocabulary, complete a banned phrase or break the UTF-8."""
        return self._matcher.banned(_own(state), tokens)

    def advance(self, state: MatchState, tokens: Tensor) -> Match:
        """Follow each hypothesis by each of its ``tokens`` [R, H, n]. The result has H x n hypotheses."""
        match = self._matcher.advance(_own(state), tokens.long())
        return match._replace(state=MatchState(*match.state[:-2]))  # type: ignore[arg-type]
