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
from ....constraints.sources.reading import quotations
from ....engine.calls import Calls
from ..text import Text, report
from .departure import Departure, Surroundings

_ALIKE, _SHARED = 0.6, 16  # a quote is meant as one of a run if it has that likeness, or so many letters of its words
_FRAGMENT = 12  # words. A longer quote is a sentence, even if the lookahead has not reached its full stop.
_CLAUSE = 80  # characters on either side of a run that a quote may add to it
_CLAUSE_END = re.compile(rf'[.,!?:;](?![^\s"”{TEXT_BREAK}])|["“”。，{TEXT_BREAK}]')
# In nats: a first word that the model did not think of, each word that is added, and a start inside a clause.
_UNLIKELY, _ADDED, _INSIDE = 8.0, 0.5, 4.0


class Recopier:
    def __init__(self, around: Surroundings) -> None:
        self._around, self._done = around, set[bytes]()

    def is_new(self, departure: Departure, start: int) -> bool:
        """Whether the run from that byte on has not been copied yet. That is done only once."""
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
            written = around.vocabulary.decode(list(main.tokens[:at]))
            runs = [run for run in runs if any_run or (_is_close(index, run) and not _is_quoted(index, run, written))]
            quotes = self._quotes(index, runs, meant, {} if head.strip() else around.choices(main.tokens[:at]))
            texts = (quote + closers[0] for quote in quotes)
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

    def closed(self, departure: Departure, copying: Copying) -> Text | None:
        """For a quote whose start has to stay: the rest of the source's clause, and the closing mark."""
        around, main, automaton = self._around, departure.main, copying.automaton
        at = len(main.tokens)
        while at > departure.first and around.is_blank(main.tokens[at - 1]):
            at -= 1
        text, written = main.until(at), around.vocabulary.decode(list(main.tokens[:at][-1:]))
        for own in (one for one in text.status.copying if one.automaton is automaton and one.length):
            ends = [end for node in automaton.run(own.node).nodes for end in automaton.index.ends(node, 1)]
            rests = [_rest_of_clause(automaton.index, end, ".") for end in ends if written[-1:] not in ",.!?"]
            for rest in (*rests, ""):
                if around.fits(text, tokens := around.spelled(b"", rest + automaton.closers(own.node)[0])):
                    return text.forcing(tokens)
        return None

    def _before(self, departure: Departure, start: int) -> bytes:
        at, head = departure.token_at(start)
        return (b"".join(self._around.vocabulary.pieces[token] for token in departure.main.tokens[:at]) + head).rstrip()

    def _quotes(self, index: RunIndex, runs: list[NearRun], meant: str, regrets: dict[int, float]) -> Iterator[str]:
        """Each begins with the case that the model gave it, at a word that the model would begin with."""
        likely = {self._around.vocabulary.decode([token]).strip().lower(): regret for token, regret in regrets.items()}
        likely |= {word.lower(): 0.0 for word in meant.split()[:1]}
        for run in runs:
            mark = meant[-1] if meant[-1] in ",.!?" else "." if len(meant.split()) > _FRAGMENT else ""
            text = index.text[_start_of_quote(index, run, likely, meant) : run.end]
            text += _rest_of_clause(index, run.end, mark) if mark and text[-1] not in "!?" else ""
            same_word = text.lower().split()[0] == meant.lower().split()[0]
            yield (meant[0] if same_word else text[0].upper() if meant[0].isupper() else text[0]) + text[1:]


def _is_close(index: RunIndex, run: NearRun) -> bool:
    """A quote may also have much of the model's own around the run."""
    letters = sum(map(str.isalnum, index.text[run.start : run.end]))
    return run.likeness >= _ALIKE or run.shared >= max(_SHARED, _ALIKE * letters)


def _is_quoted(index: RunIndex, run: NearRun, text: str) -> bool:
    """Whether ``text`` has a quote of it already. A model that had more to say must not be made to repeat itself."""
    own = index.folded[run.start : run.end]
    quotes = (quote.lower().strip(" ,.") for quote, closed in quotations(text) if closed)
    return any(len(quote) >= _SHARED and (quote[:_SHARED] in own or own[:_SHARED] in quote) for quote in quotes)


def _start_of_quote(index: RunIndex, run: NearRun, regrets: dict[str, float], meant: str) -> int:
    """That of the run, or of an earlier word of its clause. ``regrets`` are those of first words."""
    clause = _CLAUSE_END.split(index.text[max(0, run.start - _CLAUSE) : run.start])[-1].lstrip()
    first = run.start - len(clause)

    def cost(start: int) -> float:
        word, added = index.folded[start : run.end].split()[0], index.text.count(" ", start, run.start)
        is_inside = meant[0].isupper() and start > first and word != meant.split()[0].lower()
        return regrets.get(word, _UNLIKELY) + _ADDED * added + _INSIDE * is_inside

    return min([run.start, *(first + word.start() for word in re.finditer(r"(?<!\S)\w", clause))], key=cost)


def _rest_of_clause(index: RunIndex, at: int, mark: str) -> str:
    """The source's words up to its next mark, if that is near, and then the sentence's own ``mark``."""
    found = _CLAUSE_END.search(index.text, at, at + _CLAUSE)
    words = index.text[at : found.start()].rstrip() if found else index.rest_of_word(at, False)
    return words + (found[0] if found and found[0] in "!?" else "," if mark == "," else ".")
