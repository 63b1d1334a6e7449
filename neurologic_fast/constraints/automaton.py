"""Deterministic automata over symbols: a trie for plain phrases, the subset construction for the rest."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from neurologic_kernels import Trie
from neurologic_kernels.trie import AFTER, BEFORE, PAD

from ..common import limits
from ..common.pacing import checkpoint
from .formula import LONGEST_ENDING, Phrase
from .phrases import ANY_CASE, ENDING, PLUS, STAR, MatchRules, forms
from .symbols import CAPITAL, INSIDE, SPACE, UNSPACED, aliases

ROOT = 1  # node 0 is a sink that matches nothing, for the requests of a batch that do not use an automaton
_SAME = bytes(range(256))


class Entry(NamedTuple):
    phrase: Phrase
    flags: tuple[int, ...] = (0,)  # that it raises
    counted: bool = False  # occurrences that raise the same flags may not overlap


class Automaton:
    def __init__(self, classes: np.ndarray, edges: np.ndarray, flags: np.ndarray, found: np.ndarray) -> None:
        self.classes = classes  # [256]: symbol -> column. Column 0 has every symbol that no phrase holds.
        self.edges, self.flags = edges, flags  # [nodes, columns] and [nodes, flags]
        self.found = found  # [nodes]: an entry that ends at each, or -1
        self._tries: dict[torch.device, Trie] = {}

    def start(self, left_context: int) -> int:
        return int(self.edges[ROOT, self.classes[left_context]])

    def trie(self, device: torch.device) -> Trie:
        """It is kept, so that a long ban list is sent to a device once."""
        if device not in self._tries:
            parts = self.classes, self.edges, self.flags, self.flags.any(1)
            self._tries[device] = Trie(*(torch.from_numpy(part).to(device) for part in parts))
        return self._tries[device]

    def path(self, symbols: bytes) -> list[int]:
        """The node after each symbol."""
        node, edge, nodes = ROOT, self.edges.item, []
        checkpoint()
        for column in self.classes[np.frombuffer(symbols, np.uint8)].tolist():
            nodes.append(node := edge(node, column))
        return nodes


class TooManyStates(Exception):
    """Patterns with a star multiply each other's states. They can still be matched on the host, by a lazy automaton."""


def compile_phrases(entries: Sequence[Entry], rules: MatchRules, states: int = limits.PATTERN_STATES) -> Automaton:
    ordinary: list[tuple[bytes, int]] = []
    others: list[tuple[bytes, int]] = []
    for index, entry in enumerate(entries):
        checkpoint()
        for form in forms(entry.phrase, rules):
            (ordinary if form.ordinary and not entry.counted else others).append((form.symbols, index))
    flags = [entry.flags for entry in entries]
    trie = aho_corasick(ordinary, flags, aliases(rules.ban))
    if not others:
        return trie
    limits.check("the number of patterns and counted phrases", len({index for _, index in others}), limits.PATTERNS)
    subsets = Positions(others, entries, aliases(rules.ban)).automaton(trie.flags.shape[1], states)
    return _matmul(trie, subsets) if ordinary else subsets


