"""The order of a row's choices: the model's own, but for biases, loops, echoes of the hint, and an end that is due."""

import re
from collections.abc import Sequence

from torch import Tensor

from ...search.task import Task
from .choices import Choice, Chooser
from .text import Rules, Text

_FREE_RUN, _LONGEST_RUN = 5, 16  # tokens before a token that also stand before an earlier use of it
_TAIL, _FIRST_WORD = 4, 1 / 6  # tokens that hold an article or a text's first two words; a share of Rules.quote
# Only where the spelling leaves no doubt: not "a unit", "a euro", "a one-off", "an hour" or "an MRI".
_WRONG_ARTICLE = re.compile(rb"\b[Aa] (?:[ai]|e(?![uw])|o(?!n[ce]|n\Z))[a-z]*\Z|\b[Aa]n [b-df-gj-np-tv-wy-z][a-z]*\Z")


class Ranker:
    def __init__(self, task: Task, chooser: Chooser, rules: Rules) -> None:
        self._task, self._chooser, self._matcher, self._rules = task, chooser, chooser.matcher, rules
        self._pieces = task.program.vocabulary.pieces
        self._prompt = self._alike(task.prompt)

    def ranked(self, text: Text, logits: Tensor) -> tuple[Text, int, list[Choice]]:
        """The text with what its logits have shown, the model's own token, and the legal choices, best first."""
        first, legal = self._chooser.choices(text.tokens, text.state, logits)
        if self._is_end(first) and all(one.token != first for one in legal):
            text = text._replace(overtime=True)
        if self._task.hint and self._task.program.clauses and self._would_echo(text):
            legal = [one._replace(regret=one.regret + self._rules.echo * one.step.guided) for one in legal]
        legal = [
            one._replace(regret=one.regret + cost) if (cost := self._misworded(text, one)) else one for one in legal
        ]
        repeats, earned = self._repeats(text, legal), self._matcher.earned
        spent = len(text.tokens) / self._task.options.max_new_tokens
        ending = text.loops + text.overtime * self._rules.ending * (1 + 3 * spent**2)
        legal.sort(key=lambda one: one.regret + repeats.get(one.token, 0) - earned(one.step.state) - ending * one.ends)
        if repeats.get(first) and legal[0].token != first:
            text = text._replace(loops=text.loops + 1)
        return text, first, legal

    def _is_end(self, token: int) -> bool:
        task = self._task
        return token in task.options.eos_token_id or any(
            one.encode() in self._pieces[token] for one in task.program.stops
        )

    def _would_echo(self, text: Text) -> bool:
        """Whether a phrase that began here would be the first word, or have only a comma between it and another."""
        if self._matcher.under_way(text.state):
            return False
        if len(text.tokens) < 3 and not any(map(str.isalnum, self._task.program.vocabulary.decode(list(text.tokens)))):
            return True
        return len(text.tokens) > 1 and self._pieces[text.tokens[-1]] == b"," and text.choices[-2].step.guided

    def _misworded(self, text: Text, choice: Choice) -> float:
        """The cost of opening with the hint's own words, or of a phrase after the wrong English article."""
        opens, begins = self._task.hint and len(text.tokens) < _TAIL, choice.step.guided
        if not (opens or begins):
            return 0.0
        written = b"".join(self._pieces[token] for token in (*text.tokens[-_TAIL:], choice.token))
        words, hinted = written.lower().strip(b' "').split(), self._task.hint.lower().encode().split()
        if opens and words in (hinted[:1], hinted[:2]):
            return self._rules.quote * (_FIRST_WORD if len(words) == 1 else 1)
        wrong = begins and _WRONG_ARTICLE.search(written) and not self._matcher.under_way(text.state)
        return self._rules.article * bool(wrong)

    def _repeats(self, text: Text, legal: list[Choice]) -> dict[int, float]:
        """The cost of each token that would lengthen a repeat. One that the prompt has too may be a copy."""
        written = self._alike(text.tokens) if text.steered else ""
        if len(written) <= _FREE_RUN or written[-_FREE_RUN - 1 :] not in written[:-1]:
            return {}
        tails = [written[-run:] for run in range(_FREE_RUN + 1, min(_LONGEST_RUN, len(written)) + 1)]

        def weight(run: str, begins_word: bool) -> float:
            """A third use is dearer than a second, but not inside a word, which would be misspelt."""
            uses, given = written.count(run), self._prompt.count(run)
            return self._rules.third_use if uses > 1 and begins_word and not given else uses >= max(1, given)

        continues_word = self._task.program.vocabulary.continues_word
        return {
            one.token: self._rules.repeat * sum(weight(tail + last, begins) for tail in tails)
            for one in legal
            for last, begins in [(self._alike([one.token]), not continues_word(text.tokens[-1], one.token))]
        }

    def _alike(self, tokens: Sequence[int]) -> str:
        """A character for each token, so that str's own methods find runs of them."""
        return "".join(map(chr, tokens))
