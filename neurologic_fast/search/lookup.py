"""Guesses at the tokens that a text will go on with. They only fill a pass, so a wrong one changes no text."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.row_cost import RowCost
from .task import Task

_LONGEST = 32  # tokens of a match that are looked at
_PRIOR = 4  # trials that the length of a match counts for, beside the text's own record
_GAP = -1  # between two sources


class Guess(NamedTuple):
    token: int
    match: int  # tokens before it that agree with its source. 0 if the constraints ask for it.
    predicted: bool = False  # that source is the caller's prediction


class Guesser:
    """For one task. It goes on from the longest match with the source, baseline, prompt, text or prediction."""

    def __init__(self, task: Task, cost: RowCost, vocab: int) -> None:
        self._task, self._cost, self._vocab = task, cost, vocab
        source = task.source if isinstance(task.source, list) else ()  # it may be audio
        self._prompt = np.array([*source, _GAP, *task.baseline, _GAP, *task.prompt], np.int64)
        start = task.prompt[: len(task.prompt) - task.written + task.hidden][-_LONGEST // 2 :]
        self._prediction = np.array([_GAP, *start, *task.prediction] if task.prediction else [], np.int64)
        self._trials, self._hits = collections.Counter[int](), collections.Counter[int]()
        self._last: tuple[tuple[int, ...], list[Guess]] = (), []

    def guesses(
        self, texts: Sequence[tuple[int, ...]], expected: Sequence[Sequence[int]], rows: int
    ) -> list[list[Guess]]:
        """A chain for each text, that begins with its ``expected`` tokens. The pass has so many ``rows`` without them.

        The chains are equally long, since a pass is saved only if every text goes on as guessed.
        """
        cost, width = self._cost, len(texts)
        if not self._task.speculative or rows > cost.free:
            return [[] for _ in texts]
        self._learn(texts[0])
        chains = [
            [Guess(token, 0) for token in own] + self._continuation((*text, *own))
            for text, own in itertools.zip_longest(texts, expected, fillvalue=())
        ]
        self._last = texts[0], chains[0]
        room = min(cost.max_guesses // width, self._task.options.max_new_tokens - max(map(len, texts)) - 1)
        tokens, chance, rates = float(rows), 1.0, [rows / cost.of(rows)]
        for count, guesses in zip(range(1, room + 1), zip(*chains, strict=False), strict=False):
            chance *= math.prod(map(self._chance, guesses))
            tokens += chance * width
            rates.append(tokens / (cost.of(rows + count * width) + cost.chain))
        return [chain[: int(np.argmax(rates))] for chain in chains]

    def _learn(self, text: tuple[int, ...]) -> None:
        """From the last chain, whether or not it was run."""
        before, chain = self._last
        for guess, token in zip(chain, text[len(before) :] if text[: len(before)] == before else (), strict=False):
            self._trials[guess.match.bit_length()] += 1
            if guess.token != token:
                return
            self._hits[guess.match.bit_length()] += 1

    def _chance(self, guess: Guess) -> float:
        prior, kind = guess.match**2 / (guess.match**2 + 12) if guess.match else 0.8, guess.match.bit_length()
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
        following = source[start : start + self._cost.max_guesses].tolist()
        tokens = itertools.takewhile(lambda token: 0 <= token < self._vocab, following)
        return [Guess(token, min(_LONGEST, match + at), predicted) for at, token in enumerate(tokens)]
