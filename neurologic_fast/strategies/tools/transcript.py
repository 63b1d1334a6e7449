"""The tokens of a reply's calls so far. Fixed texts take one pass each, and a choice among them one for each fork."""

import bisect
import itertools
import math
import os
import random
from collections.abc import Collection, Sequence

from ...engine.calls import Calls, Score
from ...search.parts import Part
from ...search.task import Task
from ..own_text import logprobs_of


class NoRoom(Exception):
    pass


class Transcript:
    def __init__(self, task: Task) -> None:
        self._task, self._random = task, random.Random(task.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.parts = task.before
        self.cut = False  # the limit on tokens has shortened something

    @property
    def room(self) -> int:
        return self._task.options.max_new_tokens - len(self.tokens)

    def rest(self, writes: Part = "nothing") -> Task:
        return self._task.aside(self.tokens, self.parts, writes)

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self.tokens, self.logprobs = [*self.tokens, *tokens], [*self.logprobs, *logprobs[: len(tokens)]]

    def add_within(self, text: str, tokens: Sequence[int], logprobs: Sequence[float]) -> str:
        """Adds the tokens that lie wholly within ``text``, which they begin with, and gives the rest of it.

        A token often joins the end of one thing to the start of the next, so that rest is written with what follows.
        """
        vocabulary = self._task.program.vocabulary
        ends = list(itertools.accumulate(len(vocabulary.shown_piece(token)) for token in tokens))
        count = bisect.bisect(ends, len(text.encode()))
        while not text.startswith(written := vocabulary.shown(tokens[:count])):
            count -= 1
        self.add(tokens[:count], logprobs)
        return text[len(written) :]

    def back_to(self, length: int) -> None:
        self.tokens, self.logprobs = self.tokens[:length], self.logprobs[:length]

    def choose(self, ways: Sequence[Sequence[int]], endings: Collection[int] = (), spare: int = 0) -> Calls[int]:
        """Write the way that the model prefers, of those that leave ``spare`` tokens, and give its number.

        The ways that are ``endings`` need no spare tokens, and stand for whatever else the model would write.
        """
        alive = {at: list(way) for at, way in enumerate(ways) if len(way) + spare * (at not in endings) <= self.room}
        while alive:
            common = list(os.path.commonprefix(list(alive.values())))  # noqa: RUF071
            if whole := [at for at, way in alive.items() if way == common]:
                self.add(common, (yield from logprobs_of(self.rest(), common)))
                return whole[0]
            forks = list(dict.fromkeys(way[len(common)] for way in alive.values()))
            *rows, last = yield Score(self.rest(), [*common, forks[0]], forks, likeliest=1)
            logprobs, (likeliest, _) = dict(zip(forks, last[1:-1], strict=True)), last[-1]
            going_on = {way[len(common)] for at, way in alive.items() if at not in endings}
            token = self._fork(logprobs, going_on, likeliest)
            self.add([*common, token], [*(row[0] for row in rows), logprobs[token]])
            alive = {at: way[len(common) + 1 :] for at, way in alive.items() if way[len(common)] == token}
        raise NoRoom

    def _fork(self, logprobs: dict[int, float], going_on: Collection[int], likeliest: int) -> int:
        options, ends = self._task.options, [token for token in logprobs if token not in going_on]
        scores = {token: logprobs[token] for token in going_on}
        if ends:
            rest = math.log(max(1e-9, 1 - sum(map(math.exp, scores.values()))))
            scores[max(ends, key=logprobs.__getitem__)] = (
                rest if options.do_sample or likeliest not in scores else -math.inf
            )
        if not options.do_sample:
            return max(scores, key=scores.__getitem__)
        best = max(scores.values())
        shares = {token: math.exp((score - best) / options.temperature) for token, score in sorted(scores.items())}
        order, left, kept = (
            sorted(shares, key=shares.__getitem__, reverse=True),
            options.top_p * sum(shares.values()),
            [],
        )
        for token in order[: options.top_k or None]:
            if left > 0 and shares[token] >= options.min_p:
                kept.append(token)
            left -= shares[token]
        return self._random.choices(kept, [shares[token] for token in kept])[0]
