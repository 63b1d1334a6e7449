"""One sequence's constraints behind the calls that serving engines make for grammars, with xgrammar's bitmask.

Token t is allowed if bit t % 32 of word t // 32 is set.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...constraints.compiled import Constraints
from ...constraints.deadline import FORBIDDEN
from ...constraints.guard import Guard
from ...constraints.tracker import Position
from ...errors import InputError
from ...search.options import whole_number
from .ends import end_ids

_REMEMBERED = 4096


class _Step(NamedTuple):
    position: Position
    before: "_Step | None" = None


class BitmaskMatcher:
    """``prompt`` is token ids, of which only the last character matters.

    With ``max_new_tokens``, the masks force the missing phrases as the tokens run out. Without it, they only hold back
    the end ids. A bias has no place in a mask, and is refused.
    """

    def __init__(
        self,
        constraints: Constraints,
        prompt: Sequence[int] = (),
        *,
        max_new_tokens: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        ends, program = end_ids(constraints, eos_token_id), constraints.__wrapped__
        if program.traits.biased:
            raise InputError("a bitmask cannot hold a bias. Use ConstraintProcessor")
        self._maximum = None if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, 1)
        self._tokens = range(len(program.vocabulary))
        self._guard = Guard(program, self._maximum, ends)
        self._masks = program.derived.setdefault((BitmaskMatcher, ends), OrderedDict())
        self._first = self._step = _Step(self._guard.start(list(map(int, prompt))))

    def fill_next_token_bitmask(self, bitmask: Tensor, index: int = 0) -> bool:
        """Write row ``index`` of the caller's int32 ``bitmask`` on the CPU. Returns True: it has to be applied."""
        if not isinstance(bitmask, Tensor) or bitmask.dtype != torch.int32 or not bitmask.is_cpu:
            raise InputError("the bitmask must be an int32 tensor on the CPU, of [rows, ceil(vocabulary / 32)]")
        rows = np.atleast_2d(bitmask.numpy())
        if not 0 <= index < len(rows):
            raise InputError(f"index is {index}, but the bitmask has {len(rows)} rows")
        if self.is_terminated():
            raise InputError("the sequence has ended. Call rollback() or reset()")
        words = self._words()
        rows[index, : len(words)], rows[index, len(words) :] = words[: rows.shape[1]], 0
        return True

    def _words(self) -> np.ndarray:
        key = self._guard.key(self._step.position)
        if key is None or (words := self._masks.get(key)) is None:
            cost = self._guard.verdicts([self._step.position])[0].cost[0]
            words = self._masks[key] = _packed_bits((cost <= min(int(cost.min()), FORBIDDEN - 1)).numpy())
            if len(self._masks) > _REMEMBERED:
                self._masks.popitem(last=False)
        return words

    def accept_token(self, token_id: int) -> bool:
        """False, and no change, for a token that breaks a constraint, or an end id that leaves a clause unmet."""
        if self.is_terminated() or int(token_id) not in self._tokens:
            return False
        if after := self._guard.advance(self._step.position, int(token_id)):
            self._step = _Step(after, self._step)
        return after is not None

    def rollback(self, num_tokens: int = 1) -> None:
        if whole_number("num_tokens", num_tokens, 0) > (length := self._step.position.length):
            raise InputError(f"cannot roll back {num_tokens} tokens: only {length} were accepted")
        for _ in range(num_tokens):
            self._step = self._step.before or self._first

    def fork(self) -> "BitmaskMatcher":
        return copy.copy(self)

    def reset(self) -> None:
        self._step = self._first

    def is_terminated(self) -> bool:
        """By an end id, a stop string or ``max_new_tokens``."""
        return self._step.position.ended or self._step.position.length == self._maximum

    def is_satisfied(self) -> bool:
        """Whether the text would meet every clause if it ended here."""
        return self._step.position.status.satisfied


def _packed_bits(allowed: np.ndarray) -> np.ndarray:
    bits = np.packbits(allowed, bitorder="little")
    return np.pad(bits, (0, -len(bits) % 4)).view("<i4")


def apply_token_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Set the ``logits`` [..., vocab] of the tokens that are not allowed to -inf, in place, on any device."""
    bits = bitmask.to(logits.device)[..., None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
    closed = (bits & 1 == 0).flatten(-2).view(*logits.shape[:-1], -1)
    logits.masked_fill_(
        torch.nn.functional.pad(closed, (0, logits.shape[-1] - closed.shape[-1]), value=True), -torch.inf
    )
