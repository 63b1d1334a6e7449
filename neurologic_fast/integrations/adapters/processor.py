"""Constraints as a transformers LogitsProcessor, for anyone's sampling or beam loop."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ...common.tensors import tree_cat
from ...constraints.compiled import Constraints
from ...constraints.deadline import FORBIDDEN
from ...constraints.guard import Guard
from ...constraints.tracker import Position
from ...errors import InputError
from ...search.options import whole_number
from .ends import end_ids

Row = tuple[int, ...]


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
        self._guards: dict[int, Guard] = {}  # by the place of their constraints, like the next
        # The rows of the last call. One that has taken a masked token, as the idle beams of a search do, has None.
        self._seen: dict[int, dict[Row, Position | None]] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if len(input_ids) % len(self._constraints):
            raise InputError(f"{len(input_ids)} rows cannot be shared among {len(self._constraints)} constraints")
        if input_ids.shape[1] < self._prompt_length:
            raise InputError(f"prompt_length is {self._prompt_length}, but the rows have {input_ids.shape[1]} tokens")
        rows, parts = len(input_ids) // len(self._constraints), []
        for at, own in enumerate(scores.split(rows)):
            if at not in self._guards:
                self._guards[at] = Guard(self._constraints[at].__wrapped__, self._max_new_tokens, self._ends)
            guard, ids = self._guards[at], list(map(tuple, input_ids[at * rows : (at + 1) * rows].tolist()))
            self._seen[at] = {row: self._follow(guard, self._seen.get(at, {}), row) for row in dict.fromkeys(ids)}
            parts.append(self._masked(guard, ids, [self._seen[at][row] for row in ids], own))
        return tree_cat(parts)

    def _follow(self, guard: Guard, last: dict[Row, Position | None], row: Row) -> Position | None:
        """One step on from its parent, or replayed from its prompt if that is not known."""
        start = self._prompt_length
        if len(row) > start and row[:-1] in last:
            position, start = last[row[:-1]], len(row) - 1
        else:
            position = guard.start(row[:start])
        for token in row[start:]:
            position = position and (position if position.ended else guard.advance(position, token))
        return position

    def _masked(self, guard: Guard, ids: list[Row], positions: list[Position | None], scores: Tensor) -> Tensor:
        live = [row for row, position in enumerate(positions) if position and not position.ended]
        (cost, gain), which = guard.verdicts(
            [one if row in live else None for row, one in enumerate(positions)], scores, self._boost
        )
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
        stuck = minimum[:, 0] >= FORBIDDEN
        if any(stuck[live].tolist()):
            self._refuse_or_warn(ids, positions, stuck.tolist(), scores)
        if self._ends:  # so that a loop that samples has something to draw, and one with beams drops the row
            out[:, self._ends[0]].masked_fill_(stuck, max(-1e9, torch.finfo(out.dtype).min))
        return out

    def _refuse_or_warn(
        self, ids: list[Row], positions: list[Position | None], stuck: list[bool], scores: Tensor
    ) -> None:
        prompts, rows = [row[: self._prompt_length] for row in ids], list(enumerate(positions))
        helped = {prompts[row] for row, one in rows if one and (one.ended or not stuck[row]) and self._ends}
        failed = [row for row, one in rows if one and not one.ended and stuck[row]]
        hopeless = [row for row in failed if prompts[row] not in helped]
        row = (hopeless or failed)[0]
        left = (scores[row] > -torch.inf).nonzero()[:, 0].tolist()
        decode = self._constraints[0].__wrapped__.tokenizer.decode
        cause = (
            f"after {decode(ids[row][self._prompt_length :][-20:])!r}, the other logits processors "
            f"allow {len(left):,} tokens, and the constraints none of those: {[decode([t]) for t in left[:5]]}. "
            "Each is banned, or would end the text with a clause unmet"
        )
        if hopeless:
            raise InputError(f"no token is left: {cause}")
        warnings.warn(f"a row had to end: {cause}", stacklevel=4)
