"""Finite sets of sequences, read from the left one symbol at a time.

What may follow a symbol is again such a set (Brzozowski's derivative). Sets that are built alike get the same
number, so the numbers are the states of a deterministic automaton, of which only the visited part is ever made.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..common import limits
from ..common.pacing import checkpoint
from .order import children_first

END = 0  # holds only the empty sequence
NONE = 1  # holds nothing


class _Symbol(NamedTuple):
    value: Any


_Node = _Symbol | tuple[int, int] | frozenset[int] | None  # a symbol, one set after another, a union, or END


class Languages:
    def __init__(self) -> None:
        self._nodes: list[_Node] = [None, frozenset()]
        self._numbers: dict[_Node, int] = {None: END, frozenset(): NONE}
        self._moves: dict[int, dict[Any, int]] = {END: {}}
        self.lengths = [1, 0]  # of each set: bit n says that it has a sequence of n symbols

    def symbol(self, value: Any) -> int:
        return self._number(_Symbol(value), 2)

    def then(self, head: int, tail: int) -> int:
        if END in (head, tail):
            return head + tail
        return self._number((head, tail), _sums(self.lengths[head], self.lengths[tail]))

    def sequence(self, parts: Sequence[int]) -> int:
        return functools.reduce(lambda tail, head: self.then(head, tail), reversed(parts), END)

    def either(self, parts: Iterable[int]) -> int:
        members: set[int] = set()
        lengths = 0
        for part in parts:
            node = self._nodes[part]
            members.update(node if isinstance(node, frozenset) else (part,))
            lengths |= self.lengths[part]
        return members.pop() if len(members) == 1 else self._number(frozenset(members), lengths)

    def moves(self, state: int) -> dict[Any, int]:
        """Each symbol that can come first, and what may follow it."""
        if state not in self._moves:
            for number in children_first([state], self._leading, self._moves):
                self._moves[number] = self._derive(number)
        return self._moves[state]

    def count(self, state: int) -> int:
        counts: dict[int, int] = {}
        for number in children_first([state], lambda number: self.moves(number).values()):
            counts[number] = (self.lengths[number] & 1) + sum(counts[after] for after in self._moves[number].values())
        return counts[state]

    def translated(self, state: int, spell: Callable[[Any], Sequence[Any]]) -> tuple["Languages", int]:
        """The same set with ``spell(symbol)`` in place of each symbol."""
        other, numbers = Languages(), {END: END}
        for number in children_first([state], self._parts, numbers):
            node, parts = self._nodes[number], [numbers[part] for part in self._parts(number)]
            if isinstance(node, _Symbol):
                parts = list(map(other.symbol, spell(node.value)))
            numbers[number] = other.either(parts) if isinstance(node, frozenset) else other.sequence(parts)
        return other, numbers[state]

    def _number(self, node: _Node, lengths: int) -> int:
        checkpoint()
        number = self._numbers.setdefault(node, len(self._nodes))
        if number == len(self._nodes):
            limits.check("the number of states that this forest unfolds into", number, limits.FOREST_STATES)
            self._nodes.append(node)
            self.lengths.append(lengths)
        return number

    def _parts(self, number: int) -> Iterable[int]:
        node = self._nodes[number]
        return () if node is None or isinstance(node, _Symbol) else node

    def _leading(self, number: int) -> Iterable[int]:
        """The parts that the first symbol can come from."""
        node = self._nodes[number]
        return node[:1] if type(node) is tuple and not self.lengths[node[0]] & 1 else self._parts(number)

    def _derive(self, number: int) -> dict[Any, int]:
        node = self._nodes[number]
        if isinstance(node, _Symbol):
            return {node.value: END}
        ways = defaultdict(list)
        for place, part in enumerate(self._leading(number)):
            tail = node[1] if isinstance(node, tuple) and not place else END
            for symbol, rest in self._moves[part].items():
                ways[symbol].append(self.then(rest, tail))
        return {symbol: self.either(rests) if len(rests) > 1 else rests[0] for symbol, rests in ways.items()}


@functools.lru_cache(maxsize=4096)
def _sums(first: int, second: int) -> int:
    """The lengths of one sequence after another, as bit sets."""
    if first.bit_count() > second.bit_count():
        first, second = second, first
    total = 0
    while first:
        lowest = first & -first
        total |= second << lowest.bit_length() - 1
        first ^= lowest
    return total
