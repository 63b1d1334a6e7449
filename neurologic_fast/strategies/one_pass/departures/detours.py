"""Ways round a number or a quote that the source lacks.

Kept only from its first token, a model writes a stump, the number in words, or the quote in italics. So it takes
another word only where it had one in mind. Otherwise the sentence ends earlier, or is left out.
"""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ....constraints.lazy.prose import SENTENCE_MARKS, ends_sentence
from ....constraints.sources.reading import quotations
from ....engine.calls import Calls
from ..text import Text, report
from .departure import Departure, Surroundings

_CHEAP, _LOST = 4.0, 0.12  # nats: that another word or an earlier end may cost, and for each token that it takes back
_TRIES, _OMISSIONS = 2, 4  # of those in one sentence; and sentences left out before the text rather ends
_NUMBER_WORD = (
    r"(?i)^\s*(zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(thir|four|fif|six|seven|eigh|nine)teen"
    r"|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundreds?|thousands?|millions?)$"
)
_NO_WORD = r"^(?!\s?[^\W\d_]|[.!?。]\s*$)"
_PARTING = re.compile(r"(?<=\S)\s+(?=\S)|(?<=[。！？])(?=\S)")
_HEAD = re.compile(r"[^\w\"“‘«„「]*(?:\d+[.)] \W*)?[^\W\d_]+")  # of a sentence, up to its first word
_ITEM = re.compile(r"\A\W*\d+(?=[.)] )")


class Detours:
    def __init__(self, around: Surroundings) -> None:
        self._around, self._vocabulary = around, around.vocabulary
        self._tried: dict[tuple[int, ...], frozenset[int]] = {}  # after a text, the tokens that led to a departure
        self._failed: dict[tuple[int, ...], frozenset[int]] = {}  # and those that were ruled out there at last
        self._tries, self._omissions = Counter[tuple[int, ...]](), 0

    def round(self, departure: Departure, start: int) -> Calls[Text | None]:
        """``start`` is the first byte of the number, or the quote's mark. None if another rule insists on that."""
        main, data = departure.main, departure.data
        while start and not data[start - 1 : start].isspace() and departure.statuses[start - 1].in_text:
            if data[start - 1] >= 0x80 and not departure.token_at(start)[1]:  # a script without spaces
                break
            start -= 1
        at, _ = departure.token_at(start - (data[start - 1 : start] == b" "))
        at += at < len(main.tokens) and not main.positions[at].status.in_text  # that token opens a string
        if main.positions[at].status.forced or departure.tokens[at] in self._failed.get(main.tokens[:at], ()):
            return None
        sentence = self._around.sentence_start(main, at, departure.first)
        self._tries[main.tokens[:sentence]] += 1
        self._note(departure, at)
        text = self._other_word(departure, at, sentence) if self._tries[main.tokens[:sentence]] <= _TRIES else None
        if not text and self._around.in_json and start and not departure.statuses[start - 1].in_text:
            text = departure.with_null(start - 1)
        text = text or (yield from self._without_sentence(departure, sentence))
        if not text:
            unwanted = self._vocabulary.matching(_NUMBER_WORD) | self._vocabulary.matching(_NO_WORD)
            avoided = self._tried[main.tokens[:at]].union(np.flatnonzero(unwanted).tolist())
            text = main.until(at)._replace(avoided=avoided, strict=True)
            self._failed[text.tokens] = avoided
        report(self._around.task, "Round what the source lacks", len(text.tokens), text, main)
        return text

    def _note(self, departure: Departure, at: int) -> None:
        before = departure.tokens[:at]
        self._tried[before] = self._tried.get(before, frozenset()) | {departure.tokens[at]}

    def _other_word(self, departure: Departure, at: int, sentence: int) -> Text | None:
        """A word in place of the one at ``at`` or of a comma before it, or a full stop somewhere before that."""
        main, ways = departure.main, list[tuple[float, int, int]]()
        numbers, others = self._vocabulary.matching(_NUMBER_WORD), self._vocabulary.matching(_NO_WORD)
        for place in range(at, sentence, -1):
            adjoins = not any(map(str.isalnum, self._vocabulary.decode(list(main.tokens[place:at]))))
            for token, regret in self._around.choices(main.tokens[:place]).items():
                piece = self._vocabulary.decode([token]) if token < len(numbers) else ""
                is_word = adjoins and piece[:1] == " " and not numbers[token] and not others[token]
                is_new = token != departure.tokens[place] and token not in self._tried.get(main.tokens[:place], ())
                if is_new and (is_word or (piece.rstrip() in SENTENCE_MARKS and place < at)):
                    ways.append((regret + _LOST * (at - place), place, token))
        cost, place, token = min(ways, default=(_CHEAP, 0, 0))
        if cost >= _CHEAP:
            return None
        self._note(departure, place)
        return main.until(place).forcing([token])

    def _without_sentence(self, departure: Departure, sentence: int) -> Calls[Text | None]:
        """The model finishes it unseen, and the text goes on with the first word of the next."""
        around, kept, start = self._around, departure.main.until(sentence), departure.offset(sentence)
        has_text = any(map(str.isalnum, self._vocabulary.decode(list(kept.tokens[-4:])))) and (
            not around.in_json or (sentence > 1 and kept.positions[-2].status.in_text)
        )
        self._omissions += 1
        if self._omissions > _OMISSIONS:
            return self._ended(departure, sentence) if has_text else None
        written = len(departure.data[start : departure.refused].decode(errors="ignore"))
        text, _ = yield from departure.lookahead(start, lambda text: next(_next_sentences(text, written), None))
        if (following := next(_next_sentences(text, written), None)) is None:
            return self._ended(departure, sentence) if has_text else None
        gap, head = following
        if item := _ITEM.match(text):
            head = _ITEM.sub(item[0].lstrip(), head)
        own_gap = text[: len(text) - len(text.lstrip())]
        tokens = around.spelled(b"", (gap if own_gap and has_text else own_gap) + head)
        if around.fits(kept, tokens):
            return kept.forcing(tokens)
        return self._ended(departure, sentence) if has_text else None

    def _ended(self, departure: Departure, at: int) -> Text | None:
        """Before the token at ``at``, and any white space before that."""
        while at > departure.first and self._around.is_blank(departure.tokens[at - 1]):
            at -= 1
        return self._around.ended(departure.main.until(at), ())


def _next_sentences(text: str, after: int) -> Iterator[tuple[str, str]]:
    """For each that begins with a word, outside of a quote: the white space before it, and its head."""
    for gap in _PARTING.finditer(text, after):
        before, head = text[: gap.start()], _HEAD.match(text, gap.end())
        is_next = ("\n" in gap[0] or ends_sentence(before)) and all(closed for _, closed in quotations(before))
        is_credit = before[-1] in '"”' and text[gap.end()] in "-–—" and "\n\n" not in gap[0]
        if is_next and not is_credit and head and head.end() < len(text):
            yield gap[0], head[0]
