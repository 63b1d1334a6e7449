"""The texts of one call that have been through the model, and their slots in the KV pool."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..runtime.kv_pool import Held
from ..runtime.rows import Branches
from ..runtime.runner import ModelRunner
from ..search.lookup import Guess, Guesser
from ..search.task import Task

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SharedPass:
    """The rows of one step, of all the calls that had a part in it."""

    branches: Branches
    logits: Tensor | None = None


class Texts(NamedTuple):
    texts: Sequence[Ids]
    shared: SharedPass
    first_row: int  # of theirs in it
    guesser: Guesser
    guesses: Mapping[Ids, Guess] = {}  # the texts that the host has guessed, and the call has not asked for yet
    asked: Ids = ()  # the first text of the last answer
    scores: Sequence[list[Any]] = ()  # a Score's answer so far

    @classmethod
    def of(cls, task: Task, prompt: int, runner: ModelRunner) -> Self:
        """``prompt`` is the number of the task's in the KV pool."""
        zero = torch.zeros(1, dtype=torch.int64, device=runner.model.device)
        root = Branches(zero + prompt, zero.new_zeros(1, task.options.max_new_tokens), zero)
        return cls([()], SharedPass(root), 0, Guesser(task, runner.row_cost, runner.model.vocab))

    def knows(self, texts: Sequence[Ids]) -> bool:
        return self.shared.logits is not None and all(text in self.texts for text in texts)

    def row_of(self, text: Ids) -> int:
        return self.first_row + self.texts.index(text)

    def row_with(self, start: Ids) -> int:
        """One whose path holds ``start``."""
        return self.first_row + next(at for at, text in enumerate(self.texts) if text[: len(start)] == start)

    def path(self, text: Ids) -> Tensor:
        return self.shared.branches.path[self.row_with(text)]

    def logits(self, texts: Sequence[Ids]) -> Tensor:
        """[texts, vocab]"""
        assert self.shared.logits is not None
        return end_to_end([self.shared.logits[row : row + 1] for row in map(self.row_of, texts)])


def held_slots(calls: Iterable[Texts]) -> list[Held]:
    """One for each pass, unless some of its calls have left."""
    passes: dict[SharedPass, list[slice]] = {}
    for one in calls:
        passes.setdefault(one.shared, []).append(slice(one.first_row, one.first_row + len(one.texts)))
    held = []
    for shared, spans in passes.items():
        _, path, length = shared.branches
        whole = sum(span.stop - span.start for span in spans) == len(path)
        parts = [(path, length)] if whole else [(path[span], length[span]) for span in spans]
        held += [Held(own, lengths, ones(len(own), own.device)) for own, lengths in parts]
    return held


def end_to_end(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@functools.cache
def ones(rows: int, device: torch.device) -> Tensor:
    return torch.ones(rows, dtype=torch.bool, device=device)
