"""Hold a draft, which was written without constraints, against them."""

import torch

from ..constraints.matching import BatchMatcher
from ..constraints.program import Program

_BACK_UP = 6  # tokens before a banned phrase's last, so that the search has other ways to go


class Audit:
    """It keeps its work, since a stream asks about ever longer starts of one text."""

    def __init__(self, program: Program, prompt: list[int]) -> None:
        self._program, self._prompt, self._matcher = program, prompt, BatchMatcher.of([program])
        self._restart()

    def obeys(self, tokens: list[int]) -> bool:
        self._follow(tokens)
        # A positive bias is reason to search, whatever the draft holds.
        indifferent = not self._state.earned and all(weight < 0 for weight in self._program.bias.values())
        return self._tokens == tokens and self._satisfied and indifferent

    def kept(self, tokens: list[int]) -> int:
        """How many tokens stay, whatever follows them. A search can go on from there as from a prompt."""
        if self._program.clauses or self._program.bias:
            return 0
        self._follow(tokens)
        return max(cut for cut in self._cuts if cut <= max(0, len(self._tokens) - _BACK_UP))

    def _restart(self) -> None:
        self._state = self._matcher.start([self._prompt])
        self._tokens: list[int] = []  # up to the first that breaks a constraint for good
        self._cuts = [0]  # where no phrase is under way
        self._satisfied = False

    def _follow(self, tokens: list[int]) -> None:
        if tokens[: len(self._tokens)] != self._tokens:
            self._restart()
        for token in tokens[len(self._tokens) :]:
            match = self._matcher.advance(self._state, torch.tensor([[[token]]]), track=False, allow_pending=True)
            if not match.allowed:
                return
            state, self._satisfied = match.state, bool(match.satisfied)
            self._state, self._tokens = state, [*self._tokens, token]
            if not self._program.automaton and not state.carry:
                fresh = self._matcher.start([self._prompt[-4:] + self._tokens[-4:]])
                self._cuts += [len(self._tokens)] * torch.equal(fresh.nodes, state.nodes)
