"""One text's match, a token at a time. Its state is bytes, since making tensors would cost more than the matching."""

from typing import NamedTuple

import torch

from neurologic_kernels import native

from .matching import BatchMatcher, MatchState

_ORDER = ("nodes", "carry", "earned", "credit", "seen", "progress", "met", "opening")  # the widest types first


class Step(NamedTuple):
    """A ``Match`` of one token."""

    state: bytes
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
        self._matcher, self._like = matcher, matcher.start([[]])
        self._automata = self._like.nodes.shape[2]

    def pack(self, state: MatchState) -> bytes:
        return b"".join(getattr(state, name).numpy().tobytes() for name in _ORDER)

    def unpack(self, state: bytes) -> MatchState:
        buffer, parts, at = bytearray(state), {}, 0
        for name in _ORDER:
            like = getattr(self._like, name)
            parts[name] = torch.frombuffer(buffer, dtype=like.dtype, count=like.numel(), offset=at).view(like.shape)
            at += like.nbytes
        return MatchState(**parts)

    def advance(self, state: bytes, token: int) -> Step:
        if self._matcher.is_native:
            return Step(*native.kernels().advance_packed(self._matcher.native, self._automata, state, token))
        after, *outcome = self._matcher.advance(self.unpack(state), torch.tensor([[[token]]]))
        return Step._make((self.pack(after), *(part.item() for part in outcome)))
