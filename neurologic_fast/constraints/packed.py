"""Plain phrases and bans, for one text. Its state is bytes, since making tensors would cost more than the matching."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from neurologic_kernels import native
from neurologic_kernels.constants import REPEAT_BIAS

from .characters import is_word
from .interface import BREAK, Aim, Constraint, Leeway, Likeliest, Status, character_endings
from .matching import BatchMatcher, BatchState
from .program import Program

_ORDER = ("nodes", "carry", "earned", "credit", "seen", "progress", "met", "opening")  # the widest types first
_REMEMBERED_MASKS = 256
_GOALS = 3  # unmet goals that get suggestions, unless those are thorough
_QUICK, _SPELLINGS = 3, 24  # of each goal: otherwise, and if they are


class Step(NamedTuple):
    """A ``Match`` of one token."""

    packed: bytes
    allowed: bool
    can_end: bool
    satisfied: bool
    stopped: bool
    need: int
    partial: float
    guided: bool


class Phrases(Constraint):
    """What ``program`` has in tensors, on the host. Unless it ``steers``, its status leaves that to a search."""

    def __init__(self, program: Program, steers: bool = True, backend: str | None = None) -> None:
        self._program, self.vocabulary, self._steers = program, program.vocabulary, steers
        self._matcher = BatchMatcher.of([program], backend=backend)
        self._like = self._matcher.start([[]])
        self._automata, self._places, at = self._like.nodes.shape[2], dict[str, slice](), 0
        for name in _ORDER:
            self._places[name] = slice(at, at := at + getattr(self._like, name).nbytes)
        self._met = slice(self._places["met"].start, self._places["met"].start + len(program.goals))
        self._weights = self._matcher.tables.spellings.weight[0].tolist()
        self._starts: dict[str, Step] = {}
        self._next: dict[bytes, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self._banned: dict[bytes, np.ndarray] = {}

    def start(self, before: str) -> Step:
        if before not in self._starts:
            self._starts[before] = self.state_of(self._matcher.start([self._spell(before.encode())]))
        return self._starts[before]

    def state_of(self, state: BatchState) -> Step:
        """For one [1, 1] in which the text could end."""
        packed = self.pack(state)
        satisfied = all(packed[self._met])
        return Step(packed, True, True, satisfied, False, 0 if satisfied else self._program.phrase_tokens, 0.0, False)

    def advance(self, state: Step, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> Step | None:
        tokens = self._spell(data) if token is None else (token,)
        if not tokens:
            return state._replace(guided=False)
        for place, one in enumerate(tokens, 1):
            state = self.step(state.packed, one, leeway > 0 or place < len(tokens))
            if not state.allowed:
                return None
        return state

    def step(self, packed: bytes, token: int, allow_pending: bool) -> Step:
        matcher = self._matcher
        if matcher.is_native:
            return Step(*native.kernels().advance_packed(matcher.native, self._automata, packed, token, allow_pending))
        after, *outcome = matcher.advance(self.unpack(packed), torch.tensor([[[token]]]), allow_pending=allow_pending)
        return Step._make((self.pack(after), *(part.item() for part in outcome)))

    def status(self, state: Step) -> Status:
        met = state.packed[self._met]
        if not self._steers:
            return Status(state.can_end, missing=met.count(0), stopped=state.stopped, guided=state.guided)
        bias, prospect = self._bias(state) if self._program.bias else (0.0, 0.0)
        return Status(
            state.can_end,
            missing=met.count(0),
            stopped=state.stopped,
            met=met,
            need=state.need,
            guided=state.guided,
            partial=state.partial,
            bias=bias,
            prospect=prospect,
        )

    def mask(self, state: Step) -> np.ndarray:
        program, written = self._program, self.vocabulary.written
        if program.negated or program.ordered > 1 or program.stops:
            match = self._matcher.advance(self.unpack(state.packed), torch.arange(len(written))[None, None])
            return match.allowed[0].numpy() & written
        if (key := state.packed[: self._places["carry"].stop]) not in self._banned:
            if len(self._banned) > _REMEMBERED_MASKS:
                self._banned.clear()
            self._banned[key] = self._matcher.banned(self.unpack(state.packed))[0, 0].numpy()
        guides = np.zeros_like(written)  # a required phrase may pass through a banned word
        guides[[token for tokens in self.candidates(state, list) for token in tokens]] = True
        return self.tried(state, written & ~self._banned[key], guides)

    def suggest(self, state: Step, thorough: bool) -> Iterable[bytes]:
        if lacking := self._field(state, "carry", "i")[0] & 3:
            yield from character_endings(lacking, thorough)
        for spelling, written in zip(self._program.spellings, self._field(state, "progress", "h"), strict=False):
            if written:
                yield b"".join(self.vocabulary.pieces[token] for token in spelling.tokens[written:])
        opens = any(state.packed[self._places["opening"]])
        unmet = [goal for goal, met in enumerate(state.packed[self._met]) if not met]
        for goal in unmet[: _GOALS * 8 if thorough else _GOALS]:
            bare, spaced = self._texts[goal]
            yield from bare[: _SPELLINGS if thorough else _QUICK * opens]
            yield from spaced[: _SPELLINGS if thorough else _QUICK]

    def distance(self, state: Step, aim: Aim) -> int:
        missing = state.packed[self._met].count(0)
        return 2 * state.need + missing if missing and aim is Aim.ALL else 0

    def candidates(self, state: Step, likeliest: Likeliest) -> tuple[tuple[int, ...], tuple[int, ...]]:
        key = state.packed[self._places["progress"].start :]
        if key not in self._next:
            following = self._matcher.next_tokens(self.unpack(state.packed))
            starts, continues = (part.flatten().tolist() for part in following)
            spellings = zip(self._program.spellings, starts, strict=False)
            firsts = {token for one, token in spellings if token >= 0 and one.offered}
            self._next[key] = tuple(sorted(firsts)), tuple(sorted(set(continues) - {-1}))
        return self._next[key]

    def blame(self, state: Step, pieces: Sequence[bytes]) -> int | None:
        """The shortest end of the text that alone holds a banned phrase, or one with a bias against it."""
        after = self.advance(state, pieces[-1])
        if after and self.status(after).bias >= self.status(state).bias:
            return None
        for at in reversed(range(1, len(pieces))):
            start = self.start(pieces[at - 1].decode(errors="replace")[-1:])
            alone = self.advance(start, b"".join(pieces[at:]), leeway=Leeway.PENDING)
            if not alone or not alone.can_end or self.status(alone).bias < 0:
                return len(pieces) - 1 - at
        return None

    def dense(self) -> "Phrases":
        return self

    def same_match(self, state: Step, other: Step) -> bool:
        """Whether they allow and meet the same, though they may be steered differently."""
        places = (self._places[name] for name in ("nodes", "carry", "seen"))
        return all(state.packed[place] == other.packed[place] for place in places)

    def pack(self, state: BatchState) -> bytes:
        return b"".join(getattr(state, name).numpy().tobytes() for name in _ORDER)

    def unpack(self, packed: bytes) -> BatchState:
        parts = zip(BatchState._fields, self._like, strict=True)
        return BatchState._make(
            torch.frombuffer(bytearray(packed[self._places[name]]), dtype=like.dtype).view(like.shape)
            for name, like in parts
        )

    def _field(self, state: Step, name: str, kind: str) -> list[int]:
        return memoryview(state.packed[self._places[name]]).cast(kind).tolist()  # type: ignore[call-overload]

    def _bias(self, state: Step) -> tuple[float, float]:
        """What it has earned, and the most that a phrase under way would."""
        earned = self._field(state, "earned", "f")[0]
        if not any(state.packed[self._places["progress"]]):
            return earned, 0.0
        progress, seen = self._field(state, "progress", "h"), self._field(state, "seen", "h")
        return earned, max(
            min(weight, REPEAT_BIAS) if seen[spelling.clause] else weight
            for spelling, weight, written in zip(self._program.spellings, self._weights, progress, strict=False)
            if written
        )

    def _spell(self, data: bytes) -> Sequence[int]:
        """The automata read only tokens. Where the tokenizer lacks a character, one of its kind stands in for it."""
        spell = self.vocabulary.spell_bytes
        if BREAK not in data and (tokens := spell(data)) is not None:
            return tokens
        mark = next((mark for mark in (b"\0", b"|", b'"') if spell(mark)), b"")  # no phrase is likely to hold it
        text = data.replace(BREAK, mark + b" ").decode(errors="surrogateescape")
        parts = ((char.encode(errors="surrogateescape"), b"x" if is_word(char) else mark) for char in text)
        return spell(b"".join(own if spell(own) else other for own, other in parts)) or ()

    @functools.cached_property
    def _texts(self) -> list[tuple[list[bytes], list[bytes]]]:
        """For each goal, those that open a word and the others, the shortest first."""
        program, texts = self._program, [(list[bytes](), list[bytes]()) for _ in self._program.goals]
        spellings = sorted(
            (one for one in program.spellings if one.clause < len(texts)), key=lambda one: len(one.tokens)
        )
        # Another case may get round a regex that is banned.
        for case in (str, str.lower, str.upper) if program.normalization.ignore_case else (str,):
            for one in spellings:
                texts[one.clause][not one.opening].append(case(self.vocabulary.decode(list(one.tokens))).encode())
        return [(list(dict.fromkeys(bare)), list(dict.fromkeys(spaced))) for bare, spaced in texts]
