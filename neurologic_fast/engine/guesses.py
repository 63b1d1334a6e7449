"""Guesses at the tokens that a text will go on with. They only fill a pass, so a wrong one changes no text."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..search.task import Task

MAX_GUESSES = 15
_LONGEST = 32  # tokens of a match that are looked at
_ROW_COST = 0.25  # of one more row, over that of a pass with one. It is 0.15 in 8 bits, and 0.4 in 4.
_PRIOR = 4  # trials that the length of a match counts for, beside the text's own record
_GAP = -1  # between two sources


class Guess(NamedTuple):
    token: int
    match: int  # tokens before it that agree with its source. 0 if the constraints ask for it.
    predicted: bool = False  # that source is the caller's prediction


class Guesser:
    """For one task. It goes on from the longest match with the prompt, the text or the prediction."""

    def __init__(self, task: Task) -> None:
        start = task.prompt[: len(task.prompt) - task.written + task.hidden]
        self._prompt = np.array(task.prompt, np.int64)
        self._prediction = np.array(
            [_GAP, *start[-_LONGEST // 2 :], *task.prediction] if task.prediction else [], np.int64
        )
        self._trials, self._hits = collections.Counter[int](), collections.Counter[int]()
        self._last: tuple[tuple[int, ...], list[Guess]] = (), []

    def guesses(self, text: tuple[int, ...], expected: Sequence[int], room: int, others: int) -> list[Guess]:
        """Those that are worth their rows, which also delay so many ``others``. The ``expected`` tokens come first."""
        if _ROW_COST * (1 + others) >= 1:
            return []
        self._learn(text)
        chain = [Guess(token, 0) for token in expected] + self._continuation((*text, *expected))
        self._last = text, chain[:MAX_GUESSES]
        tokens = cost = chance = 1.0
        for count, guess in enumerate(chain[: min(room, MAX_GUESSES)]):
            chance *= self._chance(guess)
            if chance < _ROW_COST * (1 + others) * tokens / cost:
                return chain[:count]
            tokens, cost = tokens + chance, cost + _ROW_COST
        return chain[: min(room, MAX_GUESSES)]

    def _learn(self, text: tuple[int, ...]) -> None:
        """From the last chain, whether or not it was run."""
        before, chain = self._last
        for guess, token in zip(chain, text[len(before) :] if text[: len(before)] == before else (), strict=False):
            self._trials[guess.match.bit_length()] += 1
            if guess.token != token:
                return
            self._hits[guess.match.bit_length()] += 1

    def _chance(self, guess: Guess) -> float:
        prior, kind = guess.match / (guess.match + 4) if guess.match else 0.8, guess.match.bit_length()
        return (self._hits[kind] + _PRIOR * prior) / (self._trials[kind] + _PRIOR)

    def _continuation(self, text: tuple[int, ...]) -> list[Guess]:
        """Of two matches that are as long, the later one counts."""
        own = np.concatenate([self._prompt, np.array(text, np.int64)])
        source = np.concatenate([own, self._prediction])
        ends, match = np.flatnonzero(source[:-1] == own[-1]), 1
        ends = ends[ends != len(own) - 1]
        if not len(ends):
            return []
        while match < min(_LONGEST, len(own)):
            longer = ends[(ends >= match) & (source[ends - match] == own[-1 - match])]
            if not len(longer):
                break
            ends, match = longer, match + 1
        start = int(ends[-1]) + 1
        predicted = start > len(own)
        tokens = (source if predicted else own)[start : start + MAX_GUESSES].tolist()
        return [Guess(token, min(_LONGEST, match + at), predicted) for at, token in enumerate(tokens)]
