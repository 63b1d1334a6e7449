"""How much of its words, sentences and tokens a text has left."""

import math
import re
from collections.abc import Sequence

from ..lazy.prose import ABBREVIATIONS, CLOSERS
from .matcher import Position, SpecMatcher

# A letter on its line tells a sentence from the number of a list's item.
_SENTENCE_END = re.compile(rf"[^\W\d_][^\n]*[.!?…。！？][{re.escape(CLOSERS)}]*\Z")
_NEAR_WORDS, _NEAR_TOKENS, _TIGHT_TOKENS, _TAIL = 60, 80, 2, 12


class Budget:
    def __init__(self, matcher: SpecMatcher) -> None:
        self._matcher, self._spec = matcher, matcher.spec

    def ends_sentence(self, tokens: Sequence[int]) -> bool:
        tail = self._matcher.reader.vocabulary.decode(list(tokens[-_TAIL:]))
        return bool(_SENTENCE_END.search(tail)) and tail.lower().split()[-1].lstrip("(") not in ABBREVIATIONS

    def slack(self, position: Position) -> float:
        """The tokens left beyond those of its plan."""
        plan = self._matcher.plan(position)
        return self._matcher.room(position) - len(plan.tokens) if plan else 0

    def near(self, position: Position) -> bool:
        """Whether the current sentence may be the one that does not fit."""
        words, sentences = self._left(position, "max_words"), self._left(position, "max_sentences")
        return words < _NEAR_WORDS or not sentences or (self._spec.plans_end and self.slack(position) < _NEAR_TOKENS)

    def tight(self, position: Position) -> bool:
        """Whether there is no room for one more word, or for the next sentence."""
        full = self.out_of_words(position) or (self._between(position) and not self._left(position, "max_sentences"))
        return full or self.out_of_tokens(position)

    def out_of_words(self, position: Position) -> bool:
        return not self._left(position, "max_words")

    def out_of_tokens(self, position: Position) -> bool:
        return self._spec.plans_end and self.slack(position) < _TIGHT_TOKENS

    def spent(self, position: Position) -> float:
        """The larger share that is used of its words and of its sentences. Half of the current sentence counts."""
        shape = self._spec.shape
        words = 1 - self._left(position, "max_words") / shape.max_words if shape.max_words else 0
        sentences = (
            1 - (self._left(position, "max_sentences") + 0.5) / shape.max_sentences if shape.max_sentences else 0
        )
        return max(0.0, words, sentences)

    def _between(self, position: Position) -> bool:
        at = self._spec.named.get("max_sentences")
        return at is not None and self._spec.counts[at].automaton.walk(position.state.reading.nodes[at], " a")[1] > 0

    def _left(self, position: Position, name: str) -> float:
        """Beyond those that its plan takes."""
        if (at := self._spec.named.get(name)) is None:
            return math.inf
        count, reading, plan = self._spec.counts[at], position.state.reading, self._matcher.plan(position)
        text = plan.data.decode(errors="ignore") if plan else ""
        _, planned = count.automaton.walk(reading.nodes[at], reading.place.read(text)[1] if reading.place else text)
        return max(0, count.maximum - reading.sure[at] - planned)
