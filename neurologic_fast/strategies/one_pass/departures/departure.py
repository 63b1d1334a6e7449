"""One place where the model would leave a source, and what it would have written from there."""

import bisect
import itertools
import json
import math
import re
from collections.abc import Callable, Sequence

from torch import Tensor

from ....constraints.exits import is_sentence_end
from ....constraints.formats.json_scanner import escaped
from ....constraints.interface import Copying, Leeway, Status
from ....constraints.tracker import Tracker
from ....engine.calls import Calls, Extend
from ....search.task import Task
from ..ranking import Ranked
from ..text import Text

_REACH, _LOOKAHEAD = 64, 80  # tokens: that can be taken back, and that the model may write on
_SPARE, _SHARE = 320, 2  # tokens of all lookaheads: so many, and so many more for each of the text
_STRING = re.compile(rb'((?:[^"\\]|\\.)*)(")?', re.DOTALL)


class Surroundings:
    """What all the departures of one text share."""

    def __init__(
        self, task: Task, tracker: Tracker, blocked: Tensor, extend: Callable[[tuple[int, ...]], Extend]
    ) -> None:
        self.task, self.tracker, self.blocked, self.extend = task, tracker, blocked, extend
        self.vocabulary, self.in_json = task.program.vocabulary, bool(task.program.host and task.program.host.json)
        self.looked = 0  # tokens of lookahead so far
        self._choices: dict[int, tuple[int, dict[int, float]]] = {}  # by a text's length: its hash, and the regrets

    def note(self, ranking: Ranked) -> None:
        tokens = ranking.text.tokens
        if not ranking.text.forced:
            self._choices[len(tokens)] = hash(tokens), {one.token: one.regret for one in ranking.choices}

    def choices(self, tokens: tuple[int, ...]) -> dict[int, float]:
        """The regrets of the likely and legal tokens after those, if the main row has been there."""
        known, regrets = self._choices.get(len(tokens), (None, {}))
        return regrets if known == hash(tokens) else {}

    def is_blank(self, token: int) -> bool:
        return self.vocabulary.decode([token]).isspace()

    def spelled(self, head: bytes, text: str) -> tuple[int, ...]:
        """``text`` is what the caller would read, and so may need escapes."""
        return self.vocabulary.spell_bytes(head + (escaped(text.encode()) if self.in_json else text.encode())) or ()

    def fits(self, text: Text, tokens: Sequence[int]) -> bool:
        after = self.tracker.advanced(text.position, tokens)
        return bool(tokens and after and self.tracker.completion(after))

    def ended(self, text: Text, tokens: Sequence[int]) -> Text | None:
        """With ``tokens``, and then the end of the text or of its string, if that is legal."""
        ends = self.vocabulary.starting(b'"') if self.in_json else self.tracker.ends[:1]
        end = self.vocabulary.spell_bytes(b'"') if self.in_json else ends
        too_short = not self.in_json and len(text.tokens) + len(tokens) < self.task.options.min_new_tokens
        if not end or too_short or not self.tracker.advanced(text.position, (*tokens, *end)):
            return None
        return text._replace(forced=(*text.forcing(tokens).forced, ends))

    def sentence_start(self, main: Text, at: int, settled: int) -> int:
        """Of the one with the token at ``at``. A quote is part of its sentence, and so are the lines after a colon."""
        tokens, pieces, floor = main.tokens, self.vocabulary.pieces, max(settled, len(main.tokens) - _REACH)
        for place in range(at, floor, -1):
            last, status = pieces[tokens[place - 1]], main.choices[place - 1].status
            if self.in_json and not (place > 1 and main.choices[place - 2].status.in_text):
                return place
            if last[-1:].isalnum() or status.copying:
                continue
            if b"\n" in last and not re.search(r"[:,]\W*\Z", self.vocabulary.decode(list(tokens[:place][-4:]))):
                return place
            is_parted = place < len(tokens) and pieces[tokens[place]][:1] == b" "
            if (is_parted or last[-1:] >= b"\x80") and is_sentence_end(self.vocabulary, tokens, place):
                return place
        return min(at, floor)


