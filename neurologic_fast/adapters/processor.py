"""Constraints as a transformers LogitsProcessor, for anyone's sampling or beam loop."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..constraints.compiled import Constraints
from ..constraints.matching import BatchMatcher, MatchState, unstarted
from ..constraints.program import Program
from ..errors import InputError
from ..search.options import checked, whole_number
from ..tensors import tree_map

_REMEMBERED_STATES = 256


class _Verdicts(NamedTuple):
    """What each token of the vocabulary would do to one state: [vocab]."""

    allowed: Tensor
    can_end: Tensor
    satisfied: Tensor
    need: Tensor
    unstarted: Tensor  # clauses that are neither met nor under way
    guided: Tensor


class ConstraintProcessor(LogitsProcessor):
    """Masks banned tokens, holds back the end until every clause is met, and forces the rest as time runs out.

    ``constraints`` holds for every row, or is a list with one for each prompt. ``prompt_length`` is the width of
    the ids before the first new token. ``boost`` is added to the tokens of wanted phrases, to bring them in early.
    A row's state is looked up by its tokens, never by its number, so beams may be reordered at will.
    """

    def __init__(
        self,
        constraints: Constraints | Sequence[Constraints],
        *,
        prompt_length: int,
        max_new_tokens: int,
        eos_token_id: int | Sequence[int] | None = None,
        boost: float = 0.0,
    ) -> None:
        self._constraints = [constraints] if isinstance(constraints, Constraints) else list(constraints)
        if not self._constraints or not all(isinstance(one, Constraints) for one in self._constraints):
            raise InputError("constraints must be a Constraints object, or a list of them")
        self._prompt_length = whole_number("prompt_length", prompt_length, 0)
        self._max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1)
        ends = self._constraints[0].__wrapped__.tokenizer.eos_token_id if eos_token_id is None else eos_token_id
        self._ends = [] if ends is None else list(checked("eos_token_id", ends))
        self._boost = boost
        self._guard = functools.cache(lambda index, device: _Guard(self._constraints[index].__wrapped__, device))
        self._states: dict[tuple[int, ...], MatchState] = {}  # of the last call's rows

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        remaining = self._max_new_tokens - (input_ids.shape[1] - self._prompt_length) - 1
        if len(input_ids) % len(self._constraints):
            raise InputError(f"{len(input_ids)} rows cannot be shared among {len(self._constraints)} constraints")
        if input_ids.shape[1] < self._prompt_length:
            raise InputError(f"prompt_length is {self._prompt_length}, but the rows have {input_ids.shape[1]} tokens")
        states, out = {}, torch.full_like(scores, -torch.inf)
        for row, ids in enumerate(input_ids.tolist()):
            index = row * len(self._constraints) // len(input_ids)
            guard, key = self._guard(index, scores.device), (index, *ids)
            if key not in states:
                states[key] = self._state(guard.matcher, key)
            verdicts = tree_map(lambda x: x[: scores.shape[1]], guard.verdicts(states[key]))
            own = scores[row, : len(verdicts.need)]
            keep = self._keep(guard, verdicts, own, remaining)
            out[row, : len(own)] = torch.where(keep, own + self._boost * verdicts.guided, -torch.inf)
        self._states = states
        return out

    def _state(self, matcher: BatchMatcher, key: tuple[int, ...]) -> MatchState:
        """One step on from the row's parent, or replayed from the prompt if that is not known."""
        start = 1 + self._prompt_length
        known = len(key) > start and key[:-1] in self._states
        state = self._states[key[:-1]] if known else matcher.start([key[1:start]])
        for token in key[-1:] if known else key[start:]:
            if token < len(matcher.vocabulary):  # a finished row may be padded with anything
                state = matcher.advance(state, torch.tensor([[[token]]], device=state.carry.device)).state
        return state

    def _keep(self, guard: "_Guard", verdicts: _Verdicts, scores: Tensor, remaining: int) -> Tensor:
        ends = [token for token in self._ends if token < len(scores)]
        keep = verdicts.allowed & ~guard.silent[: len(scores)] & (verdicts.can_end | (remaining > 0))
        keep[ends] = verdicts.satisfied[ends]
        keep &= scores > -torch.inf
        # A loop cannot back up, so where a ban might stand between two phrases, leave a token to step round it.
        shortfall = (verdicts.need + guard.spare * verdicts.unstarted - remaining).clamp(min=0)
        late = (verdicts.need - remaining).clamp(min=0)
        cost = (late * (1 << 20) + shortfall).masked_fill(~keep, 1 << 60)
        return keep & (cost == cost.min())


class _Guard:
    """One request's matcher, with the verdicts of the states that it has met lately."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.matcher, vocabulary = BatchMatcher.of([program], device, "auto"), program.vocabulary
        self.spare = int(bool(program.ban_lists or program.negated))
        self.silent = torch.tensor(
            [not piece and not program.unconstrained for piece in vocabulary.pieces], device=device
        )
        self._tokens = torch.arange(len(vocabulary), device=device)[None, None]
        self._known: dict[bytes, _Verdicts] = {}

    def verdicts(self, state: MatchState) -> _Verdicts:
        key = b"".join(part.cpu().numpy().tobytes() for part in state)
        verdicts = self._known.pop(key, None) or self._judge(state)
        self._known[key] = verdicts
        if len(self._known) > _REMEMBERED_STATES:
            del self._known[next(iter(self._known))]
        return verdicts

    def _judge(self, state: MatchState) -> _Verdicts:
        def judged(tokens: Tensor, track: bool) -> _Verdicts:
            match = self.matcher.advance(state, tokens, track=track)
            parts = (
                match.allowed,
                match.can_end,
                match.satisfied,
                match.need,
                unstarted(match.state.met, match.partial),
                match.guided,
            )
            return _Verdicts(*(part[0].clone() for part in parts))

        # Only a constraint token can be part of a spelling, so all other tokens can skip that bookkeeping.
        verdicts, guides = judged(self._tokens, False), self.matcher.constraint_tokens(self.matcher.next_tokens(state))
        guides = guides[..., guides[0, 0] >= 0]
        if guides.numel():
            tree_map(lambda whole, part: whole.index_copy_(0, guides[0, 0], part), verdicts, judged(guides, True))
        return verdicts
