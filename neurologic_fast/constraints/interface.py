"""What every kind of constraint gives the strategies and the adapters. tests/test_constraint.py has the contract."""

import abc
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.pacing import checkpoint
from .lazy.base import LazyState
from .sources.numerals import Numerals
from .vocabulary import Vocabulary

State = Any  # immutable, and never None
Likeliest = Callable[[np.ndarray], list[int]]  # the model's favourites among some token ids
FAR = 1 << 12  # a distance that is not known
BREAK = b"\xff"  # parts the strings of a JSON value. No UTF-8 holds it.


class Leeway(enum.IntEnum):
    """How far a token may count on the text after it."""

    NONE = 0
    PENDING = 1  # the text may end in a breach that more text could undo, as "cat" does before "apult"
    FORCED = 2  # it is part of a completion, which may also pass through a stop string


class Aim(enum.IntEnum):
    """What a completion has to reach."""

    CLEAN = 0  # an end that breaks no ban and no maximum
    FORMAT = 1  # and a whole format
    ALL = 2  # and all that is required


class Copying(NamedTuple):
    """Of a text that is inside a span or a quote."""

    automaton: Any  # its ``Runs``
    node: LazyState
    length: int  # the characters copied so far, white space aside


class Status(NamedTuple):
    """Of a text, if it ended here."""

    can_end: bool = True  # it breaks no ban and no maximum
    closed: bool = True  # its format is whole
    missing: int = 0  # the required phrases, words and sentences that it lacks
    has_ending: bool = True  # that of ends_with
    stopped: bool = False  # it is satisfied, and its last token has completed a stop string
    in_text: bool = True  # phrases would see what comes next, which in JSON is so only inside a string
    forced: bytes = b""  # what has to come next
    # The others only steer.
    met: bytes = b""  # 1 or 0 for each occurrence of a phrase that is required
    letters: int = 0  # the occurrences so far of required single letters, which prose mostly has by itself
    need: int = 0  # tokens that it takes to write the missing plain phrases
    guided: bool = False  # its last token has started or continued a wanted phrase
    partial: float = 0.0  # the largest share written of a required phrase
    bias: float = 0.0  # that it has earned
    prospect: float = 0.0  # the bias of a phrase under way
    spent: float = 0.0  # the larger share used of max_words, max_sentences and max_chars
    copying: tuple[Copying, ...] = ()
    numerals: tuple[Numerals, ...] = ()  # a number that comes next must be among those of each

    @property
    def satisfied(self) -> bool:
        return self.can_end and self.closed and self.has_ending and not self.missing

    @property
    def under_way(self) -> bool:
        return self.partial > 0 or self.prospect > 0

    def reaches(self, aim: Aim) -> bool:
        return self.satisfied if aim is Aim.ALL else self.can_end and (self.closed or aim is Aim.CLEAN)


class Constraint(abc.ABC):
    """It reads a text's bytes, and knows nothing of the model or of the tokens that are left."""

    vocabulary: Vocabulary

    @abc.abstractmethod
    def start(self, before: str) -> State:
        """``before`` is the prompt's last character."""

    @abc.abstractmethod
    def advance(self, state: State, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> State:
        """None if ``data`` breaks it. ``token`` is the one whose bytes those are, if there is one."""

    @abc.abstractmethod
    def status(self, state: State) -> Status: ...

    def mask(self, state: State) -> np.ndarray:
        """[vocab] bool: the tokens that have a text, and that ``advance`` takes. The caller may change it.

        Where a grammar forces the next bytes, it has only their usual token.
        """
        return self.tried(state, self.vocabulary.written.copy(), self.vocabulary.written)

    def suggest(self, state: State, thorough: bool) -> Iterable[bytes]:
        """Texts that lead towards an end. If ``thorough``, also smaller steps, and those that read badly."""
        return ()

    def distance(self, state: State, aim: Aim) -> int:
        """About how many bytes it takes to reach ``aim``."""
        return 0

    def expected(self, state: State) -> bytes:
        """What probably comes next. It is only for guesses, and may be wrong."""
        return b""

    def candidates(self, state: State, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        """The tokens that start a wanted phrase, and those that continue one."""
        return (), ()

    def blame(self, state: State, pieces: Sequence[bytes]) -> int | None:
        """If the last of a text's ``pieces`` completes something unwanted: how many before it are part of that.

        ``state`` is that before the last. The first is there only as context.
        """
        return None

    def dense(self) -> "Constraint | None":
        """The part that the tensors of a search can match as well."""
        return None

    def tried(self, state: State, mask: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
        """``mask``, in which ``advance`` itself has decided on the ``doubtful`` tokens."""
        pieces = self.vocabulary.pieces
        for token in np.flatnonzero(doubtful).tolist():
            checkpoint()
            mask[token] = self.advance(state, pieces[token], token) is not None
        return mask


def character_endings(lacking: int, thorough: bool) -> list[bytes]:
    """Suggestions for a character that lacks so many bytes."""
    middles = [bytes([byte]) * (lacking - 1) for byte in (0x80, 0x9F, 0xA0, 0xB8)]
    lasts = [bytes([byte]) for byte in range(0x80, 0xC0, 1 if thorough else 41)]
    return list(dict.fromkeys(middle + last for middle in middles for last in lasts))