class Departure:
    """``data`` has the bytes of the text from its token ``first`` on, of the refused token, and of any lookahead."""

    @classmethod
    def of(cls, around: Surroundings, main: Text, token: int, settled: int) -> "Departure | None":
        """None unless the bytes of ``token`` are refused, or it is an end id."""
        own = cls(around, main, token, settled)
        is_end = token in around.tracker.ends and own.refused == len(own.data)
        return own if is_end or own.offset(len(main.tokens)) <= own.refused < len(own.data) else None

    def __init__(self, around: Surroundings, main: Text, token: int, settled: int) -> None:
        self._around, self.main, self.tokens = around, main, (*main.tokens, token)
        self.first, constraint = max(settled, len(main.tokens) - _REACH), around.tracker.constraint
        pieces = [around.vocabulary.pieces[one] for one in self.tokens[self.first :]]
        self._offsets, self.data = list(itertools.accumulate(map(len, pieces[:-1]), initial=0)), b"".join(pieces)
        state = main.positions[self.first].state
        self.statuses: list[Status] = [constraint.status(state)]  # before each byte, up to the one that is refused
        for byte in self.data:
            if (state := constraint.advance(state, bytes([byte]), None, Leeway.PENDING)) is None:
                break
            self.statuses.append(constraint.status(state))
        self.refused = len(self.statuses) - 1
        self.rest = self.data[self.refused :]

    def offset(self, place: int) -> int:
        """Of the token at that place in the text."""
        return self._offsets[place - self.first]

    def token_at(self, offset: int) -> tuple[int, bytes]:
        """The place in the text of the token with that byte, and its bytes before it."""
        token = bisect.bisect_right(self._offsets, offset) - 1
        return self.first + token, self.data[self._offsets[token] : offset]

    def start_of(self, copying: Copying) -> int | None:
        """The first byte of the span or the quote, if that is in reach."""
        for at in reversed(range(len(self.statuses))):
            if not any(one.automaton is copying.automaton and one.length for one in self.statuses[at].copying):
                while at and b"\x80" <= self.data[at : at + 1] < b"\xc0":
                    at -= 1
                return at
        return None

    def lookahead(self, start: int, is_enough: Callable[[str], object]) -> Calls[tuple[str, bool]]:
        """The text that the model would write from the byte ``start`` on, and whether it or its string ends there."""
        around, stops = self._around, self._around.task.program.stops
        last = min(len(self.main.tokens) + _LOOKAHEAD, around.task.options.max_new_tokens)
        maximum = _SPARE + _SHARE * len(self.main.tokens)
        while True:
            text, ended = (
                _string(self.data[start:]) if around.in_json else (self.data[start:].decode(errors="ignore"), False)
            )
            text, stop, _ = text.partition(next((stop for stop in stops if stop in text), "\0"))
            ended = ended or bool(stop) or self.tokens[-1] in around.tracker.ends
            if ended or is_enough(text) or len(self.tokens) >= last or around.looked > maximum:
                return text, ended
            logits = yield around.extend(self.tokens)
            around.looked += 1
            self.tokens += (int(logits[0].masked_fill(around.blocked, -math.inf).argmax()),)
            self.data += around.vocabulary.pieces[self.tokens[-1]] if self.tokens[-1] < len(around.vocabulary) else b""

    def with_null(self, start: int) -> Text | None:
        """In place of the value of JSON that begins at the byte ``start``."""
        at, _ = self.token_at(start - (self.data[start - 1 : start] == b" "))
        text, tokens = self.main.until(at), self._around.spelled(self.data[self.offset(at) : start], "null")
        after = self._around.tracker.advanced(text.position, tokens)
        return text.forcing(tokens) if after and not after.status.in_text and self._around.fits(text, tokens) else None


def _string(data: bytes) -> tuple[str, bool]:
    """The value of a string of JSON after its opening quote, and whether it has ended."""
    found = _STRING.match(data)
    assert found
    text = found[1].decode(errors="ignore")
    try:
        return json.loads(f'"{text}"', strict=False).encode(errors="ignore").decode(), bool(found[2])
    except ValueError:
        return text, bool(found[2])
