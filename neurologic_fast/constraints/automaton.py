"""Aho-Corasick automata over symbols."""

from collections.abc import Sequence

import numpy as np
import torch

from neurologic_kernels import Trie
from neurologic_kernels.trie import AFTER, PAD

from .. import limits

ROOT = 1  # node 0 is a sink that matches nothing, for the requests of a batch that do not use an automaton


class Automaton:
    """A trie of ``patterns`` with its failure links resolved. Pattern i raises flag ``flags[i]``, by default 0."""

    def __init__(self, patterns: Sequence[bytes], flags: Sequence[int] | None = None) -> None:
        alphabet = sorted({PAD}.union(*patterns))
        self.classes = np.zeros(256, dtype=np.int32)  # column 0: every symbol that no pattern holds
        self.classes[alphabet] = np.arange(1, len(alphabet) + 1)
        children: dict[int, int] = {}  # parent << 8 | symbol -> child
        depths, ends = [-1, 0], []
        for symbols in patterns:
            node = ROOT
            for depth, symbol in enumerate(symbols, 1):
                node = children.setdefault(node << 8 | symbol, len(depths))
                if node == len(depths):
                    depths.append(depth)
            ends.append(node)
            limits.check("the phrase table, in bytes,", 4 * len(depths) * (len(alphabet) + 1), limits.BAN_TABLE_BYTES)

        self.flags = np.zeros((len(depths), 1 + max(flags or [0])), dtype=bool)
        self.flags[ends, flags or 0] = True
        self._found = np.full(len(depths), -1)  # a pattern that ends at each node
        self._found[ends] = np.arange(len(ends))
        self.edges = np.zeros((len(depths), len(alphabet) + 1), dtype=np.int32)
        self._tries: dict[torch.device, Trie] = {}
        self._link(np.array([0, 0, *children]), np.array(depths))

    def _link(self, keys: np.ndarray, depths: np.ndarray) -> None:
        """A level at a time: a node starts with the edges of its longest proper suffix, and adds its children."""
        parents, columns = keys >> 8, self.classes[keys & 0xFF]
        suffix = np.full(len(keys), ROOT)
        self.edges[ROOT] = ROOT
        order = np.argsort(depths, kind="stable")
        for level in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)[2:]:
            suffix[level] = self.edges[suffix[parents[level]], columns[level]]
            self.edges[parents[level], columns[level]] = level
            self.edges[level] = self.edges[suffix[level]]
            self.flags[level] |= self.flags[suffix[level]]
            self._found[level] = np.maximum(self._found[level], self._found[suffix[level]])
        self.edges[:, self.classes[PAD]] = np.arange(len(keys))

    def start(self, at_boundary: bool) -> int:
        return int(self.edges[ROOT, self.classes[AFTER]]) if at_boundary else ROOT

    def trie(self, device: torch.device) -> Trie:
        """It is kept, so that a long ban list is sent to a device once."""
        if device not in self._tries:
            parts = self.classes, self.edges, self.flags, self.flags.any(1)
            self._tries[device] = Trie(*(torch.from_numpy(part).to(device) for part in parts))
        return self._tries[device]

    def find(self, symbols: bytes) -> int | None:
        """The index of a pattern that occurs in ``symbols``."""
        node = ROOT
        for symbol in symbols:
            node = self.edges[node, self.classes[symbol]]
            if self._found[node] >= 0:
                return int(self._found[node])
        return None
