"""A ban blocks only a phrase's last token. Backing up to its first leaves no stump."""

import difflib
import re

from ...constraints.tracker import Tracker
from ...search.task import Task
from .ranking import Ranked
from .text import Text, report

_SPARE, _SHARE = 48, 1.5  # tokens that it may take back in all: so many, and so many more for each of the text
_WATCHED, _ALIKE = 8, 0.7  # tokens after a blocked word in which one like it is taken for a respelling; and how like
_WORD = re.compile(r"[^\W\d_]{4,}")


class BackUp:
    """It changes nothing among the ``settled`` tokens."""

    def __init__(self, task: Task, tracker: Tracker) -> None:
        self._task, self._tracker, self._vocabulary = task, tracker, task.program.vocabulary
        self._exact = task.program.exact_phrases
        self._avoided: dict[tuple[int, ...], frozenset[int]] = {}  # after a text, the tokens that led to a ban
        self._taken_back = 0
        self._blocked, self._blocked_at = "", 0  # the last word that was refused

    def from_pending(self, ranking: Ranked) -> Text | None:
        """The model has not gone on so as to make its last tokens legal."""
        main, at = ranking.text, len(ranking.text.tokens)
        while at and main.choices[at - 1].pending:
            at -= 1
        redeemed = any(one.token == ranking.first for one in ranking.choices[:1])
        return None if at == len(main.tokens) or redeemed else main.until(at)._replace(strict=True)

    def from_ban(self, ranking: Ranked, settled: int) -> Text | None:
        """Where a ban or a bias has put the model's choice aside: the text up to where its phrase began.

        That is taken if the next best choice there costs less than the best here, or if a stump would be left.
        """
        main, best = ranking.text, next(iter(ranking.choices), None)
        if (best and best.token == ranking.first) or (count := self._blame(main, ranking.first, settled)) is None:
            start = self._word_start(main, best.token, len(main.tokens), settled) if best and self._blocked else None
            respells = best and start is not None and not best.status.guided and self._respells(main, start, best.token)
            return self.avoiding(main, start) if respells and start is not None else None
        at = self._word_start(main, ranking.first, len(main.tokens) - count, settled)
        words = _WORD.findall(self._vocabulary.decode([*main.tokens[at:], ranking.first]).casefold())
        self._blocked, self._blocked_at = words[-1] if words else "", len(main.tokens)
        if at == len(main.tokens):
            return None
        inside = self._vocabulary.continues_word(main.tokens[-1], ranking.first) or not main.status.can_end
        stump = not best or (ranking.refused and (inside or not main.status.closed))
        cheaper = best and main.choices[at].runner_up - main.choices[at].regret < best.regret
        return self.avoiding(main, at) if stump or cheaper else None

    def from_wrong_case(self, main: Text, settled: int) -> Text | None:
        """A phrase such as "iPhone" is met in any case, but is written in its own."""
        if not self._exact or not main.choices or sum(main.status.met) <= sum(main.positions[-2].status.met):
            return None
        for at in reversed(range(settled, len(main.tokens))):
            text = self._vocabulary.decode(list(main.tokens[at:]))
            for phrase in self._exact:
                if found := re.search(re.escape(phrase), text, re.IGNORECASE):
                    self._exact = [one for one in self._exact if one != phrase]
                    tokens = self._vocabulary.spell(text[: found.start()] + phrase)
                    return main.until(at).forcing(tokens) if tokens and found[0] != phrase else None
        return None

    def _blame(self, main: Text, token: int, settled: int) -> int | None:
        tokens = [*(self._task.prompt[-1], *main.tokens)[settled:], token]
        return self._tracker.blame(main.position, tokens)

    def _word_start(self, main: Text, token: int, at: int, settled: int) -> int:
        """Of the word that the token at ``at`` is in, if that is in reach. ``token`` follows the text."""
        tokens, start = (*main.tokens, token), at
        while start > 0 and self._vocabulary.continues_word(tokens[start - 1], tokens[start]):
            if (start := start - 1) < settled:
                return at
        return start

    def _respells(self, main: Text, start: int, token: int) -> bool:
        """A word of one token is a real word. A model that is kept from a longer one changes a letter of it."""
        if start == len(main.tokens) or len(main.tokens) > self._blocked_at + _WATCHED:
            return False
        words = _WORD.findall(self._vocabulary.decode([*main.tokens[start:], token]).casefold())
        return bool(words) and difflib.SequenceMatcher(None, words[-1], self._blocked).ratio() >= _ALIKE

    def avoiding(self, main: Text, at: int) -> Text | None:
        """The text before ``at``, which is not to go on as it has."""
        text, avoided = main.until(at), self._avoided.get(main.tokens[:at], frozenset())
        if at == len(main.tokens) or main.tokens[at] in avoided or self._taken_back > _SPARE + _SHARE * at:
            return None
        self._avoided[text.tokens] = avoided | {main.tokens[at]}
        self._taken_back += len(main.tokens) - at + 1
        report(self._task, "Backing up", at, text, main)
        return text._replace(avoided=self._avoided[text.tokens], strict=True)
