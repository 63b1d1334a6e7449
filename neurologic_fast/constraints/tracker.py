"""A constraint under a limit on tokens: where a text stands, and how it could still end in time."""

import codecs
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .assembly import assemble
from .combinators import Recased
from .completion import EFFORT, FIRST_EFFORT, NOTHING, Completer, Completion, Failure
from .interface import Aim, Leeway, Likeliest, State, Status
from .program import Program

_AMPLE = 64  # tokens
_CONTENT = re.compile(rb"[\w\x80-\xff,\[{]")


@dataclass(slots=True)
class Position:
    """A text's state. Its completion is sought only if someone asks."""

    state: State
    status: Status
    length: int = 0  # tokens of the output
    ended: bool = False  # by an end id or a stop string
    previous: bytes | None = None  # what is left of the last completion that was known on the way here
    completion: Completion | None = None
    retried: bool = False  # the previous one
    sought: bool = False
    failure: Failure | None = None  # of the search for one


class Tracker:
    """For texts after ``prompt`` of at most ``max_tokens``, which the ids ``ends`` end.

    A completion leaves ``reserved`` tokens, if it can. With ``recase``, the output gets the only case that the bans
    leave. ``steers`` is that of ``assemble``.
    """

    def __init__(
        self,
        program: Program,
        prompt: Sequence[int],
        max_tokens: int,
        ends: Sequence[int],
        reserved: int = 0,
        recase: bool = False,
        steers: bool = True,
    ) -> None:
        self.program, self.max_tokens, self.ends, self._reserved = program, max_tokens, ends, reserved
        self.constraint = assemble(program, steers)
        self._pieces, self._completer = program.vocabulary.pieces, Completer(self.constraint)
        self.respell: Callable[[int], Sequence[int]] | None = None  # the output's tokens for one of the model's
        if recase and (case := program.recasing):
            self.constraint = Recased(self.constraint, case)
            self.respell = self.constraint.respell
        self._effort, self._free = EFFORT, program.unconstrained
        state = self.constraint.start(program.vocabulary.last_character(list(prompt)))
        self.first = Position(state, self.constraint.status(state))

    @functools.cached_property
    def aim(self) -> Aim:
        """The most for which the whole output has a completion. If not all fits, a format goes before the phrases."""
        first, completer = self.first, self._completer
        for aim in [Aim.ALL] if first.status.closed else [Aim.ALL, Aim.FORMAT]:
            found = completer.complete(first.state, self.room(first), aim, FIRST_EFFORT)
            if not found and self._reserved:
                found = completer.complete(first.state, self.max_tokens, aim, FIRST_EFFORT)
                self._reserved = 0 if found else self._reserved
            if found:
                # A later text needs about as much, and a search that takes far longer is going to fail.
                self._effort = EFFORT + min(completer.tried, 4 * EFFORT)
                # Where the first needed none, a text must not count on words that are glued together.
                completer.thorough = completer.rounds > 1 or not first.status.closed or self.program.traits.sparse
                first.completion, first.sought = found, True
                return aim
        return Aim.CLEAN

    def may_end(self, status: Status) -> bool:
        if status.satisfied or self.first.status.closed:
            return status.satisfied
        return status.can_end and status.closed and self.aim is Aim.FORMAT

    def room(self, position: Position) -> int:
        return self.max_tokens - position.length - self._reserved

    def advance(self, position: Position, token: int, leeway: Leeway = Leeway.NONE) -> Position | None:
        """None if the token breaks a rule, or would end the text too soon. The tokens left play no part."""
        piece, closes = self._pieces[token] if token < len(self._pieces) else b"", token in self.ends
        state, status, known = position.state, position.status, position.completion
        planned = known is not None and known.tokens[:1] == (token,)
        if piece:  # an end id may be an ordinary token, with a text
            if (state := self.constraint.advance(state, piece, token, Leeway.FORCED if planned else leeway)) is None:
                return None
            status = self.constraint.status(state)
        elif not (closes or self._free):
            return None
        elif status.guided:
            status = status._replace(guided=False)
        length = position.length + (len(self.respell(token)) if self.respell else 1)
        if length > self.max_tokens or (closes and not self.may_end(status)):
            return None
        previous = known.data if known else position.previous
        after = Position(state, status, length, closes or status.stopped, previous and previous.removeprefix(piece))
        if known and planned:
            after.completion, after.sought = Completion(after.previous or b"", known.tokens[1:]), True
        return after

    def advanced(self, position: Position, tokens: Sequence[int]) -> Position | None:
        after: Position | None = position
        for token in tokens:
            after = after and self.advance(after, token, Leeway.PENDING)
        return after

    def replay(self, tokens: Sequence[int]) -> list[Position]:
        """The first position, and one for each token up to an end or a breach."""
        positions = [self.first]
        for token in tokens:
            if positions[-1].ended or not (after := self.advance(positions[-1], token, Leeway.FORCED)):
                break
            positions.append(after)
        return positions

    def completion(self, position: Position, search: bool = True) -> Completion | None:
        """One that fits the tokens left. Without ``search``, only the last one that was known is tried again."""
        aim, state, room = self.aim, position.state, self.room(position)
        if position.sought:
            return position.completion
        if position.ended or position.status.reaches(aim):
            position.completion = NOTHING if room >= 0 or position.ended else None
        elif position.previous and not position.retried:
            position.completion = self._completer.spelled(state, [position.previous], room, aim)
            position.retried = True
        if not position.completion and search:
            position.completion = self._completer.complete(state, room, aim, self._effort)
            position.failure = None if position.completion else self._completer.failure
        position.sought = search or position.completion is not None
        return position.completion

    def shortest(self, position: Position) -> Completion | None:
        """A completion that is to be written, and so must have nothing left over from an earlier text."""
        if (known := self.completion(position)) and known.data:
            new = self._completer.complete(position.state, self.room(position), self.aim, self._effort)
            # The known one may lack the space that this text needs before it.
            position.completion = new if new and len(new.data.lstrip(b" ")) <= len(known.data) else known
        return position.completion

    def viable(self, position: Position, search: bool = True) -> bool:
        """For a loop that cannot go back. Unless phrases are missing, a token has the benefit of a doubt."""
        if self.completion(position, search):
            return True
        doubt = position.failure is Failure.GAVE_UP if position.sought else self.room(position) > _AMPLE
        return doubt and not position.status.missing

    def is_late(self, position: Position) -> bool:
        """Whether it lacks a completion only for the tokens left."""
        return not self.completion(position) and position.failure is Failure.TOO_LONG

    def blame(self, position: Position, tokens: Sequence[int]) -> int | None:
        """That of the constraint. The last of ``tokens`` would follow ``position``."""
        pieces = [self._pieces[token] if token < len(self._pieces) else b"" for token in tokens]
        try:  # no phrase is to blame for a broken character
            codecs.utf_8_decode(b"".join(pieces).lstrip(bytes(range(0x80, 0xC0))), "strict", False)
        except UnicodeDecodeError:
            return None
        return self.constraint.blame(position.state, pieces) if pieces[-1] else None

    def slack(self, position: Position) -> int:
        """The tokens left beyond those of its completion, or -1."""
        completion = self.completion(position)
        return self.room(position) - len(completion.tokens) if completion else -1

    def invents(self, completion: Completion) -> bool:
        """Whether it writes words or values of its own, and does not only close what is open."""
        ending, data = (self.program.shape.ends_with or "").encode(), completion.data
        return not ending.endswith(data) and bool(_CONTENT.search(data.removesuffix(ending)))


def likeliest_by(scores: np.ndarray, k: int = 2) -> Likeliest:
    """``scores`` is [vocab], or shorter. It takes the ids in their order."""

    def likeliest(tokens: np.ndarray) -> list[int]:
        tokens = tokens[: np.searchsorted(tokens, len(scores))]
        return (tokens[np.argpartition(-scores[tokens], k)[:k]] if len(tokens) > k else tokens).tolist()

    return likeliest
