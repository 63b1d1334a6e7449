"""Where the model's next token would leave a source.

The next best token would only hide that: it makes a quote go on from the wrong place, and gives a wrong number of the
source's for an invented one. So the text goes back to where the quote or the number began.
"""

import bisect
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...constraints.formats.json_scanner import escaped
from ...constraints.interface import Copying, Leeway, Status
from ...constraints.lazy.base import DEAD
from ...constraints.sources.nearest import nearest_runs
from ...constraints.sources.numerals import NUMBER
from ...constraints.tracker import Tracker
from ...engine.calls import Calls, Extend
from ...search.task import Task
from .ranking import Ranked
from .recital import Recitals
from .text import Text, report

_REACH = 48  # tokens: of a span or a quote that can be taken back, and of the lookahead
_ALIKE = 0.6  # the likeness below which a quote is not meant as one of that run
_NEW_SENTENCES = 2  # that are begun at one place to get round a number
_STRING = re.compile(rb'((?:[^"\\]|\\.)*)(")?', re.DOTALL)
_OPENS_QUOTE = r"[“”„«「『‘\\]|(^|\W)'"
_OPENS_NUMBER = (
    r"(?i)^[\s$€£(~+-]*(\d|$)|^\s*(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|"
    r"(thir|four|fif|six|seven|eigh|nine)teen|(twen|thir|for|fif|six|seven|eigh|nine)ty)$"
)


class _Trail(NamedTuple):
    """The end of a text and the refused token, read by the byte."""

    first: int  # the text's token with which it begins
    starts: list[int]  # of each token in ``data``
    data: bytes
    statuses: list[Status]  # before each byte, up to the one that is refused

    @property
    def refused(self) -> int:
        return len(self.statuses) - 1

    def token_at(self, at: int) -> tuple[int, bytes]:
        """The place in the text of the token that has the byte ``at``, and its bytes before that."""
        token = bisect.bisect_right(self.starts, at) - 1
        return self.first + token, self.data[self.starts[token] : at]


