"""A row of the reply loop, and the loop's tuned numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...constraints.exits import Mark
from ...constraints.interface import Status
from ...constraints.tracker import Position
from ...search.task import Task


@dataclass(frozen=True)
class ReplyRules:
    """In nats, unless they say otherwise. The benchmark task "ablations" shows what each is worth."""

    price: float = 1.5  # the regret that a phrase may cost at the start
    rise: float = 0.02  # and more with each token
    lookahead: int = 4  # tokens after its phrase, before a branch can win
    echo: float = 4.0  # against a hinted phrase that would open the text, or follow another as in a list
    repeat: float = 1.5  # for each token by which a repeat grows
    third_use: float = 4.0  # times that, where the text has the run twice already
    ending: float = 4.0  # for an end, once the model has asked for one in vain
    overtime: float = 3.0  # on the price, for each time that the model has asked for an end in vain
    word: float = 2.0  # under a word list, against a mark in place of a word
    joins: bool = True  # in JSON, a bracket and the mark after it are one token
    last_sentence: bool = True  # for the phrases that are missing at the end
    sign_off: bool = True  # that sentence goes before a letter's closing lines, and no phrase goes into them
    back_up: bool = True  # to the start of a banned phrase, so that no stump is left


class Choice(NamedTuple):
    token: int
    logprob: float  # with the repetition penalty, if there is one
    regret: float  # how far it falls short of the token that the model would write, legal or not
    position: Position
    ends: bool  # the text, if only by the limit on tokens
    pending: bool = False  # it is legal only if the next tokens make it so
    runner_up: float = 0.0  # the regret of the next best choice at its place
    mark: Mark | None = None  # at its place

    @property
    def status(self) -> Status:
        return self.position.status


class Text(NamedTuple):
    first: Position
    tokens: tuple[int, ...] = ()
    choices: tuple[Choice, ...] = ()
    forced: tuple[Sequence[int], ...] = ()  # for each of the next places, the tokens that it has been narrowed to
    avoided: frozenset[int] = frozenset()  # at the next place
    strict: bool = False  # the next token may not be pending
    steered: bool = False  # it need not be what the model would have written
    overtime: int = 0  # the times that the model has asked for an end in vain
    loops: int = 0  # the repeats that were broken off
    guarded: bool = False  # it has come back from a dead end or the limit, so each token needs a completion
    cut: bool = False  # the limit on tokens has changed it
    done: bool = False  # the model has no more part in it

    @property
    def position(self) -> Position:
        return self.choices[-1].position if self.choices else self.first

    @property
    def positions(self) -> list[Position]:
        """One before each token, and one after the last."""
        return [self.first, *(choice.position for choice in self.choices)]

    @property
    def status(self) -> Status:
        return self.position.status

    @property
    def ended(self) -> bool:
        return bool(self.choices) and self.choices[-1].ends

    def until(self, length: int) -> "Text":
        return self._replace(tokens=self.tokens[:length], choices=self.choices[:length], forced=(), avoided=frozenset())

    def then(self, choice: Choice) -> "Text":
        return self._replace(
            tokens=(*self.tokens, choice.token),
            choices=(*self.choices, choice),
            forced=self.forced[1:],
            avoided=frozenset(),
            strict=False,
            steered=self.steered or (choice.regret > 0 and self.status.in_text),
        )

    def forcing(self, tokens: Sequence[int]) -> "Text":
        return self._replace(forced=tuple((token,) for token in tokens))


def report(task: Task, why: str, start: int, new: Text, old: Text) -> None:
    """For --explain."""
    if task.observer:
        taken, left = (task.program.vocabulary.decode(list(text.tokens[start:])) for text in (new, old))
        task.observer(task, f"{why}, at token {start + 1}: {taken!r} in place of {left!r}")
