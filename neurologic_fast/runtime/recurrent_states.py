"""The states of recurrent layers, for a tree of texts.

A state depends only on the tokens so far, and is kept under a digest of them. So rows fork by reading the same one.
Few are kept, since each may take tens of megabytes. Where a row's own is gone, as after backing up far, the tokens
since the last one that is left go through the model again.
"""

import hashlib
import itertools
import os
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.forward import LENGTH, PATH, POSITION, PREFIX_LENGTH, PREFIX_START, TOKEN
from neurologic_kernels.recurrent import StateRows

from .families import Family

RECENT = 8  # states beyond those of the rows, for guesses and for backing up a few tokens
_CHECKPOINT_EVERY = 32  # tokens of a text. Its last two checkpoints stay.
_BEFORE_END = 64  # tokens. A prompt has a checkpoint there, since a hint or another question changes only its end.
_REPLAYED_ROWS = 256  # in one pass
_START = b""

Key = bytes


class _PromptKeys(NamedTuple):
    tokens: Sequence[int]
    keys: list[Key]  # after no token, one token, and so on
    checkpoints: set[Key]


class _Transition(NamedTuple):
    """One token after a state."""

    parent: Key
    key: Key
    row: np.ndarray  # of a pass's table
    vector: Tensor | None  # in place of its token


class RecurrentPass(NamedTuple):
    table: Tensor
    vectors: Tensor | None
    states: StateRows
    replays: bool  # its rows only bring back lost states


