"""The tokens that a decoding loop may take if it cannot go back: the back end of the processor and the bitmask."""

import re
import weakref
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..common import limits
from .completion import NOTHING
from .deadline import FORBIDDEN, LATE, Verdicts, deadline_of
from .interface import Leeway
from .packed import Phrases
from .program import Program
from .tracker import Position, Tracker, likeliest_by
from .vocabulary import Vocabulary

_ALONE, _LIKELIEST = 48, 8  # legal tokens that are few enough to try each; and the best that always are
_SOUGHT = 64  # groups of tokens for which a new completion is sought
_WIDE = "é中😀".encode()
_BIASED = 256  # the best tokens whose bias is worked out
_MARGIN, _NEAR = 4, 24  # tokens: by which a token's completion can outgrow that of its like; and that one can add
_MARKS = re.compile(rb"[^\"\\{}\[\](),:.!?\n]+")
_shapes: "weakref.WeakKeyDictionary[Vocabulary, np.ndarray]" = weakref.WeakKeyDictionary()


class Guard:
    """Without ``max_tokens`` it forces nothing."""

    def __init__(self, program: Program, max_tokens: int | None, ends: Sequence[int]) -> None:
        self._program, self._ends, self._max_tokens, self._traits = program, ends, max_tokens, program.traits
        # It aims to be done a token early, since the last may be a forced end id.
        self._tracker = Tracker(program, [], max_tokens or limits.NEW_TOKENS, ends, reserved=1)
        # More tokens than these change no mask.
        self._ample = sum(2 * len(one.tokens) + 4 for one in program.spellings) + program.tokens_needed + 8

    def start(self, prompt: Sequence[int]) -> Position:
        """The prompt may be padded with anything."""
        vocabulary, constraint = self._program.vocabulary, self._tracker.constraint
        state = constraint.start(vocabulary.last_character([one for one in prompt[-4:] if 0 <= one < len(vocabulary)]))
        return Position(state, constraint.status(state))

    def advance(self, position: Position, token: int) -> Position | None:
        """None for a token that breaks a constraint, or that ends the text too soon."""
        pieces = self._program.vocabulary.pieces
        if 0 <= token < len(pieces) and not pieces[token] and token not in self._ends:  # such as a forced start id
            return Position(position.state, position.status, position.length + 1)
        after = self._tracker.advance(position, token) if token >= 0 else None
        if after is None and self._program.host and self._tracker.completion(position):
            return self._tracker.advance(position, token)  # the first token of a completion has more leeway
        return after

    def key(self, position: Position) -> Hashable:
        """Positions with the same key have the same costs, after any prompt."""
        if self._program.host:
            return None
        remaining = self._remaining(position)
        return position.state.packed, None if remaining is None or remaining > self._ample else remaining

    def verdicts(
        self, rows: Sequence[Position | None], scores: Tensor | None = None, boost: float = 0.0
    ) -> tuple[Verdicts, Tensor]:
        """Those of the distinct ``rows``, which have one length, and [rows] which each has. None allows no token.

        They are on the device of the ``scores`` [rows, any].
        """
        device, size = torch.device("cpu") if scores is None else scores.device, len(self._program.vocabulary)
        keys = [one and (self.key(one) or id(one)) for one in rows]
        distinct = {key: at for at, key in enumerate(keys) if key}
        live = [one for at in distinct.values() if (one := rows[at])]
        if not live:
            cost, gain = torch.zeros(0, size, dtype=torch.int32, device=device), None
        elif isinstance(phrases := self._tracker.constraint, Phrases):
            deadline = deadline_of(self._program, tuple(self._ends), device)
            cost, gain = deadline.check(
                [phrases.unpack(one.state.packed) for one in live], self._remaining(live[0]), boost
            )
        else:
            own = [
                None if scores is None else scores[at, :size].detach().float().cpu().numpy() for at in distinct.values()
            ]
            cost, gain = torch.from_numpy(np.stack(list(map(self._costs, live, own)))).to(device), None
            if boost or self._traits.biased:
                gain = torch.from_numpy(
                    np.stack([self._gains(*pair, boost) for pair in zip(live, own, strict=True)])
                ).to(device)
        if None in keys:
            cost = torch.nn.functional.pad(cost, (0, 0, 0, 1), value=FORBIDDEN)
            gain = gain if gain is None else torch.nn.functional.pad(gain, (0, 0, 0, 1))
        places = {key: place for place, key in enumerate([*distinct, None])}
        return Verdicts(cost, gain), torch.tensor([places[key] for key in keys], device=device)

    def _remaining(self, position: Position) -> int | None:
        return None if self._max_tokens is None else max(0, self._max_tokens - position.length - 1)

    def _costs(self, position: Position, scores: np.ndarray | None) -> np.ndarray:
        """[vocab]: 0 for the tokens after which the text can still be completed, as far as is known."""
        tracker, program, status = self._tracker, self._program, position.status
        legal, completion = tracker.constraint.mask(position.state), tracker.completion(position)
        ends = [token for token in self._ends if token < len(legal)]
        legal[ends] = [tracker.advance(position, token) is not None for token in ends]
        cost = np.where(legal, 0, FORBIDDEN).astype(np.int32)
        margin = _MARGIN + (program.phrase_tokens if program.negated else 0)
        near = tracker.slack(position) < margin + _NEAR + 2 * len((tracker.first.completion or NOTHING).tokens)
        if not tracker.viable(position):
            return cost + LATE * legal
        if near or status.missing or not status.has_ending or self._traits.dead_ends:
            tokens = np.flatnonzero(legal)
            wide = tracker.constraint.advance(position.state, _WIDE) is not None
            for at, group in enumerate(_groups(program.vocabulary, tokens, wide, scores)):
                cost[group] = LATE * (
                    not self._is_safe(position, int(group[0]), margin * (len(group) > 1), at < _SOUGHT)
                )
            for token in [*ends, *([] if scores is None else likeliest_by(scores, _LIKELIEST)(tokens))]:
                cost[token] = LATE * (not self._is_safe(position, token, 0, True)) if legal[token] else FORBIDDEN
        if completion and completion.tokens:
            cost[completion.tokens[0]] = 0
        return cost

    def _is_safe(self, position: Position, token: int, margin: int, search: bool) -> bool:
        tracker = self._tracker
        if not (after := tracker.advance(position, token)):
            return False
        if after.ended or tracker.room(after) < 0:  # the token that was kept in reserve must not undo a whole text
            return after.status.reaches(tracker.aim)
        if not tracker.viable(after, search):
            return False
        return not after.completion or tracker.slack(after) >= margin

    def _gains(self, position: Position, scores: np.ndarray | None, boost: float) -> np.ndarray:
        """[vocab]: the bias and the boost of the wanted tokens, and of the likeliest."""
        assert scores is not None
        gains, status = np.zeros(len(self._program.vocabulary), np.float32), position.status
        starts, continues = self._tracker.constraint.candidates(position.state, likeliest_by(scores))
        for token in {*starts, *continues, *likeliest_by(scores, _BIASED)(np.arange(len(scores)))}:
            if after := self._tracker.advance(position, token, Leeway.PENDING):
                gains[token] = after.status.bias - status.bias + boost * after.status.guided
        return gains


