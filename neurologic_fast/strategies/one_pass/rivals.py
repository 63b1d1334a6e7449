"""The rows that have taken a phrase where the main row went on without it."""

import re
from typing import NamedTuple

from torch import Tensor

from ...constraints.packed import PackedMatcher, Step
from ...search.task import Task
from .choices import Choice
from .ranking import Ranker
from .text import Rules, Text, report

RIVALS = 2
LAST_PRICE = 16.0  # nats that the price gains by the time the tokens run out
_UNFINISHED = 2.0  # nats that the rest of a phrase is expected to cost
_SENTENCE_START, _TAIL = re.compile(r"(?:[.!?]['\")]?\s|\n)\W*\Z"), 3


class Rival(NamedTuple):
    text: Text
    start: int  # where it left the main row
    cost: float
    after: int  # tokens since its phrase was whole
    opens: bool  # its phrase opens a sentence


class Rivals:
    def __init__(self, task: Task, ranker: Ranker, matcher: PackedMatcher, rules: Rules) -> None:
        self._task, self._ranker, self._matcher, self._rules = task, ranker, matcher, rules
        self._rivals: list[Rival] = []

    @property
    def texts(self) -> list[Text]:
        return [rival.text for rival in self._rivals]

    @property
    def tokens(self) -> list[tuple[int, ...]]:
        return [rival.text.tokens for rival in self._rivals]

    @property
    def starts(self) -> list[int]:
        return [rival.start for rival in self._rivals]

    def follow(self, logits: Tensor) -> None:
        """Move each on by a token. Their rows of ``logits`` come after the main row's."""
        followed = (self._followed(rival, logits[at : at + 1]) for at, rival in enumerate(self._rivals, 1))
        self._rivals = list(filter(None, followed))

    def fork(self, main: Text, ranked: list[Choice]) -> None:
        """Add one for each choice that gets further with a phrase than the best does, or keeps one whole."""
        best, *others = ranked
        gain = self._gain(best.step)
        self._rivals += [
            Rival(main.then(one, []), len(main.tokens), one.regret - best.regret, 0, self._opens(main, one))
            for one in others
            if self._gain(one.step) > gain or (one.step.guided and not best.step.guided)
        ]

    def judged(self, main: Text) -> Text:
        """The main row, which a rival may have become. Of the others, those stay that are still worth a row."""
        level = [rival for rival in self._rivals if len(rival.text.tokens) == len(main.tokens)]  # it may have backed up
        hopeful = [(margin, rival) for rival in level if (margin := self._margin(rival, main)) > 0]
        hopeful.sort(key=lambda pair: _UNFINISHED * self._under_way(pair[1]) - pair[0])
        self._rivals = [rival for _, rival in hopeful if not rival.text.ended][:RIVALS]
        if not hopeful:
            return main
        best, waits = hopeful[0][1], self._rules.lookahead + self._matcher.under_way(main.state)
        wins = best.text.ended or (best.after and (main.ended or best.after >= waits))
        return self._replacing(main, best) if wins else main

    def clear(self) -> None:
        self._rivals = []

    def heir(self, main: Text) -> Text | None:
        """For a main row that can go no further: the cheapest rival that has its phrase."""
        whole = [rival for rival in self._rivals if rival.after]
        return self._replacing(main, min(whole, key=lambda rival: rival.cost)) if whole else None

    def _replacing(self, main: Text, rival: Rival) -> Text:
        report(self._task, f"For {rival.cost:.1f} nats", rival.start, rival.text, main)
        self._rivals = []
        return rival.text

    def _opens(self, main: Text, choice: Choice) -> bool:
        start, decode = len(main.tokens), self._task.program.vocabulary.decode
        while start and self._matcher.under_way(main.choices[start - 1].step.state):
            start -= 1
        before, first = decode(list(main.tokens[max(0, start - _TAIL) : start])), (*main.tokens, choice.token)[start]
        return bool(_SENTENCE_START.search(before + " " * decode([first]).startswith(" ")))

    def _under_way(self, rival: Rival) -> bool:
        return not rival.after and self._matcher.under_way(rival.text.state)

    def _followed(self, rival: Rival, logits: Tensor) -> Rival | None:
        """It finishes its phrase, keeps it whole, and then follows the model."""
        (text, _, ranked), under_way, matcher = (
            self._ranker.ranked(rival.text, logits),
            self._under_way(rival),
            self._matcher,
        )
        met, earned = sum(matcher.met(text.state)), matcher.earned(text.state)
        for choice in ranked:
            keeps = sum(matcher.met(choice.step.state)) >= met and matcher.earned(choice.step.state) >= earned
            if choice.step.guided if under_way else keeps:
                others = [] if under_way else [one for one in ranked if one is not choice]
                cost = rival.cost + choice.regret - ranked[0].regret
                return rival._replace(text=text.then(choice, others), cost=cost, after=rival.after + (not under_way))
        return None

    def _gain(self, step: Step) -> tuple[float, float]:
        matcher = self._matcher
        return sum(matcher.met(step.state)) + step.partial, matcher.earned(step.state) + matcher.hopes(step.state)[1]

    def _price(self, main: Text) -> float:
        length = len(main.tokens)
        spent = length / max(1, self._task.options.max_new_tokens - main.choices[-1].step.need)
        return self._rules.price + self._rules.rise * length + LAST_PRICE * spent**3

    def _margin(self, rival: Rival, main: Text) -> float:
        """What it has or hopes for beyond the main row, less what that has cost."""
        matcher, rules, state, length = self._matcher, self._rules, rival.text.state, len(main.tokens)
        clauses, bias = (0, 0.0) if rival.after else matcher.hopes(state)
        gained = sum(matcher.met(state)) + clauses - sum(matcher.met(main.state))
        worth = self._price(main) * gained - rules.opener * (rival.opens and gained > 0)
        worth += matcher.earned(state) + bias - matcher.earned(main.state)
        # A phrase that does not belong leaves the model unsure of what follows.
        ours, theirs = (sum(one.logprob for one in text.choices[length - rival.after :]) for text in (rival.text, main))
        return worth - rival.cost - rules.misfit * max(0.0, theirs - ours)
