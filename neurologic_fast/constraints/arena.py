"""The automata of the programs in use, on a device. A node keeps its number for as long as its program stays."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch

from neurologic_kernels import Trie

from ..common.ranges import extent, place
from ..common.tensors import upload
from .automaton import Automaton, aho_corasick
from .program import Program

_SINK = aho_corasick([])  # at node 0, where a request stays that has no such automaton


class _Table(NamedTuple):
    trie: Trie
    alphabet: np.ndarray  # the symbols of columns 1, 2, ...


class TrieArena:
    """Many automata as one table."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nodes: dict[Automaton, range] = {}
        self._table: _Table | None = None

    def __len__(self) -> int:
        return len(self._nodes.keys() - {_SINK})

    @property
    def trie(self) -> Trie:
        assert self._table
        return self._table.trie

    def start(self, automaton: Automaton | None, left_context: int) -> int:
        return self._nodes[automaton].start + automaton.start(left_context) if automaton else 0

    def add(self, automata: Iterable[Automaton]) -> None:
        new = place(self._nodes, {automaton: len(automaton.edges) for automaton in (_SINK, *automata)})
        if not new:
            return
        nodes, table = self._nodes | new, self._table
        alphabet = np.flatnonzero(np.any([automaton.classes for automaton in nodes], axis=0))
        flags = max(automaton.flags.shape[1] for automaton in nodes)
        if not (
            table
            and extent(nodes) <= len(table.trie.edges)
            and flags <= table.trie.flags.shape[1]
            and np.isin(alphabet, table.alphabet).all()
        ):
            table, new = self._allocate(extent(nodes) * (2 if table else 1), alphabet, flags), nodes
        for automaton, rows in new.items():
            edges = automaton.edges[:, [0, *automaton.classes[table.alphabet]]] + rows.start
            raised = np.zeros((len(edges), table.trie.flags.shape[1]), dtype=bool)
            raised[:, : automaton.flags.shape[1]] = automaton.flags
            for target, source in zip(table.trie[1:], (edges, raised, raised.any(1)), strict=True):
                target[rows.start : rows.stop].copy_(torch.from_numpy(source), non_blocking=True)
        self._table = table
        self._nodes = nodes

    def retain(self, automata: Collection[Automaton]) -> None:
        """Remove all others."""
        self._nodes = {one: rows for one, rows in self._nodes.items() if one in automata or one is _SINK}

    def clear(self) -> None:
        self._nodes = {}
        self._table = None

    def _allocate(self, nodes: int, alphabet: np.ndarray, flags: int) -> _Table:
        # Triton compiles a kernel again for a width that is no multiple of 16.
        spare = np.flatnonzero(np.bincount(alphabet, minlength=256) == 0)
        alphabet = np.concatenate([alphabet, spare[: -(len(alphabet) + 1) % 16]])
        classes = np.zeros(256, dtype=np.int32)  # column 0: every symbol that no pattern holds
        classes[alphabet] = np.arange(1, len(alphabet) + 1)
        edges = torch.zeros(nodes, len(alphabet) + 1, dtype=torch.int32, device=self._device)
        raised = edges.new_zeros(nodes, flags, dtype=torch.bool)
        return _Table(Trie(upload(torch.from_numpy(classes), self._device), edges, raised, raised.any(1)), alphabet)


class ConstraintArena:
    """The programs in use. A long ban list is not copied here: it has a table of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.formulas = TrieArena(device)
        self.phrases = TrieArena(device)  # bans and stop strings, which have one flag

    def __len__(self) -> int:
        return len(self.formulas) + len(self.phrases)

    def add(self, programs: Collection[Program]) -> None:
        self.formulas.add(_formulas(programs))
        self.phrases.add(_phrases(programs))

    def retain(self, programs: Collection[Program]) -> None:
        """Remove all others. With none left, the tables' memory is freed too."""
        for arena, automata in ((self.formulas, _formulas(programs)), (self.phrases, _phrases(programs))):
            if programs:
                arena.retain(set(automata))
            else:
                arena.clear()


def _formulas(programs: Iterable[Program]) -> list[Automaton]:
    return [program.automaton for program in programs if program.automaton]


def _phrases(programs: Iterable[Program]) -> list[Automaton]:
    return [one for program in programs for one in (program.ban_automaton, program.stop_automaton) if one]
