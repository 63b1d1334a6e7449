"""The order of a row's choices: the model's own, but for biases, loops, echoes of the hint, and an end that is due."""

from collections.abc import Sequence

from torch import Tensor

from ...search.task import Task
from .choices import Choice, Chooser
from .text import Rules, Text

_FREE_RUN, _LONGEST_RUN = 5, 16  # tokens before a token that also stand before an earlier use of it


class Ranker:
    def __init__(self, task: Task, chooser: Chooser, rules: Rules) -> None:
        self._task, self._chooser, self._matcher, self._rules = task, chooser, chooser.matcher, rules
        self._pieces, self._prompt = task.program.vocabulary.pieces, _as_string(task.prompt)

    def ranked(self, text: Text, logits: Tensor) -> tuple[Text, int, list[Choice]]:
        """The text with what its logits have shown, the model's own token, and the legal choices, best first."""
        first, legal = self._chooser.choices(text.tokens, text.state, logits)
        if self._is_end(first) and all(one.token != first for one in legal):
            text = text._replace(overtime=True)
        if self._task.hint and self._task.program.clauses and self._would_echo(text):
            legal = [one._replace(regret=one.regret + self._rules.echo * one.step.guided) for one in legal]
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

    def _repeats(self, text: Text, legal: list[Choice]) -> dict[int, float]:
        """The cost of each token that would lengthen a repeat. One that the prompt has too may be a copy."""
        written = _as_string(text.tokens) if text.steered else ""
        if len(written) <= _FREE_RUN or written[-_FREE_RUN - 1 :] not in written[:-1]:
            return {}
        tails = [written[-run:] for run in range(_FREE_RUN + 1, min(_LONGEST_RUN, len(written)) + 1)]

        def repeated(run: str) -> bool:
            return written.count(run) >= max(1, self._prompt.count(run))

        return {one.token: self._rules.repeat * sum(repeated(tail + chr(one.token)) for tail in tails) for one in legal}


def _as_string(tokens: Sequence[int]) -> str:
    """A character for each token, so that str's own methods find runs of them."""
    return "".join(map(chr, tokens))
