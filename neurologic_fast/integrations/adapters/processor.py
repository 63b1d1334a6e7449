"""Constraints as a transformers LogitsProcessor, for anyone's sampling or beam loop."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from ...common.tensors import tree_cat
from ...constraints.compiled import Constraints
from ...constraints.matching import BatchState
from ...constraints.spec.matcher import SpecMatcher
from ...errors import InputError
from ...plugins.spec import SpecScores
from ...search.options import whole_number
from .guard import FORBIDDEN, Guard, distinct_states, end_ids, guard_of

_KEPT = 24  # tokens of a row under a spec


class _Seen(NamedTuple):
    """The rows that share one formula, at the last call."""

    ids: Tensor
    state: BatchState
    ended: Tensor  # by an end id
    lost: Tensor  # it has taken a token that was masked, as the idle beams of a beam search do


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
        self._constraints = list(constraints) if isinstance(constraints, Sequence) else [constraints]
        if not self._constraints:
            raise InputError("the list of constraints is empty")
        self._ends, *_ = (end_ids(one, eos_token_id) for one in self._constraints)
        self._prompt_length = whole_number("prompt_length", prompt_length, 0)
        self._max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 1)
        self._boost = boost
        self._seen: dict[int, _Seen] = {}
        self._specs: dict[tuple[int, tuple[int, ...]], SpecScores] = {}  # by the constraints and the prompt's end

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if len(input_ids) % len(self._constraints):
            raise InputError(f"{len(input_ids)} rows cannot be shared among {len(self._constraints)} constraints")
        if input_ids.shape[1] < self._prompt_length:
            raise InputError(f"prompt_length is {self._prompt_length}, but the rows have {input_ids.shape[1]} tokens")
        rows, parts = len(input_ids) // len(self._constraints), []
        for at, (ids, own) in enumerate(zip(input_ids.to(scores.device).split(rows), scores.split(rows), strict=True)):
            if (spec := self._constraints[at].__wrapped__.spec) and spec.has_rules:
                parts.append(self._under_spec(at, ids.tolist(), own))
                continue
            guard = guard_of(self._constraints[at], self._ends, scores.device)
            self._seen[at] = seen = self._follow(guard, self._seen.get(at), ids.clone())
            parts.append(self._masked(guard, seen, own))
        return tree_cat(parts)

    def _under_spec(self, at: int, rows: list[list[int]], scores: Tensor) -> Tensor:
        """Whether a text can be completed is too slow to ask of every token, so only the likeliest stay."""
        out, start = scores.detach().float().cpu().numpy().copy(), self._prompt_length
        for row, ids in enumerate(rows):
            program = self._constraints[at].__wrapped__
            tail = tuple(token for token in ids[max(0, start - 4) : start] if 0 <= token < len(program.vocabulary))
            if (at, tail) not in self._specs:
                matcher = SpecMatcher(program, tail, self._max_new_tokens, self._ends)
                self._specs[at, tail] = SpecScores(matcher, _KEPT, whole=True, price=self._boost)
            out[row] = self._specs[at, tail].scores(tuple(ids[start:]), out[row])
            if self._ends and out[row].max() == -np.inf:  # it has ended, or is an idle beam
                out[row, self._ends[0]] = max(-1e9, torch.finfo(scores.dtype).min)
        return torch.from_numpy(out).to(scores)

    def _follow(self, guard: Guard, last: _Seen | None, ids: Tensor) -> _Seen:
        """One step on from each row's parent, or replayed from the prompts if one of those is not known."""
        start, parents = self._prompt_length, None
        if last and last.ids.device == ids.device and start <= last.ids.shape[1] == ids.shape[1] - 1:
            found, parents = (ids[:, None, :-1] == last.ids).all(2).max(1)
            start, parents = (ids.shape[1] - 1, parents) if found.all() else (start, None)
        if last and parents is not None:
            state, ended, lost = last.state.select(parents[None]), last.ended[parents], last.lost[parents]
        else:
            tails = torch.nn.functional.pad(ids[:, max(0, start - 4) : start], (1, 0), value=-1)
            tails, which = tails.unique(dim=0, return_inverse=True)
            known = range(len(guard.matcher.vocabulary))
            starts = [guard.matcher.start([[token for token in tail if token in known]]) for tail in tails.tolist()]
            state, ended, lost = tree_cat(starts, 1).select(which[None]), which < 0, which < 0
        for tokens in ids.T[start:]:
            match = guard.advance(state, tokens)
            ends = torch.isin(tokens, guard.ends) | match.stopped[0]
            state, ended, lost = match.state, ended | (ends & match.satisfied[0]), lost | ~match.allowed[0]
            lost |= ends & ~match.satisfied[0]
        return _Seen(ids, state, ended, lost)

    def _masked(self, guard: Guard, seen: _Seen, scores: Tensor) -> Tensor:
        remaining = self._max_new_tokens - (seen.ids.shape[1] - self._prompt_length) - 1
        states, which = distinct_states(seen.state)
        cost, gain = guard.check(states, max(0, remaining), self._boost)
        beyond = scores.shape[1] - cost.shape[1]  # a model may have more tokens than its tokenizer, or fewer
        cost = torch.nn.functional.pad(cost, (0, beyond), value=FORBIDDEN) if beyond else cost
        if gain is not None:
            scores = scores + torch.nn.functional.pad(gain, (0, beyond)).to(scores.dtype)[which]
        closed = cost > cost.amin(1, keepdim=True).clamp_(max=FORBIDDEN - 1)
        out = (
            torch.zeros_like(closed, dtype=scores.dtype)
            .masked_fill_(closed, -torch.inf)
            .index_select(0, which)
            .add_(scores)
        )
        if (out.amax(1) > -torch.inf).all():
            return out

        # Other processors have masked the best of our tokens.
        cost = cost[which].masked_fill_(scores == -torch.inf, FORBIDDEN)
        minimum = cost.amin(1, keepdim=True)
        out = scores.masked_fill((cost > minimum) | (cost >= FORBIDDEN), -torch.inf)
        stuck, idle = minimum[:, 0] >= FORBIDDEN, seen.ended | seen.lost
        if (stuck & ~idle).any():
            self._refuse_or_warn(seen, stuck, idle, scores)
        if self._ends:  # so that a loop that samples has something to draw, and one with beams drops the row
            out[:, self._ends[0]].masked_fill_(stuck, max(-1e9, torch.finfo(out.dtype).min))
        return out

    def _refuse_or_warn(self, seen: _Seen, stuck: Tensor, idle: Tensor, scores: Tensor) -> None:
        prompts = seen.ids[:, : self._prompt_length]
        helped = ((prompts[:, None] == prompts).all(2) & ~stuck & ~seen.lost).any(1) & bool(self._ends)
        hopeless = stuck & ~idle & ~helped
        row = int((hopeless if hopeless.any() else stuck & ~idle).int().argmax())
        left = (scores[row] > -torch.inf).nonzero()[:, 0].tolist()
        decode = self._constraints[0].__wrapped__.tokenizer.decode
        cause = (
            f"after {decode(seen.ids[row, self._prompt_length :][-20:])!r}, the other logits processors "
            f"allow {len(left):,} tokens, and the constraints none of those: {[decode([t]) for t in left[:5]]}. "
            "Each is banned, or would end the text with a clause unmet"
        )
        if hopeless.any():
            raise InputError(f"no token is left: {cause}")
        warnings.warn(f"a row had to end: {cause}", stacklevel=4)
