"""A spec's mask for a loop whose scores are not known, and that cannot back up."""

from collections.abc import Sequence

import numpy as np

from ...common import limits
from ...constraints.lazy.tokens import TokenTrie
from ...constraints.packed import Step
from ...constraints.program import Program
from ...constraints.spec.budget import Budget
from ...constraints.spec.masks import Masks
from ...constraints.spec.matcher import Position, SpecMatcher
from ...errors import InputError

_MARGIN = 6  # tokens by which one token can lengthen the way to an end, besides a phrase that it undoes


class SpecBitmask:
    """It allows every token that breaks no rule, but close to a limit only those of the plan."""

    def __init__(self, program: Program, prompt: Sequence[int], maximum: int | None, ends: Sequence[int]) -> None:
        spec = program.spec
        assert spec
        wants = program.clauses or any(count.minimum and not count.raw for count in spec.counts)
        if (spec.format and wants) or program.negated or program.in_order > 1:
            raise InputError(
                "a bitmask cannot look ahead, so it does not take a format together with anything that is required, "
                "nor a Regex, a count or a format together with Not or ordered. Use ConstraintProcessor"
            )
        self._matcher = SpecMatcher(program, prompt, maximum or limits.NEW_TOKENS, ends)
        self._masks, self._budget, self.first = Masks(self._matcher), Budget(self._matcher), self._matcher.first
        self._trie, self._first = (
            TokenTrie.of(program.vocabulary),
            len(self.first.plan.tokens) if self.first.plan else 0,
        )
        endings = (program.vocabulary.holding(stop.encode()[-1:]) for stop in program.stops)
        self._stopping = sorted({token for tokens in endings for token in tokens})

    def advance(self, position: Position, token: int) -> Step:
        self._matcher.plan(position)  # its next token may pass through a ban
        step = self._matcher.advance(position, token)
        return step._replace(satisfied=self.satisfied(step.state))

    def satisfied(self, position: Position) -> bool:
        return self._matcher.reader.can_end(position.state) and all(self._matcher.reader.kept(position.state))

    def allowed(self, position: Position) -> np.ndarray:
        """[vocab] bool"""
        matcher, plan = self._matcher, self._matcher.plan(position)
        allowed = self._masks.legal(position)
        # A token can open a part of a format that is as long as the shortest whole.
        margin = _MARGIN + max(self._first, len(plan.tokens) if plan else 0)
        if plan and (self._budget.slack(position) <= margin or (plan.tokens and self._budget.tight(position))):
            allowed[:] = False
        doubtful = (
            self._trie.partial | self._trie.ends_sentence if matcher.spec.shape.max_sentences else self._trie.partial
        )
        for token in {*np.flatnonzero(allowed & doubtful).tolist(), *(t for t in self._stopping if allowed[t])}:
            step = matcher.advance(position, token)
            allowed[token] = step.allowed and matcher.viable(step.state)
        for token in (*matcher.ends, *(plan.tokens[:1] if plan else ())):
            allowed[token : token + 1] = matcher.advance(position, token).allowed
        if not allowed.any():  # nothing is known to keep every rule, and a loop needs a token to draw
            allowed = self._masks.legal(position)
            allowed[list(matcher.ends[:1])] |= not allowed.any()
        return allowed
