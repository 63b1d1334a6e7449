"""The order of a row's choices: the model's own, but for biases, loops, echoes of the hint, and a refused end."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...constraints.exits import Mark, is_sentence_end
from ...constraints.tracker import Tracker
from ...search.task import Task
from .choices import Chooser
from .text import Choice, ReplyRules, Text

_FREE_RUN, _LONGEST_RUN = 5, 16  # tokens before a token that also stand before an earlier use of it
_SOUGHT = 4  # choices of a guarded text for which a new completion is sought. The others must fit the last one.


class Ranked(NamedTuple):
    text: Text  # with what its logits have shown
    first: int  # the token that the model would write
    choices: list[Choice]  # the legal ones, best first
    mark: Mark | None

    @property
    def refused(self) -> bool:
        return all(one.token != self.first for one in self.choices)

    def taking(self, choice: Choice) -> Text:
        runner_up = min((one.regret for one in self.choices if one is not choice), default=math.inf)
        return self.text.then(choice._replace(runner_up=runner_up, mark=self.mark))


class Ranker:
    def __init__(self, task: Task, tracker: Tracker, chooser: Chooser, rules: ReplyRules) -> None:
        self._task, self._tracker, self._chooser, self._rules = task, tracker, chooser, rules
        self._vocabulary, self._traits = task.program.vocabulary, task.program.traits
        self._letters: dict[bytes, str] = {}
        self._letter = functools.cache(self._letter_of)
        self._prompt = self._alike(task.prompt)

    def ranked(self, text: Text, logits: Tensor) -> Ranked:
        first, legal, late, mark = self._chooser.choices(text, logits)
        if text.overtime and self._task.program.fields and not text.status.in_text:  # it was the last string's
            text = text._replace(overtime=0)
        if text.forced and len(legal) == 1 and legal[0].token in text.forced[0]:
            return Ranked(text, legal[0].token, legal, mark)
        text, refused = text._replace(forced=(), cut=text.cut or late), all(one.token != first for one in legal)
        if refused and (self.is_end(first) or self._ends_field(text, first)):
            text = text._replace(overtime=text.overtime + 1)
        if self._task.hint and self._task.program.clauses and self._would_echo(text):
            legal = [one._replace(regret=one.regret + self._rules.echo * one.status.guided) for one in legal]
        if self._traits.sparse and refused:  # a mark is seldom a way to say what a word would have said
            is_word = self._chooser.is_word
            legal = [one if is_word(one.token) else one._replace(regret=one.regret + self._rules.word) for one in legal]
        repeats, spent = self._repeats(text, legal), len(text.tokens) / self._task.options.max_new_tokens
        ending = text.loops + bool(text.overtime) * self._rules.ending * (1 + 3 * spent**2)
        ends = {one.token for one in legal if one.ends or (text.overtime and self._ends_field(text, one.token))}
        legal.sort(
            key=lambda one: one.regret + repeats.get(one.token, 0) - one.status.bias - ending * (one.token in ends)
        )
        if legal and legal[0].token != first:
            text = text._replace(loops=text.loops + bool(repeats.get(first)))
            legal = self._without_cuts(text, first, legal)
        if text.guarded:
            completions = (self._tracker.completion(one.position, at < _SOUGHT) for at, one in enumerate(legal))
            legal = legal[next((at for at, found in enumerate(completions) if found), len(legal)) :]
        return Ranked(text, first, legal, mark)

    def is_end(self, token: int) -> bool:
        stops, piece = self._task.program.stops, self._vocabulary.pieces[token]
        return token in self._tracker.ends or any(stop.encode() in piece for stop in stops)

    def _ends_field(self, text: Text, token: int) -> bool:
        """Whether it would end a string, where strings have rules of their own."""
        piece = self._vocabulary.pieces[token] if token < len(self._vocabulary) else b""
        return bool(self._task.program.fields) and text.status.in_text and b'"' in piece.replace(b'\\"', b"")

    def _without_cuts(self, text: Text, first: int, legal: list[Choice]) -> list[Choice]:
        """In place of the model's choice, an end id must not cut a sentence, nor a word be glued to the last."""
        vocabulary, ends = self._vocabulary, self._tracker.ends
        is_prose = not self._traits.structured and not text.status.copying
        if is_prose and not is_sentence_end(vocabulary, text.tokens, len(text.tokens)):
            legal = [one for one in legal if one.token == first or one.token not in ends] or legal
        if text.tokens and vocabulary.pieces[first][:1] == b" " and self._may_part(text):
            glued = (one for one in legal if vocabulary.continues_word(text.tokens[-1], one.token))
            unwanted = {one.token for one in glued if not one.status.guided and not one.position.completion}
            legal = [one for one in legal if one.token not in unwanted] or legal
        return legal

    def _may_part(self, text: Text) -> bool:
        """Whether the last word may end here. Else the format has refused the space, and not the next word."""
        return self._tracker.constraint.advance(text.position.state, b" ") is not None

    def _would_echo(self, text: Text) -> bool:
        """Whether a phrase that began here would be the first word, or have only a comma between it and another."""
        if text.status.under_way:
            return False
        if len(text.tokens) < 3 and not any(map(self._chooser.is_word, text.tokens)):
            return True
        after_comma = len(text.tokens) > 1 and self._vocabulary.pieces[text.tokens[-1]] == b","
        return after_comma and text.choices[-2].status.guided

    def _repeats(self, text: Text, legal: list[Choice]) -> dict[int, float]:
        """The cost of each token that would lengthen a repeat. One that the prompt has too may be a copy."""
        if not text.steered or not text.status.in_text or text.status.copying:
            return {}
        if text.status.numerals and any(map(str.isdigit, self._vocabulary.decode([one.token for one in legal]))):
            return {}  # the cost would turn one of the source's numbers into another
        own = len(text.tokens)
        if self._traits.structured:  # one string may well say what another has said
            own = sum(1 for _ in itertools.takewhile(lambda one: one.status.in_text, reversed(text.choices)))
        written = self._alike(text.tokens[len(text.tokens) - own :])
        if len(written) <= _FREE_RUN or written[-_FREE_RUN - 1 :] not in written[:-1]:
            return {}
        if self._traits.structured and not any(
            map(str.isalpha, self._vocabulary.decode(list(text.tokens[-_FREE_RUN:])))
        ):
            return {}  # and a row of figures may be all noughts
        tails = [written[-run:] for run in range(_FREE_RUN + 1, min(_LONGEST_RUN, len(written)) + 1)]

        def weight(run: str, begins_word: bool) -> float:
            """A third use is dearer than a second, but not inside a word, which would be misspelt."""
            uses, given = written.count(run), self._prompt.count(run)
            return self._rules.third_use if uses > 1 and begins_word and not given else uses >= max(1, given)

        def cost(token: int) -> float:
            last, begins_word = self._letter(token), not self._vocabulary.continues_word(text.tokens[-1], token)
            return self._rules.repeat * sum(weight(tail + last, begins_word) for tail in tails)

        return {one.token: cost(one.token) for one in legal}

    def _alike(self, tokens: Sequence[int]) -> str:
        """A character for each token, so that str's own methods find runs of them."""
        return "".join(map(self._letter, tokens))

    def _letter_of(self, token: int) -> str:
        """A model that is kept from repeating a word turns to its other cases."""
        piece = self._vocabulary.pieces[token] if token < len(self._vocabulary) else b""
        return self._letters.setdefault(piece.lower().strip() or piece, chr(len(self._letters)))