class RecurrentStates:
    """Some serve the running rows, and some the prefix cache. Until ``resize``, the rows get all that they need."""

    def __init__(self, model: Family, message_ends: Collection[int]) -> None:
        self._model, self._message_ends = model, message_ends
        self._room: int | None = None
        self._cache_room = 0
        # The least recently used comes first.
        self._working: OrderedDict[Key, Tensor] = OrderedDict()
        self._cached: OrderedDict[Key, Tensor] = OrderedDict()
        self._held: set[Key] = set()  # of the live rows and the prompts. They go last.
        self._slots: dict[int, tuple[Key, int | Tensor]] = {}  # of the tree: the key after each, and its input
        self._prompts: dict[tuple[int, ...], _PromptKeys] = {}

    @property
    def nbytes(self) -> int:
        return (len(self._working) + len(self._cached)) * self._model.state_bytes

    def resize(self, room: int | None) -> None:
        self._room = room
        while room is not None and len(self._working) > room:
            self._evicted()

    def resize_cache(self, room: int) -> None:
        self._cache_room = max(0, room)
        while len(self._cached) > self._cache_room:
            key, state = self._cached.popitem(last=False)
            if key in self._held:
                self._working[key] = state

    def known(self, prefix: tuple[int, ...], tokens: int) -> int:
        """How many of so many first tokens of a prompt need no pass. Where it parts from an earlier text, more may."""
        own = self._prompt(prefix)
        own.checkpoints.add(own.keys[tokens])
        found = next(at for at in range(tokens, -1, -1) if self._has(own.keys[at]))
        self._held.add(own.keys[found])
        return found

    def remember(self, prefix: tuple[int, ...], tokens: Sequence[int]) -> None:
        """Give the prefix cache a prompt's checkpoints, or the state after these further ``tokens``."""
        own = self._prompt(prefix)
        keys = _keys(own.keys[-1], tokens)[-1:] if tokens else own.checkpoints
        for key in keys if self._cache_room else ():
            if key in self._working:
                self._cached[key] = self._working.pop(key)
        self.resize_cache(self._cache_room)

    def retain(self, stored: Mapping[tuple[int, ...], int], paths: Iterable[np.ndarray]) -> None:
        """For the prompts with so many tokens ``stored``, and the live rows' slots. Without a prompt, all go."""
        self._prompts = {prefix: self._prompt(prefix) for prefix in stored}
        self._held = {self._prompts[prefix].keys[tokens] for prefix, tokens in stored.items()}
        for path in filter(len, paths):
            last = (len(path) - 1) // _CHECKPOINT_EVERY * _CHECKPOINT_EVERY
            for slot in (path[max(0, last - _CHECKPOINT_EVERY)], path[last], path[-1]):
                self._touch(key := self._slots.get(int(slot), (_START,))[0])
            self._held.add(key)
        if not stored:
            self._working, self._slots = OrderedDict(), {}

    def clear(self) -> None:
        self._working, self._cached = OrderedDict(), OrderedDict()

    def passes(
        self, table: Tensor, vectors: Tensor | None, head: bool, prefixes: Mapping[int, tuple[int, ...]]
    ) -> Iterator[RecurrentPass]:
        """To be run in order, for the rows of ``table``. ``prefixes`` are the prompts by their first slot.

        If one of them is not run to its end, ``clear`` has to follow.
        """
        prompts = {slot: self._prompt(prefix) for slot, prefix in prefixes.items()}
        rows = enumerate(table.cpu().numpy())
        steps = [self._step(row, None if vectors is None else vectors[at], prompts) for at, row in rows]
        room = max(1, 2 * len(steps) * head + len(self._held) + RECENT if self._room is None else self._room)
        depths: dict[Key, int] = {}  # in the chains of this pass
        for step in steps:
            depths[step.key] = depths.get(step.parent, 0) + 1
            self._touch(step.parent)
        # A state inside a chain is written over by the next row, unless a row forks from it or a guess may fail there.
        forks = {
            step.parent
            for last, step in zip([None, *steps], steps, strict=False)
            if not last or last.key != step.parent
        }
        kept = forks.union(self._held, self._working, *(one.checkpoints for one in prompts.values()))
        guessed = {key for key, depth in depths.items() if head and depth <= RECENT}
        work: list[tuple[bool, _Transition, Tensor | None, Tensor | None]] = []

        def replay(step: _Transition) -> None:
            for lost in self._lost_ancestors(step, prompts):
                work.append((True, lost, *self._advanced(lost, lost.parent not in kept, room)))

        for step in steps if 2 * len(forks) <= room else ():  # all in one pass, if there is room for them
            if step.parent not in depths:
                replay(step)
        for step in steps:
            replay(step)
            in_place = step.parent not in kept and step.parent not in guessed
            work.append((False, step, *self._advanced(step, in_place, room)))
        for replays, group in itertools.groupby(work, lambda one: one[0]):
            some = list(group)
            size = _REPLAYED_ROWS if replays else len(some)
            for at in range(0, len(some), size):
                yield self._pass(replays, *zip(*(one[1:] for one in some[at : at + size]), strict=True))

    def _step(self, row: np.ndarray, vector: Tensor | None, prompts: Mapping[int, _PromptKeys]) -> _Transition:
        if not row[LENGTH]:
            return _Transition(_START, _START, row, vector)
        parent = self._before(row, prompts)
        key = _keys(parent, [int(row[TOKEN])])[-1] if vector is None else os.urandom(16)
        self._slots[int(row[PATH + row[LENGTH] - 1])] = key, int(row[TOKEN]) if vector is None else vector
        return _Transition(parent, key, row, vector)

    def _before(self, row: np.ndarray, prompts: Mapping[int, _PromptKeys]) -> Key:
        if row[LENGTH] > 1:
            return self._slots[int(row[PATH + row[LENGTH] - 2])][0]
        return prompts[row[PREFIX_START]].keys[row[PREFIX_LENGTH]] if row[PREFIX_LENGTH] else _START

    def _lost_ancestors(self, step: _Transition, prompts: Mapping[int, _PromptKeys]) -> list[_Transition]:
        """The rows from the last state that is left up to its parent, oldest first."""
        lost = []
        while not self._has(step.parent):
            row, given = step.row.copy(), None
            row[POSITION] -= 1
            if row[LENGTH] > 1:
                row[LENGTH] -= 1
                given = self._slots[int(row[PATH + row[LENGTH] - 1])][1]
            else:
                row[PREFIX_LENGTH] -= 1
                row[PATH], given = row[PREFIX_START] + row[POSITION], prompts[row[PREFIX_START]].tokens[row[POSITION]]
            row[TOKEN], vector = (0, given) if isinstance(given, Tensor) else (given, None)
            lost.append(step := _Transition(self._before(row, prompts), step.parent, row, vector))
        return lost[::-1]

    def _advanced(self, step: _Transition, in_place: bool, room: int) -> tuple[Tensor | None, Tensor | None]:
        """The state that it reads, and the one that it writes."""
        if step.key == _START:
            return None, None
        self._touch(step.parent)
        read = self._working.get(step.parent, self._cached.get(step.parent))
        if not self._has(step.key):
            if in_place and step.parent in self._working:
                self._working[step.key] = self._working.pop(step.parent)
            elif len(self._working) >= room:
                self._working[step.key] = self._evicted()
            else:
                width, device = self._model.state_width, self._model.device
                self._working[step.key] = torch.empty(width, dtype=torch.float32, device=device)
        self._touch(step.key)
        return read, self._working.get(step.key, self._cached.get(step.key))

    def _pass(
        self,
        replays: bool,
        steps: Sequence[_Transition],
        reads: Sequence[Tensor | None],
        writes: Sequence[Tensor | None],
    ) -> RecurrentPass:
        states = [state for state in dict.fromkeys([*reads, *writes]) if state is not None]
        numbers = {None: -1} | {state: at for at, state in enumerate(states)}
        table, vectors = torch.from_numpy(np.stack([step.row for step in steps])).to(self._model.device), None
        if any(step.vector is not None for step in steps):
            pairs = zip(steps, self._model.embedding(table[:, TOKEN]), strict=True)
            vectors = torch.stack([own if step.vector is None else step.vector for step, own in pairs])
        return RecurrentPass(
            table, vectors, StateRows(states, *([numbers[one] for one in some] for some in (reads, writes))), replays
        )

    def _prompt(self, prefix: tuple[int, ...]) -> _PromptKeys:
        if prefix not in self._prompts:
            keys = _keys(_START, prefix)
            ends = [at for at, token in enumerate(prefix, 1) if token in self._message_ends]
            places = [*ends[:1], *ends[-2:], max(0, len(prefix) - _BEFORE_END), len(prefix)]
            self._prompts[prefix] = _PromptKeys(prefix, keys, {keys[at] for at in places})
        return self._prompts[prefix]

    def _has(self, key: Key) -> bool:
        return key == _START or key in self._working or key in self._cached

    def _touch(self, key: Key) -> None:
        for states in (self._working, self._cached):
            if key in states:
                states.move_to_end(key)

    def _evicted(self) -> Tensor:
        spare = (key for key in self._working if key not in self._held)
        return self._working.pop(next(spare, next(iter(self._working))))


def _keys(start: Key, tokens: Iterable[int]) -> list[Key]:
    def following(key: Key, token: int) -> Key:
        return hashlib.blake2b(key + token.to_bytes(4), digest_size=16).digest()

    return list(itertools.accumulate(tokens, following, initial=start))
