"""Where the model's next token would leave a source.

The next best token would only hide that: it makes a quote go on from the wrong place, and gives a wrong number of the
source's for an invented one. So the text goes back: to copy the run that the model meant, or to do without.
"""

from collections.abc import Callable

from torch import Tensor

from ....constraints.interface import Copying
from ....constraints.lazy.base import DEAD
from ....constraints.sources.numerals import NUMBER
from ....constraints.tracker import Tracker
from ....engine.calls import Calls, Extend
from ....search.task import Task
from ..ranking import Ranked
from ..text import Text
from .departure import Departure, Surroundings
from .detours import Detours
from .recopy import Recopier

_SPARE = 32  # departures that are mended beyond one for each token, so that a text cannot go round for ever


class Departures:
    """``extend`` makes the call for the logits after a text's tokens. ``blocked`` [vocab] is never written."""

    def __init__(
        self, task: Task, tracker: Tracker, blocked: Tensor, extend: Callable[[tuple[int, ...]], Extend]
    ) -> None:
        self._around = around = Surroundings(task, tracker, blocked, extend)
        self._recopier, self._detours = Recopier(around), Detours(around)
        self._applies = task.program.traits.copies or task.program.traits.checks_numbers
        self._count = 0

    def hold(self, main: Text) -> int:
        """How many tokens it would not take back."""
        return self._around.sentence_start(main, len(main.tokens), 0) if self._applies else len(main.tokens)

    def mended(self, ranking: Ranked, settled: int) -> Calls[Text | None]:
        """None unless a source has refused the model's token. If it has called the model, it gives a text."""
        main = ranking.text
        if not self._applies or main.guarded:
            return None
        self._around.note(ranking)
        if not ranking.refused or ranking.first in main.avoided or self._count > _SPARE + len(main.tokens):
            return None
        if not (departure := Departure.of(self._around, main, ranking.first, settled)):
            return None
        self._count += 1
        for copying in departure.statuses[-1].copying:
            if self._leaves(copying, departure.rest):
                return (yield from self._from_run(departure, copying))
        return (yield from self._from_number(departure))

    def _leaves(self, copying: Copying, rest: bytes) -> bool:
        if not rest or (self._around.in_json and rest.startswith(b'"')):
            return bool(copying.node.at_end or not copying.length)
        return copying.automaton.walk(copying.node, rest.decode(errors="replace"))[1] >= DEAD

    def _from_run(self, departure: Departure, copying: Copying) -> Calls[Text | None]:
        main, start = departure.main, departure.start_of(copying)
        quoted = bool(copying.automaton.closers(copying.node))
        if start is None or not self._recopier.is_new(departure, start):
            if quoted:
                return self._recopier.closed(departure, copying)
            wants_end = not any(map(str.isalnum, departure.rest.decode(errors="ignore")))
            return self._around.ended(main, ()) if wants_end else None
        if text := (yield from self._recopier.recopied(departure, copying, start)):
            return text
        if quoted and (text := (yield from self._detours.round(departure, max(0, start - 1)))):
            return text
        if quoted and (text := (yield from self._recopier.recopied(departure, copying, start, any_run=True))):
            return text
        return (departure.with_null(start - 1) if self._around.in_json and start and not quoted else None) or main

    def _from_number(self, departure: Departure) -> Calls[Text | None]:
        numerals, text = departure.statuses[-1].numerals, departure.data.decode("latin-1")
        found = (one for one in NUMBER.finditer(text) if one.start() <= departure.refused <= one.end() + 1)
        if not (number := next((one for one in found if not all(own.has(one[0]) for own in numerals)), None)):
            return None
        if not departure.statuses[number.start()].in_text:
            return departure.with_null(len(text[: number.start()].removesuffix("-")))
        return (yield from self._detours.round(departure, number.start()))
