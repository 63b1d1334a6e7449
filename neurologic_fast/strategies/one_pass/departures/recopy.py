"""The model writes on to the end of what it means to copy, and the closest run of the source takes the place of that.

A run's first token nearly decides it, so the lookahead is what chooses the start.
"""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from ....constraints.interface import Copying
from ....constraints.lazy.base import TEXT_BREAK
from ....constraints.sources.index import RunIndex
from ....constraints.sources.nearest import NearRun, nearest_runs
from ....engine.calls import Calls
from ..text import Text, report
from .departure import Departure, Surroundings

_ALIKE, _SHARED = 0.6, 16  # a quote is meant as one of a run if it has that likeness, or so many letters of its words
_EARLIER = 80  # characters before a run at which a quote may begin
# In nats: a first word that the model did not think of, each word that is added, and a start inside a clause.
_UNLIKELY, _ADDED, _INSIDE = 8.0, 0.5, 4.0


class Recopier:
    def __init__(self, around: Surroundings) -> None:
        self._around, self._done = around, set[bytes]()

    def is_new(self, departure: Departure, start: int) -> bool:
        """Whether the run from that byte on has not been copied yet. After that, the next best token is right."""
        return self._before(departure, start) not in self._done

    def recopied(self, departure: Departure, copying: Copying, start: int, any_run: bool = False) -> Calls[Text | None]:
        """A quote needs a run that is close, unless ``any_run`` will do."""
        around, main, closers = self._around, departure.main, copying.automaton.closers(copying.node)
        end = re.compile("|".join([r"(?<=\S)\s*\n", *(rf"{one}(?=\W)" if one in "'’" else one for one in closers)]))
        meant, _ = yield from departure.lookahead(start, end.search)
        meant, index, (at, head) = end.split(meant)[0].strip(), copying.automaton.index, departure.token_at(start)
        runs = nearest_runs(index, meant)
        texts: Iterable[str] = [index.text[run.start : run.end] for run in runs]
        if closers:
            runs = [run for run in runs if any_run or run.likeness >= _ALIKE or run.shared >= _SHARED]
            texts = self._quotes(index, runs, meant, {} if head.strip() else around.choices(main.tokens[:at]))
        if any_run or not closers:
            self._done.add(self._before(departure, start))
        for text in texts:
            if around.fits(main.until(at), tokens := around.spelled(head, text)):
                self._done.add(self._before(departure, start))
                same = sum(itertools.takewhile(bool, map(operator.eq, tokens, main.tokens[at:])))
                kept, tokens = main.until(at + same), tokens[same:]
                report(around.task, f"To copy {text!r} for {meant!r}", at, kept, main)
                return (None if closers else around.ended(kept, tokens)) or kept.forcing(tokens)
        return None

    def _before(self, departure: Departure, start: int) -> bytes:
        at, head = departure.token_at(start)
        return (b"".join(self._around.vocabulary.pieces[token] for token in departure.main.tokens[:at]) + head).rstrip()

    def _quotes(self, index: RunIndex, runs: list[NearRun], meant: str, regrets: dict[int, float]) -> Iterator[str]:
        """Each begins with the case that the model gave it, at a word that the model would begin with."""
        likely = {self._around.vocabulary.decode([token]).strip().lower(): regret for token, regret in regrets.items()}
        likely |= {word.lower(): 0.0 for word in meant.split()[:1]}
        for run in runs:
            text = index.text[_start_of_quote(index, run, likely, meant[:1].isupper()) : run.end]
            same_word = text.lower().split()[0] == meant.lower().split()[0]
            yield (meant[0] if same_word else text[0].upper() if meant[0].isupper() else text[0]) + text[1:]


def _start_of_quote(index: RunIndex, run: NearRun, regrets: dict[str, float], opens_sentence: bool) -> int:
    """That of the run, or of an earlier word of its clause. ``regrets`` are those of first words."""
    before = index.text[max(0, run.start - _EARLIER) : run.start]
    clause = re.split(f'[.!?:;"“”{TEXT_BREAK}]', before)[-1].lstrip()
    first = run.start - len(clause)

    def cost(start: int) -> float:
        word, added = index.folded[start : run.end].split()[0], index.text.count(" ", start, run.start)
        return regrets.get(word, _UNLIKELY) + _ADDED * added + _INSIDE * (opens_sentence and start > first)

    return min([run.start, *(first + word.start() for word in re.finditer(r"(?<!\S)\w", clause))], key=cost)