def _groups(vocabulary: Vocabulary, tokens: np.ndarray, wide: bool, scores: np.ndarray | None) -> list[np.ndarray]:
    """Tokens that begin alike and have the same marks mostly leave a text the same way to its end.

    The likeliest group comes first. Unless the text is ``wide`` open, each part of a character stands alone.
    """
    groups = list(tokens[:, None])
    if len(tokens) > _ALONE:
        if vocabulary not in _shapes:
            numbers: dict[bytes, int] = {}
            _shapes[vocabulary] = np.array([numbers.setdefault(_shape(one), len(numbers)) for one in vocabulary.pieces])
        shapes = _shapes[vocabulary][tokens]
        shapes = shapes if wide else np.where(vocabulary.matching("\ufffd")[tokens], -1 - tokens, shapes)
        order = shapes.argsort(kind="stable")
        groups = np.split(tokens[order], np.flatnonzero(np.diff(shapes[order])) + 1)
    if scores is None:  # tokenizers list the commonest first
        return sorted(groups, key=lambda group: group[0])
    return sorted(groups, key=lambda group: -scores[group[group < len(scores)]].max(initial=-np.inf))


def _shape(piece: bytes) -> bytes:
    first = piece[:1]
    kind = b"a" if first.isalpha() or not first.isascii() else b"0" if first.isdigit() else first
    if kind not in b'a0 "\\{}[](),:.!?\n-':
        kind = b"\t" if first.decode().isspace() else b"+"  # any white space ends a word
    return kind + _MARKS.sub(lambda run: b"a" if run[0].strip() else b" ", piece[1:])[:4]