class Departures:
    """It changes nothing among the ``settled`` tokens. ``blocked`` [vocab] is never written."""

    def __init__(self, task: Task, tracker: Tracker, blocked: Tensor, recitals: Recitals) -> None:
        self._task, self._tracker, self._blocked, self._recitals = task, tracker, blocked, recitals
        self._vocabulary, self._traits = task.program.vocabulary, task.program.traits
        self._in_json = bool(task.program.host and task.program.host.json)
        self._looked_from: set[bytes] = set()  # the texts before the spans and quotes that have had their lookahead
        self._avoided: dict[tuple[int, ...], frozenset[int]] = {}
        self._failures = Counter[tuple[int, ...]]()  # the numbers refused in the sentence after each of those texts

    def hold(self, main: Text) -> int:
        """How many tokens it would not take back."""
        end = len(main.tokens)
        if self._traits.copies and main.status.copying:
            inside = sum(1 for _ in itertools.takewhile(lambda one: one.status.copying, reversed(main.choices)))
            end = max(0, end - inside - 1) if inside < _REACH else end
        return min(end, self._recitals.sentence_start(main, len(main.tokens))) if main.status.numerals else end

    def mended(self, ranking: Ranked, settled: int, extend: Callable[[tuple[int, ...]], Extend]) -> Calls[Text | None]:
        """None if the refusal is not a source's doing. If it has called the model, it gives a text."""
        main, first = ranking.text, ranking.first
        applies = (self._traits.copies or self._traits.checks_numbers) and ranking.refused and not main.guarded
        if not applies or first in main.avoided or not (trail := self._trail(main, first, settled)):
            return None
        for copying in trail.statuses[-1].copying:
            if self._leaves(copying, trail.data[trail.refused :]):
                return (yield from self._recopied(main, first, trail, copying, extend))
        return self._without_number(main, first, trail, settled)

    def _trail(self, main: Text, token: int, settled: int) -> _Trail | None:
        first, constraint = max(settled, len(main.tokens) - _REACH), self._tracker.constraint
        pieces = [self._vocabulary.pieces[one] for one in (*main.tokens[first:], token)]
        starts, data = list(itertools.accumulate(map(len, pieces[:-1]), initial=0)), b"".join(pieces)
        state = main.positions[first].state
        statuses = [constraint.status(state)]
        for byte in data:
            if (state := constraint.advance(state, bytes([byte]), None, Leeway.PENDING)) is None:
                break
            statuses.append(constraint.status(state))
        is_refused = starts[-1] < len(statuses) <= len(data) or (state is not None and token in self._tracker.ends)
        return _Trail(first, starts, data, statuses) if is_refused else None

    def _leaves(self, copying: Copying, rest: bytes) -> bool:
        if not rest or (self._in_json and rest.startswith(b'"')):
            return bool(copying.node.at_end or not copying.length)
        return copying.automaton.walk(copying.node, rest.decode(errors="replace"))[1] >= DEAD

    def _recopied(
        self, main: Text, token: int, trail: _Trail, copying: Copying, extend: Callable[[tuple[int, ...]], Extend]
    ) -> Calls[Text | None]:
        """The model writes on to the end of what it means to copy, and the closest run of the source replaces that."""
        closers, start = copying.automaton.closers(copying.node), _start_of_run(trail, copying)
        before = b"".join(self._vocabulary.pieces[one] for one in main.tokens[: trail.first]) + trail.data[:start]
        if start is None or before in self._looked_from:
            ends = not closers and not any(map(str.isalnum, trail.data[trail.refused :].decode(errors="ignore")))
            return self._ended(main, ()) if ends else None
        self._looked_from.add(before)
        meant = yield from self._lookahead((*main.tokens, token), trail.data[start:], closers, extend)
        at, head = trail.token_at(start)
        for run in self._runs(copying, meant, bool(closers)):
            tokens = self._vocabulary.spell_bytes(head + (escaped(run) if self._in_json else run)) or ()
            after = self._tracker.advanced(main.positions[at], tokens)
            if tokens and after and self._tracker.completion(after):
                same = sum(itertools.takewhile(bool, map(int.__eq__, tokens, main.tokens[at:])))
                text, tokens = main.until(at + same), tokens[same:]
                report(self._task, f"For {meant!r}, copying {run.decode()!r}", at, text, main)
                return (None if closers else self._ended(text, tokens)) or text.forcing(tokens)
        if closers:  # the model may say it in its own words
            return self._avoiding(main, token, trail.token_at(max(0, start - 1))[0], self._quote_marks)
        return (self._in_json and start and self._with_null(main, trail, start - 1)) or main

    def _lookahead(
        self, tokens: tuple[int, ...], data: bytes, closers: str, extend: Callable[[tuple[int, ...]], Extend]
    ) -> Calls[str]:
        """What the model would write from the start of a span or a quote, which is ``data`` so far, to its end."""
        stops = [*map(re.escape, self._task.program.stops), r"(?<=\S)\s*\n"]
        end = re.compile("|".join([*stops, *(rf"{mark}(?!\w)" if mark in "'’" else mark for mark in closers)]))
        last = min(len(tokens) + _REACH, self._task.options.max_new_tokens)
        while True:
            text, ended = _value_of(data) if self._in_json else (data.decode(errors="ignore"), False)
            if (found := end.search(text)) or ended or len(tokens) >= last or tokens[-1] in self._tracker.ends:
                return text[: found.start()] if found else text
            logits = yield extend(tokens)
            tokens += (int(logits[0].masked_fill(self._blocked, -np.inf).argmax()),)
            data += self._vocabulary.pieces[tokens[-1]] if tokens[-1] < len(self._vocabulary) else b""

    def _runs(self, copying: Copying, meant: str, quoted: bool) -> Iterator[bytes]:
        index = copying.automaton.index
        for likeness, start, end in nearest_runs(index, meant):
            if not quoted or likeness >= _ALIKE:
                run, first = index.text[start:end], meant.strip()[:1]
                yield (first + run[1:] if quoted and first == run[0].swapcase() else run).encode()

    def _ended(self, text: Text, tokens: Sequence[int]) -> Text | None:
        """With ``tokens``, and then the end of the text or of its string, if that is legal."""
        tracker, vocabulary = self._tracker, self._vocabulary
        ends = vocabulary.starting(b'"') if self._in_json else tracker.ends[:1]
        end = vocabulary.spell_bytes(b'"') if self._in_json else ends
        if not end or not tracker.advanced(text.position, (*tokens, *end)):
            return None
        return text._replace(forced=(*text.forcing(tokens).forced, ends))

    def _with_null(self, main: Text, trail: _Trail, start: int) -> Text | None:
        """In place of the value that begins at the byte ``start``."""
        at, head = trail.token_at(start)
        if head == b"" and at > trail.first and self._vocabulary.pieces[main.tokens[at - 1]] == b" ":
            at, head = at - 1, b" "
        tokens = self._vocabulary.spell_bytes(head + b"null") or ()
        after = self._tracker.advanced(main.positions[at], tokens)
        is_null = tokens and after and not after.status.in_text and self._tracker.completion(after)
        return main.until(at).forcing(tokens) if is_null else None

    def _without_number(self, main: Text, token: int, trail: _Trail, settled: int) -> Text | None:
        """From the word before an invented number. If the model comes to one again, from the sentence's start."""
        numerals, text = trail.statuses[-1].numerals, trail.data.decode("latin-1")
        found = (one for one in NUMBER.finditer(text) if one.start() <= trail.refused <= one.end() + 1)
        number = next((one for one in found if not all(own.has(one[0]) for own in numerals)), None)
        if not number:
            return None
        if not trail.statuses[number.start()].in_text:
            return self._with_null(main, trail, len(text[: number.start()].removesuffix("-")))
        start = number.start()
        while start and not text[start - 1].isspace() and trail.statuses[start - 1].in_text:
            start -= 1
        at, head = trail.token_at(start - (text[start - 1 : start] == " "))
        sentence = max(settled, self._recitals.sentence_start(main, at))
        self._failures[main.tokens[:sentence]] += 1
        if sentence < at and self._failures[main.tokens[:sentence]] in range(2, 2 * _NEW_SENTENCES + 1, 2):
            return self._avoiding(main, token, sentence, frozenset())
        return self._avoiding(main, token, at, frozenset() if head.strip() else self._number_starts)

    def _avoiding(self, main: Text, token: int, at: int, others: frozenset[int]) -> Text:
        """The text before ``at``, which is to go on neither as it has nor with one of the ``others``."""
        text = main.until(at)
        avoided = self._avoided.get(text.tokens, frozenset()) | others | {(*main.tokens, token)[at]}
        self._avoided[text.tokens] = avoided
        report(self._task, "Backing up from what the source lacks", at, text, main)
        return text._replace(avoided=avoided, strict=True)

    @property
    def _quote_marks(self) -> frozenset[int]:
        return self._tokens(_OPENS_QUOTE if self._in_json else _OPENS_QUOTE + '|"')

    @property
    def _number_starts(self) -> frozenset[int]:
        """A number in words is no better."""
        return self._tokens(_OPENS_NUMBER) - self._tokens("\n|^$")

    def _tokens(self, expression: str) -> frozenset[int]:
        return frozenset(np.flatnonzero(self._vocabulary.matching(expression)).tolist())


def _start_of_run(trail: _Trail, copying: Copying) -> int | None:
    """The first byte of the span or the quote, if that is in the trail."""
    for at in reversed(range(len(trail.statuses))):
        if not any(one.automaton is copying.automaton and one.length for one in trail.statuses[at].copying):
            while at and b"\x80" <= trail.data[at : at + 1] < b"\xc0":
                at -= 1
            return at
    return None


def _value_of(data: bytes) -> tuple[str, bool]:
    """Of a string of JSON after its opening quote, and whether it has ended."""
    found = _STRING.match(data)
    assert found
    try:
        return json.loads(f'"{found[1].decode(errors="ignore")}"', strict=False), bool(found[2])
    except ValueError:
        return found[1].decode(errors="ignore"), bool(found[2])