def aho_corasick(
    patterns: Sequence[tuple[bytes, int]], flags: Sequence[Sequence[int]] = ((0,),), alias: bytes = _SAME
) -> Automaton:
    """A trie with its failure links resolved. Each pattern comes with its entry, which raises ``flags[entry]``."""
    spaced = alias is not _SAME
    alphabet = sorted({PAD}.union(*(symbols for symbols, _ in patterns)))
    columns = np.zeros(256, dtype=np.int32)
    columns[alphabet] = np.arange(1, len(alphabet) + 1)
    children: dict[int, int] = {}  # parent << 8 | symbol -> child
    depths, ends, gaps = [-1, 0], [], {}
    for symbols, _ in patterns:
        checkpoint()
        node, nodes = ROOT, []
        for depth, symbol in enumerate(symbols, 1):
            nodes.append(node := children.setdefault(node << 8 | symbol, len(depths)))
            if node == len(depths):
                depths.append(depth)
        ends.append(node)
        at = -1
        while spaced and (at := symbols.find(SPACE, at + 1)) >= 0:  # one more space leads back into this one
            again = children.setdefault(nodes[at + 2] << 8 | BEFORE, len(depths))
            depths += [at + 4] * (again == len(depths))
            gaps[again] = nodes[at + 1]
        _check_size(len(depths), len(alphabet) + 1)

    raised = np.zeros((len(depths), 1 + max(map(max, flags), default=0)), dtype=bool)
    pairs = [(end, flag) for end, (_, entry) in zip(ends, patterns, strict=True) for flag in flags[entry]]
    raised[tuple(np.array(pairs, dtype=np.int64).reshape(-1, 2).T)] = True
    found = np.full(len(depths), -1)
    found[ends] = [entry for _, entry in patterns]
    edges = np.zeros((len(depths), len(alphabet) + 1), dtype=np.int32)

    # A level at a time: a node starts with the edges of its longest proper suffix, and adds its children.
    keys, levels = np.array([0, 0, *children]), np.array(depths)
    parents, labels, suffix = keys >> 8, columns[keys & 0xFF], np.full(len(keys), ROOT)
    edges[ROOT] = ROOT
    order = np.argsort(levels, kind="stable")
    for level in np.split(order, np.flatnonzero(np.diff(levels[order])) + 1)[2:]:
        suffix[level] = edges[suffix[parents[level]], labels[level]]
        edges[parents[level], labels[level]] = level
        edges[level] = edges[suffix[level]]
        raised[level] |= raised[suffix[level]]
        found[level] = np.maximum(found[level], found[suffix[level]])
    edges[list(gaps), columns[SPACE[1]]] = list(gaps.values())
    edges[:, columns[PAD]] = np.arange(len(keys))
    return Automaton(columns[list(alias)], edges, raised, found)


