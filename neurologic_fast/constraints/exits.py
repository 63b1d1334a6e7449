"""The places where a text that has run into a limit could end, or end the string that it is in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .completion import Completion
from .lazy.prose import ends_sentence
from .tracker import Position, Tracker
from .vocabulary import Vocabulary

# In nats.
_LOST = 0.12  # for each token that is taken back
_BLANK = 0.5  # for white space at the end
_LINE_END = 2.0  # the most that a mark costs where the model ended a line without one
_NAME_CUT, _PROSE_CUT = 4.0, 20.0  # to end between two words with no mark: in a short string, and in any other text
_INVENTS, _SHORTAGE = 3.0, 0.5  # if values have to follow; and for each token that those could use and lack
_SHORT, _TAIL = 12, 12  # tokens: of a name or a tag; and that show the end of a sentence


def is_sentence_end(vocabulary: Vocabulary, tokens: Sequence[int], at: int) -> bool:
    """Whether the first ``at`` tokens end with a sentence."""
    return ends_sentence(vocabulary.decode(list(tokens[max(0, at - _TAIL) : at])))


class Mark(NamedTuple):
    """The full stop, or its like, that the model would write at a place."""

    token: int
    regret: float


class Exit(NamedTuple):
    at: int  # the tokens that stay
    cost: float
    head: tuple[int, ...]  # those that follow them
    completion: Completion  # after the head
    invents: bool


class Exits:
    """``positions`` has one before each of ``tokens``. The last token is the one that did not fit, or -1."""

    def __init__(
        self, tracker: Tracker, tokens: Sequence[int], positions: Sequence[Position], marks: Sequence[Mark | None] = ()
    ) -> None:
        self._tracker, self._tokens, self._positions, self._marks = tracker, tokens, positions, marks
        self._vocabulary = tracker.program.vocabulary

    def best(self, floor: int, in_string: bool = False, invents: bool = True) -> Exit | None:
        """None lies before ``floor``, nor with ``in_string`` before the last string of JSON."""
        best, end = None, len(self._tokens) - 1
        for at in range(end, max(floor, 1) - 1, -1):
            lost = _LOST * (end - at)
            if (best and lost >= best.cost) or (in_string and not self._positions[at].status.in_text):
                break
            for cost, head in self._ways(at):
                way = self._exit(at, lost + cost, head) if not best or lost + cost < best.cost else None
                if way and (invents or not way.invents) and (not best or way.cost < best.cost):
                    best = way
        return best

    def first_free(self, places: range) -> Exit | None:
        """At the first of the ``places`` where the text could end for nothing."""
        ways = (self._exit(at, cost, head) for at in places for cost, head in self._ways(at) if not cost)
        return next((way for way in ways if way and not way.cost), None)

    def here(self) -> Exit | None:
        """At the text's end, whatever that cuts."""
        return self._exit(len(self._tokens) - 1, 0.0, (), others=b" ")

    def _ways(self, at: int) -> Iterator[tuple[float, tuple[int, ...]]]:
        """What each costs, and its head."""
        vocabulary, tokens, in_text = self._vocabulary, self._tokens, self._positions[at].status.in_text
        last, following = vocabulary.pieces[tokens[at - 1]], vocabulary.pieces[tokens[at]] if tokens[at] >= 0 else b""
        head = vocabulary.spell_bytes(following.rpartition(b",")[0]) if b"," in following else None
        if (
            head is not None
            and (after := self._tracker.advanced(self._positions[at], head))
            and not after.status.in_text
        ):
            yield 0.0, head  # the model has finished a value
        if not in_text:
            if last.endswith((b'"', b"]", b"}")):
                yield 0.0, ()
            return
        if is_sentence_end(vocabulary, tokens, at):
            yield _BLANK * last.isspace(), ()
            return
        mark = self._marks[at] if at < len(self._marks) else None
        ends_word = last[-1:].isalnum() or last[-1:] >= b"\x80"
        short = not all(one.status.in_text for one in self._positions[max(0, at - _SHORT) : at])
        if following.startswith(b"\n") or last.endswith(b"\n"):
            yield from [(min(mark.regret, _LINE_END), (mark.token,))] if mark and ends_word else []
            yield _LINE_END + ends_word, ()
        elif ends_word and following and not (following[:1].isalnum() and last[-1:].isalnum()):
            yield from [(mark.regret, (mark.token,))] if mark and not short else []
            yield _NAME_CUT if short else _PROSE_CUT, ()

    def _exit(self, at: int, cost: float, head: tuple[int, ...], others: bytes = b" ,") -> Exit | None:
        """Its completion has to close something, which letters, digits and ``others`` do not."""
        tracker, position = self._tracker, self._tracker.advanced(self._positions[at], head)
        if not position or (position.status.in_text and position.status.missing):  # no place for what is missing
            return None
        if not (completion := tracker.shortest(position)):
            return None
        if not tracker.invents(completion):
            return Exit(at, cost, head, completion, False)
        if completion.data[0] > 0x7F or chr(completion.data[0]).isalnum() or completion.data[:1] in others:
            return None
        wanted = min(2 * (len(completion.tokens) - 3), tracker.max_tokens // 3)
        shortage = max(0, wanted - tracker.slack(position))
        return Exit(at, cost + _INVENTS + _SHORTAGE * shortage, head, completion, True)
