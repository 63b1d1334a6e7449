"""A row of the one-pass strategy, and the strategy's tuned numbers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...search.task import Task
from .choices import Choice


@dataclass(frozen=True)
class Rules:
    """In nats, unless they say otherwise. bench/ablations.py shows what each is worth."""

    price: float = 1.5  # the regret that a phrase may cost at the start
    rise: float = 0.02  # and more with each token
    lookahead: int = 4  # tokens after its phrase, before a rival can win
    misfit: float = 0.5  # the share that counts of the model's greater surprise at those
    opener: float = 3.0  # off the price of a phrase that would open a sentence, where it lacks its article
    echo: float = 4.0  # against a hinted phrase that would open the text, or follow another as in a list
    quote: float = 12.0  # against the second word of a text that opens as the hint does
    article: float = 8.0  # against a phrase after the wrong one of "a" and "an"
    repeat: float = 1.5  # for each token by which a repeat grows
    third_use: float = 4.0  # times that, where the text has the run twice already
    ending: float = 4.0  # for an end, once the model has asked for one in vain
    last_sentence: bool = True  # for the phrases that are missing at the end
    sign_off: bool = True  # that sentence goes before a letter's closing lines, and no phrase goes into them
    back_up: bool = True  # to the start of a banned phrase, so that no stump is left


class Text(NamedTuple):
    state: Any  # the matcher's
    tokens: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = ()
    others: tuple[list[Choice], ...] = ()  # at each place, the next best first
    steered: bool = False  # it need not be what the model would have written
    overtime: bool = False  # the model has asked for an end in vain
    loops: int = 0  # the repeats that were broken off

    def until(self, length: int) -> "Text":
        """For ``then``: its state is not yet that of the shorter text."""
        return self._replace(tokens=self.tokens[:length], choices=self.choices[:length], others=self.others[:length])

    @property
    def ended(self) -> bool:
        return bool(self.choices) and self.choices[-1].ends

    def then(self, choice: Choice, others: list[Choice]) -> "Text":
        grown = (*self.tokens, choice.token), (*self.choices, choice), (*self.others, others)
        return Text(choice.step.state, *grown, self.steered or choice.regret > 0, self.overtime, self.loops)


def report(task: Task, why: str, start: int, new: Text, old: Text) -> None:
    """For --explain."""
    if task.observer:
        taken, left = (task.program.vocabulary.decode(list(text.tokens[start:])) for text in (new, old))
        task.observer(task, f"{why}, at token {start + 1}: {taken!r} in place of {left!r}")
