"""One text's match, a token at a time. Its state is bytes, since making tensors would cost more than the matching."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from neurologic_kernels import native
from neurologic_kernels.constants import REPEAT_BIAS

from .matching import BatchMatcher, BatchState

_ORDER = ("nodes", "carry", "earned", "credit", "seen", "progress", "met", "opening")  # the widest types first
_REMEMBERED_MASKS = 256


class Step(NamedTuple):
    """A ``Match`` of one token."""

    state: Any  # bytes, or a spec's Position
    allowed: bool
    can_end: bool
    satisfied: bool
    stopped: bool
    need: int
    partial: float
    guided: bool


class PackedMatcher:
    """For a ``matcher`` of one program, on the host."""

    def __init__(self, matcher: BatchMatcher) -> None:
        self._matcher, self._like, self._program = matcher, matcher.start([[]]), matcher.programs[0]
        self._automata, self._places, at = self._like.nodes.shape[2], dict[str, slice](), 0
        for name in _ORDER:
            self._places[name] = slice(at, at := at + getattr(self._like, name).nbytes)
        self._next: dict[bytes, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self._banned: dict[bytes, np.ndarray] = {}
        self._weights = matcher.tables.spellings.weight[0].tolist()

    def start(self, prompt: Sequence[int]) -> bytes:
        return self.pack(self._matcher.start([prompt]))

    def pack(self, state: BatchState) -> bytes:
        return b"".join(getattr(state, name).numpy().tobytes() for name in _ORDER)

    def unpack(self, state: bytes) -> BatchState:
        parts = zip(BatchState._fields, self._like, strict=True)
        return BatchState._make(
            torch.frombuffer(bytearray(state[self._places[name]]), dtype=like.dtype).view(like.shape)
            for name, like in parts
        )

    def advance(self, state: bytes, token: int, *, allow_pending: bool = False) -> Step:
        matcher = self._matcher
        if matcher.is_native:
            return Step(*native.kernels().advance_packed(matcher.native, self._automata, state, token, allow_pending))
        after, *outcome = matcher.advance(self.unpack(state), torch.tensor([[[token]]]), allow_pending=allow_pending)
        return Step._make((self.pack(after), *(part.item() for part in outcome)))

    def met(self, state: bytes) -> bytes:
        """1 for each clause that is met, and 0 for the others."""
        return state[self._places["met"]]

    def earned(self, state: bytes) -> float:
        return memoryview(state[self._places["earned"]]).cast("f")[0]

    def under_way(self, state: bytes) -> bool:
        return any(state[self._places["progress"]])

    def hopes(self, state: bytes) -> tuple[bool, float]:
        """Whether a clause is under way, and the most that a phrase with a bias would earn that is."""
        if not self.under_way(state):
            return False, 0.0
        progress, seen = (memoryview(state[self._places[name]]).cast("h") for name in ("progress", "seen"))
        weights = [
            min(weight, REPEAT_BIAS) if seen[spelling.clause] else weight
            for spelling, weight, written in zip(self._program.spellings, self._weights, progress, strict=False)
            if written
        ]
        return 0 in weights, max(weights)

    def rests(self, state: bytes, clause: int) -> Iterator[tuple[int, ...]]:
        """What is left of each of its spellings that is under way."""
        progress = zip(self._program.spellings, memoryview(state[self._places["progress"]]).cast("h"), strict=False)
        return (one.tokens[written:] for one, written in progress if written and one.clause == clause)

    def banned(self, state: bytes) -> np.ndarray:
        """[vocab] bool"""
        if (key := state[: self._places["carry"].stop]) not in self._banned:
            if len(self._banned) > _REMEMBERED_MASKS:
                self._banned.clear()
            self._banned[key] = self._matcher.banned(self.unpack(state))[0, 0].numpy()
        return self._banned[key]

    def same_match(self, state: bytes, other: bytes) -> bool:
        """Whether they allow and meet the same, though they may be steered differently."""
        return all(state[self._places[name]] == other[self._places[name]] for name in ("nodes", "carry", "seen"))

    def next_tokens(self, state: bytes) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that start a wanted phrase, and those that continue one."""
        key = state[self._places["progress"].start :]
        if key not in self._next:
            starts, continues = (part.flatten().tolist() for part in self._matcher.next_tokens(self.unpack(state)))
            spellings = zip(self._program.spellings, starts, strict=False)
            firsts = {token for one, token in spellings if token >= 0 and one.offered}
            self._next[key] = tuple(sorted(firsts)), tuple(sorted(set(continues) - {-1}))
        return self._next[key]