class Positions:
    """A Glushkov automaton: a position for each symbol of each form, with sets of them as the bits of an integer."""

    def __init__(self, patterns: Sequence[tuple[bytes, int]], entries: Sequence[Entry], alias: bytes) -> None:
        self._entries, self._follow = entries, [0]  # position 0 is the start, and is in every set
        self._reading: dict[frozenset[int], int] = defaultdict(int)  # the positions that read each set of symbols
        self._finals: dict[int, int] = {}  # position -> entry
        self._owned: dict[tuple[int, ...], int] = defaultdict(int)  # by flags
        leads, inner = {INSIDE, CAPITAL, UNSPACED}, set(range(256)) - {BEFORE, AFTER, PAD}
        for symbols, entry in patterns:
            checkpoint()
            first, last, table = len(self._follow), [0], alias if symbols.strip(b"\xfe\xff\n\t ") else _SAME
            if CAPITAL in symbols:  # its case counts
                table = table[:CAPITAL] + bytes([CAPITAL]) + table[CAPITAL + 1 :]
            for at, symbol in enumerate(symbols):
                if symbol == ENDING:
                    letter = last
                    for _ in range(LONGEST_ENDING):
                        letter = self._add(self._add(letter, leads), inner - leads)
                        self._follow[letter[0]] |= 1 << letter[0]
                        last = letter + last
                    continue
                if symbol in (STAR, PLUS):
                    run = self._add(self._add(last, leads), inner)
                    self._follow[run[0]] |= 1 << run[0]
                    last = run + last * (symbol == STAR)
                    continue
                own = alias if at + 1 == len(symbols) or symbol == ANY_CASE else table
                symbol = INSIDE if symbol == ANY_CASE else symbol
                last = self._add(last, {other for other in range(256) if symbol in (other, own[other])})
                if table is not _SAME and symbols.endswith(SPACE, 0, at + 1):
                    self._follow[last[0]] |= 1 << last[0] - 2
            self._finals[last[0]] = entry
            self._owned[entries[entry].flags] |= (1 << len(self._follow)) - (1 << first)

    def _add(self, last: list[int], symbols: set[int]) -> list[int]:
        position = len(self._follow)
        for before in last:
            self._follow[before] |= 1 << position
        self._follow.append(0)
        self._reading[frozenset(symbols)] |= 1 << position
        return [position]

    @functools.cached_property
    def _readers(self) -> list[int]:
        """For each symbol, the positions that read it."""
        return [sum(bits for symbols, bits in self._reading.items() if symbol in symbols) for symbol in range(256)]

    @functools.cached_property
    def _ends(self) -> int:
        return sum(1 << position for position in self._finals)

    def _following(self, positions: int) -> int:
        for entry in (self._entries[self._finals[position]] for position in _bits(positions & self._ends)):
            if entry.counted:
                positions &= ~self._owned[entry.flags] | self._follow[0]  # all but those that have only just begun
        following = self._follow[0]
        for position in _bits(positions):
            following |= self._follow[position]
        return following

    def step(self, positions: int, symbol: int) -> tuple[int, bool]:
        """Also whether a phrase ends there."""
        if symbol == PAD:
            return positions, False
        positions = self._following(positions) & self._readers[symbol]
        return positions, bool(positions & self._ends)

    def left(self, positions: int) -> Iterator[int]:
        """For each that is under way, the positions up to the end of its form."""
        rests = (self._ends >> position for position in _bits(positions & ~self._ends))
        return ((rest & -rest).bit_length() - 1 for rest in rests)

    def automaton(self, n_flags: int, states: int) -> Automaton:
        reading = self._readers
        masks = list(dict.fromkeys([reading[ANY_CASE], *reading]))  # no text holds that symbol
        classes = np.array([len(masks) if s == PAD else masks.index(reading[s]) for s in range(256)], dtype=np.int32)
        sets, numbers, edges, ended = [0], {0: ROOT}, [[0] * (len(masks) + 1)], [[]]  # type: ignore[var-annotated]
        for node, positions in enumerate(sets, ROOT):
            checkpoint()
            ended.append([self._finals[position] for position in _bits(positions & self._ends)])
            following = self._following(positions)
            for target in (following & mask for mask in masks):
                if target not in numbers:
                    numbers[target] = ROOT + len(sets)
                    sets.append(target)
            edges.append([*(numbers[following & mask] for mask in masks), node])
            if len(sets) > states:
                raise TooManyStates
        flags = np.zeros((len(edges), n_flags), dtype=bool)
        for node, entries in enumerate(ended):
            flags[node, [flag for entry in entries for flag in self._entries[entry].flags]] = True
        return Automaton(classes, np.array(edges, np.int32), flags, np.array([max(e, default=-1) for e in ended]))


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (position := mask.bit_length() - 1)
        mask ^= 1 << position


def _matmul(one: Automaton, other: Automaton) -> Automaton:
    """Both at once. A node is a pair of theirs, as one number."""
    pairs, classes = np.unique(np.stack([one.classes, other.classes]), axis=1, return_inverse=True)

    def targets(keys: np.ndarray) -> np.ndarray:
        return one.edges[keys >> 32][:, pairs[0]].astype(np.int64) << 32 | other.edges[keys & 0xFFFFFFFF][:, pairs[1]]

    keys = frontier = np.array([0, ROOT << 32 | ROOT])
    while len(frontier):
        checkpoint()
        frontier = np.setdiff1d(targets(frontier), keys)
        keys = np.sort(np.concatenate([keys, frontier]))
        _check_size(len(keys), pairs.shape[1])
    ours, theirs = keys >> 32, keys & 0xFFFFFFFF
    return Automaton(
        classes.astype(np.int32).ravel(), np.searchsorted(keys, targets(keys)).astype(np.int32),
        one.flags[ours] | other.flags[theirs], np.maximum(one.found[ours], other.found[theirs]),
    )  # fmt: skip


def _check_size(nodes: int, columns: int) -> None:
    limits.check("the phrase table, in bytes,", 4 * nodes * columns, limits.BAN_TABLE_BYTES)
