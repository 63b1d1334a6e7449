"""The rows that have taken a phrase where the main row went on without it."""

from typing import NamedTuple

from torch import Tensor

from ...constraints.interface import Status
from ...constraints.tracker import Tracker
from ...search.task import Task
from .ranking import Ranked, Ranker
from .text import ReplyRules, Text, report

BRANCHES = 2
_LAST_PRICE = 16.0  # nats that the price gains by the time the tokens run out
_UNFINISHED = 2.0  # nats that the rest of a phrase is expected to cost
_PATIENCE = 100  # tokens that the model has to reach a count of letters by itself


class Branch(NamedTuple):
    text: Text
    start: int  # where it left the main row
    cost: float
    after: int = 0  # tokens since its phrase was whole

    @property
    def under_way(self) -> bool:
        return not self.after and self.text.status.under_way


class PhraseBranches:
    def __init__(self, task: Task, tracker: Tracker, ranker: Ranker, rules: ReplyRules) -> None:
        self._task, self._tracker, self._ranker, self._rules = task, tracker, ranker, rules
        self.rows: list[Branch] = []
        self._wants_letters = False  # a text that is steered to single letters too soon becomes a row of them

    def follow(self, logits: Tensor) -> None:
        """Move each on by a token. Their rows of ``logits`` come after the main row's."""
        followed = (self._followed(branch, logits[at : at + 1]) for at, branch in enumerate(self.rows, 1))
        self.rows = list(filter(None, followed))

    def fork(self, ranking: Ranked) -> None:
        """Add one for each choice that gets further with a phrase than the best does, or keeps one whole."""
        main, (best, *others) = ranking.text, ranking.choices
        spent = max(main.status.spent, len(main.tokens) / self._tracker.max_tokens)
        self._wants_letters = bool(main.overtime) or len(main.tokens) >= _PATIENCE or spent > 0.5
        gain = self._gain(best.status)
        self.rows += [
            Branch(ranking.taking(one), len(main.tokens), one.regret - best.regret)
            for one in others
            if self._gain(one.status) > gain or (one.status.guided and not best.status.guided)
        ]

    def judged(self, main: Text) -> Text:
        """The main row, which a branch may have become. Of the others, those stay that are still worth a row."""
        worthy = [(margin, branch) for branch in self.rows if (margin := self._margin(branch, main)) > 0]
        if main.guarded:
            worthy = [pair for pair in worthy if self._tracker.completion(pair[1].text.position)]
        worthy.sort(key=lambda pair: _UNFINISHED * pair[1].under_way - pair[0])
        self.rows = [branch for _, branch in worthy if not branch.text.ended][:BRANCHES]
        if not worthy:
            return main
        best, waits = worthy[0][1], self._rules.lookahead + main.status.under_way
        wins = best.text.ended or (best.after and (main.ended or best.after >= waits))
        return self._replacing(main, best) if wins else main

    def best(self, main: Text) -> Text | None:
        """For a main row that can go no further: the cheapest branch that has its phrase."""
        whole = [one for one in self.rows if one.after and self._tracker.completion(one.text.position)]
        self.rows = []
        return self._replacing(main, min(whole, key=lambda branch: branch.cost)) if whole else None

    def _replacing(self, main: Text, branch: Branch) -> Text:
        report(self._task, f"For {branch.cost:.1f} nats", branch.start, branch.text, main)
        self.rows = []
        return branch.text

    def _followed(self, branch: Branch, logits: Tensor) -> Branch | None:
        """It finishes its phrase, keeps it whole, and then follows the model."""
        ranking, before = self._ranker.ranked(branch.text._replace(strict=True), logits), branch.text.status
        for choice in ranking.choices:
            keeps = self._met(choice.status) >= self._met(before) and choice.status.bias >= before.bias
            if choice.status.guided if branch.under_way else keeps:
                cost = branch.cost + choice.regret - ranking.choices[0].regret
                return Branch(ranking.taking(choice), branch.start, cost, branch.after + (not branch.under_way))
        return None

    def _met(self, status: Status) -> int:
        return sum(status.met) + status.letters * self._wants_letters

    def _gain(self, status: Status) -> tuple[float, float]:
        return self._met(status) + status.partial, status.bias + status.prospect

    def _price(self, main: Text) -> float:
        rules, status, length = self._rules, main.status, len(main.tokens)
        spent = length / max(1, self._tracker.max_tokens - status.need)
        spent = max(spent, status.spent) if self._task.program.fields else spent  # a string gets no last sentence
        return rules.price + rules.rise * length + _LAST_PRICE * spent**3 + rules.overtime * main.overtime

    def _margin(self, branch: Branch, main: Text) -> float:
        """What it has or may yet gain beyond the main row, less what that has cost."""
        status, unfinished = branch.text.status, not branch.after
        gained = self._met(status) + (unfinished and status.partial > 0) - self._met(main.status)
        bias = status.bias + status.prospect * unfinished - main.status.bias
        return self._price(main) * gained + bias - branch.cost
