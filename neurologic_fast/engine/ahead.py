"""On a GPU, the model runs one token ahead of a strategy that chooses its own tokens.

A step scans the logits of the last pass, and the device guesses from that scan what the host will choose. The guesses
go through the model while the host reads the scan and decides. If the strategy then asks for a text that was not
guessed, the next step runs that text, and has no answer for it. So a wrong guess costs one step, and changes no text.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.constants import GUESSES

from ..runtime.kv_pool import Held
from ..runtime.rows import Branches, Rows
from ..runtime.runner import ModelRunner
from ..search.guess import TextScan, deliver, scan_together, upload_together
from .request import RequestSlot
from .texts import ones

_FREE_ROWS = 128  # beyond these a row costs time, and only the model's own choice is guessed


@dataclass(frozen=True, eq=False)
class _Pass:
    """The rows of one step, of all the tasks that had a part in it."""

    branches: Branches
    logits: Tensor | None = None


class Ahead(NamedTuple):
    """The texts that have been through the model for one task: its ``Texts``, as rows of a pass that tasks share."""

    texts: tuple[tuple[int, ...], ...]
    shared: _Pass
    first: int  # their first row in it

    @classmethod
    def of(cls, prompt: int, depth: int, device: torch.device) -> Self:
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        return cls(((),), _Pass(Branches(zero + prompt, zero.new_zeros(1, depth), zero)), 0)

    @property
    def branches(self) -> Branches:
        return Branches(*(part[self.first : self.first + len(self.texts)] for part in self.shared.branches))

    def rows_of(self, texts: Sequence[tuple[int, ...]]) -> list[int] | None:
        """None unless it has the logits of all."""
        known = self.shared.logits is not None and all(text in self.texts for text in texts)
        return [self.first + self.texts.index(text) for text in texts] if known else None

    def parent_of(self, text: tuple[int, ...]) -> int:
        return self.first + next(at for at, old in enumerate(self.texts) if text[:-1] == old[: len(text[:-1])])


def held(tasks: Iterable[Ahead]) -> list[Held]:
    """One for each pass, unless some of its tasks have left."""
    passes: dict[_Pass, list[Ahead]] = {}
    for one in tasks:
        passes.setdefault(one.shared, []).append(one)
    kept = []
    for shared, some in passes.items():
        whole = sum(len(one.texts) for one in some) == len(shared.branches.path)
        kept += [shared.branches] if whole else [one.branches for one in some]
    return [Held(path, length, ones(len(path), path.device)) for _, path, length in kept]


class _Row(NamedTuple):
    parent: int  # among the rows of all the last passes
    before: tuple[int, ...]  # its text, but for a guess
    guess: int | None  # in the guesses of all scans, end to end


class RunAhead:
    """One step of ``tasks``. It queues the scan, and has the ``rows`` for the model. It changes no state."""

    def __init__(self, runner: ModelRunner, tasks: Mapping[RequestSlot, Ahead]) -> None:
        self._runner, self._passes = runner, list(dict.fromkeys(one.shared for one in tasks.values()))
        self._passes.sort(key=lambda one: one.logits is None)  # so that a row has the same number in both
        self._text_scans: list[TextScan] = []
        self._answers: dict[RequestSlot, slice] = {}  # among the scans
        self._plan: dict[RequestSlot, list[_Row]] = {}
        self.rows = [self._extended(self._planned(tasks))] if tasks else []

    def finished(self, logits: Sequence[Tensor]) -> tuple[dict[RequestSlot, Ahead], dict[RequestSlot, Tensor]]:
        """Once the pass of ``rows`` is queued: the tasks' new state, and the answers of those that get one."""
        if not self._plan:
            return {}, {}
        guesses = [token for row in self._read_guesses() for token in row]
        shared, tasks, first = _Pass(self._branches, logits[0]), {}, 0
        for slot, rows in self._plan.items():
            texts = tuple(before if at is None else (*before, guesses[at]) for _, before, at in rows)
            if bias := slot.handle.request.logit_bias:
                bias.add(logits[0][first : first + len(rows)])
            tasks[slot], first = Ahead(texts, shared, first), first + len(rows)
        return tasks, {slot: self._logits[own] for slot, own in self._answers.items()}

    def _read_guesses(self) -> list[list[int]]:
        return deliver(self._read(self._scanned.packed), self._text_scans) if self._text_scans else []

    def _planned(self, tasks: Mapping[RequestSlot, Ahead]) -> list[int]:
        """Returns the row of each scan."""
        sizes = np.cumsum([0, *(len(one.branches.path) for one in self._passes)]).tolist()
        offsets, scanned = dict(zip(self._passes, sizes, strict=False)), list[int]()
        calls = {slot: slot.call.extend for slot in tasks if slot.call.extend}
        wanted = sum(min(GUESSES, 1 + scan.wanted) for call in calls.values() for scan in call.scans)
        maximum = GUESSES if wanted <= _FREE_ROWS else 1
        for slot, call in calls.items():
            task, texts, own, offset = call.task, call.texts, tasks[slot], offsets[tasks[slot].shared]
            if (known := own.rows_of(texts)) is None:
                self._plan[slot] = [_Row(offset + own.parent_of(text), text, None) for text in texts]
                continue
            self._plan[slot], self._answers[slot] = [], slice(len(scanned), len(scanned) + len(texts))
            for row, text, scan in zip(known, texts, call.scans, strict=True):
                guesses = [len(scanned) * GUESSES + at for at in range(min(maximum, 1 + scan.wanted))]
                # At the limit nothing follows. The text then runs again, only to stay in the pool for a step back.
                room = len(text) + 1 < task.options.max_new_tokens
                self._plan[slot] += [_Row(offset + row, text, at) for at in (guesses if room else [None])]
                self._text_scans.append(TextScan(task, text, scan))
                scanned.append(offset + row)
        return scanned

    def _extended(self, scanned: list[int]) -> Rows:
        runner, device = self._runner, self._runner.model.device
        rows = [(slot, row) for slot, own in self._plan.items() for row in own]
        columns = [
            (slot.prompt, len(text) + (guess is not None), parent, (slot.task.prompt[-1], *text[-1:])[-1],
             at if guess is None else len(rows) + guess)
            for at, (slot, (parent, text, guess)) in enumerate(rows)
        ]  # fmt: skip
        arrays = [*np.array(columns, np.int64).T, np.array(scanned, np.int64)]
        prompts, lengths, parents, tokens, sources, text_scans = upload_together(arrays, device)
        if scanned:
            logits = _end_to_end([one.logits for one in self._passes if one.logits is not None])
            self._logits = logits.index_select(0, text_scans)
            self._scanned = scan_together(self._logits, self._text_scans, runner.backend)
            self._read = runner.checkpoint()
            tokens = torch.cat([tokens, self._scanned.guesses.view(-1)]).index_select(0, sources)
        depth, paths = max(slot.task.options.max_new_tokens for slot in self._plan), []
        for path in (one.branches.path for one in self._passes):
            paths.append(path if path.shape[1] == depth else torch.nn.functional.pad(path, (0, depth - path.shape[1])))
        branches = Branches(prompts, _end_to_end(paths).index_select(0, parents), lengths)
        self._branches, out = runner.pool.extend(branches, ones(len(rows), device), tokens, len(rows))
        return out


def _end_to_end(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
