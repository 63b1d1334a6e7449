"""The keys and values of earlier prompts and replies, in a radix tree over their tokens."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST = 16  # tokens. Fewer are prefilled about as fast as they are copied.
_NODE_TOKENS = 256  # bounds what a split copies, and what an eviction loses

Key = tuple[int, int]  # the id of a node's parent, and its own first token
Views = Callable[[int, int], list[Tensor]]  # each layer's [tokens, width], from one position up to another


class _Node(NamedTuple):
    id: int  # stands for all tokens from the root to its end. The root has 0.
    tokens: tuple[int, ...]
    kv: Tensor  # [tokens, the widths of all layers]


class PrefixCache:
    """It holds copies, since attention reads a prompt as one run of slots. A common start is held once."""

    def __init__(self) -> None:
        # The least recently used comes first. A parent is used after its children, so that one is always a leaf.
        self._nodes: OrderedDict[Key, _Node] = OrderedDict()
        self._ids, self._room = itertools.count(1), 0
        self.tokens = 0

    def resize(self, room: int) -> None:
        """Hold at most so many tokens from now on."""
        self._room = max(0, room)
        self._evict(self._room)

    def clear(self) -> None:
        self._nodes, self.tokens = OrderedDict(), 0

    def restore(self, tokens: tuple[int, ...], start: int, targets: Views) -> int:
        """Copy what is known of ``tokens`` from ``start`` on. Returns how many of them are then there."""
        path = list(self._walk(tokens))
        known = path[-1][2] if path else 0
        if known < SHORTEST:
            return start
        for key, begin, end in path:
            if end > start:
                views = targets(max(begin, start), end)
                kv = self._nodes[key].kv[max(0, start - begin) : end - begin]
                torch.split_with_sizes_copy(kv, [view.shape[1] for view in views], 1, out=views)
        self._touch([key for key, _, _ in path])
        return max(start, known)

    def store(self, tokens: tuple[int, ...], sources: Views) -> None:
        """As long a start of ``tokens`` as there is room for."""
        tokens = tokens[: self._room]
        if len(tokens) < SHORTEST:
            return
        path = list(self._walk(tokens))
        keys, parent, known = [key for key, _, _ in path], 0, 0
        if path:
            key, begin, known = path[-1]
            if known < len(tokens) and known - begin < len(self._nodes[key].tokens):
                self._split(key, known - begin)
            parent = self._nodes[key].id
        self._touch(keys)
        self._evict(self._room - (len(tokens) - known))
        for begin in range(known, len(tokens), _NODE_TOKENS):
            own = tokens[begin : begin + _NODE_TOKENS]
            node = _Node(next(self._ids), own, torch.cat(sources(begin, begin + len(own)), 1))
            keys.append((parent, own[0]))
            self._nodes[keys[-1]], self.tokens, parent = node, self.tokens + len(own), node.id
        self._touch(keys)

    def _walk(self, tokens: tuple[int, ...]) -> Iterator[tuple[Key, int, int]]:
        """The nodes that begin ``tokens``, and the positions between which each agrees with them."""
        parent = at = 0
        while at < len(tokens) and (node := self._nodes.get(key := (parent, tokens[at]))):
            same = common_start(node.tokens, tokens[at : at + len(node.tokens)])
            yield key, at, at + same
            if same < len(node.tokens):
                return
            parent, at = node.id, at + same

    def _split(self, key: Key, at: int) -> None:
        """Into copies, since a view would keep the whole alive after one part is evicted."""
        node = self._nodes[key]
        head = _Node(next(self._ids), node.tokens[:at], node.kv[:at].clone())
        self._nodes[head.id, node.tokens[at]] = _Node(node.id, node.tokens[at:], node.kv[at:].clone())
        self._nodes[key] = head

    def _touch(self, path: Sequence[Key]) -> None:
        for key in reversed(path):
            self._nodes.move_to_end(key)

    def _evict(self, maximum: int) -> None:
        while self._nodes and self.tokens > maximum:
            self.tokens -= len(self._nodes.popitem(last=False)[1].tokens)


def common_start(tokens: Sequence[int], others: Sequence[int]) -> int:
    return len(tokens) if tokens == others else sum(itertools.takewhile(bool, map(operator.eq, tokens, others)))
