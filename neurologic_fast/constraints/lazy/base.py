"""A deterministic automaton that counts matches, and builds a state only when a text first reaches it."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ...common.pacing import checkpoint

DEAD = 1 << 24  # what a step adds to the count when no later text can mend it
TEXT_BREAK = "\ud800"  # parts the strings of a JSON value. No valid text holds a surrogate.
_DETOURS = 64  # states that the search for a path may visit beyond its length


class LazyState:
    __slots__ = ("at_end", "distance", "edges", "key", "way")

    def __init__(self, key: Any, at_end: int, distance: int) -> None:
        self.key = key
        self.at_end = at_end  # the matches that would be added if the text ended here
        self.distance = distance  # about how many characters it takes to get one more than those
        self.edges: dict[str, tuple[LazyState, int]] = {}
        self.way: tuple[str, LazyState | None] | None = None  # the first move of its path, and the rest


class LazyAutomaton:
    """A subclass describes a state by a hashable key, and gives ``_step``."""

    bans_early = False  # a token that would leave the text ending in a match too many is refused at once
    can_die = False  # a step can add DEAD

    def __init__(self, start: Hashable) -> None:
        self._nodes: dict[Hashable, LazyState] = {}
        self.root = self.node(start)

    def start(self, before: str) -> LazyState:
        """``before`` is the prompt's last character."""
        return self.root

    def node(self, key: Hashable) -> LazyState:
        return self._nodes.get(key) or self._nodes.setdefault(
            key, LazyState(key, self._at_end(key), self._distance(key))
        )

    def walk(self, node: LazyState, text: str) -> tuple[LazyState, int]:
        """Also the matches on the way that no later text can undo."""
        total = 0
        for char in text:
            node, matches = node.edges.get(char) or self._edge(node, char)
            total += matches
        return node, total

    def count(self, text: str, before: str = "") -> int:
        node, matches = self.walk(self.start(before), text)
        return matches + node.at_end

    def kind(self, char: str) -> Hashable:
        """Characters of one kind take the same edges."""
        return char

    def moves(self, node: LazyState) -> Iterable[str]:
        """Texts that may bring the next match closer, or make the text fit to end."""
        return ()

    def is_narrow(self, node: LazyState) -> bool:
        """Whether so few characters may follow that the first bytes of one have to be put to ``may_begin``."""
        return False

    def may_begin(self, node: LazyState, carry: bytes) -> bool:
        return True

    def path(self, node: LazyState) -> str:
        """A short text that gives one more match, or none."""
        if node.way is None:
            self._find_path(node)
        moves, following = [], node
        while following.way:
            move, rest = following.way
            moves.append(move)
            if rest is None:
                break
            following = rest
        return "".join(moves)

    def _find_path(self, start: LazyState) -> None:
        """Best first, by the distance. The states on the way remember it, since texts keep coming back to them."""
        order, parents = itertools.count(), dict[LazyState, tuple[LazyState, str] | None]({start: None})
        heap = [(start.distance, 0, start)]
        for _ in range(2 * start.distance + _DETOURS):
            if not heap:
                break
            node = heapq.heappop(heap)[2]
            for move in () if node.way and node.way[0] else self.moves(node):
                after, matches = self.walk(node, move)
                if node.at_end < matches + after.at_end < DEAD:
                    node.way = move, None
                    break
                if matches + after.at_end == node.at_end and after not in parents:
                    parents[after] = node, move
                    heapq.heappush(heap, (after.distance, next(order), after))
            if node.way and node.way[0]:
                while parent := parents[node]:
                    parent[0].way, node = (parent[1], node), parent[0]
                return
        start.way = "", None

    def _edge(self, node: LazyState, char: str) -> tuple[LazyState, int]:
        checkpoint()
        key, matches = self._break(node) if char == TEXT_BREAK else self._step(node.key, char)
        return node.edges.setdefault(char, (self.node(key), matches))

    def _break(self, node: LazyState) -> tuple[Hashable, int]:
        return self.root.key, node.at_end

    def _step(self, key: Any, char: str) -> tuple[Hashable, int]:
        raise NotImplementedError

    def _at_end(self, key: Any) -> int:
        return 0

    def _distance(self, key: Any) -> int:
        return 1


class Alternation(LazyAutomaton):
    """The matches of several. With ``apart``, a match restarts the others, so that two that overlap count once."""

    bans_early = True

    def __init__(self, parts: Sequence[LazyAutomaton], apart: bool) -> None:
        self._parts, self._apart = parts, apart
        super().__init__(tuple(part.root for part in parts))

    def start(self, before: str) -> LazyState:
        return self.node(tuple(part.start(before) for part in self._parts))

    def kind(self, char: str) -> Hashable:
        return tuple(part.kind(char) for part in self._parts)

    def moves(self, node: LazyState) -> Iterable[str]:
        return dict.fromkeys(move for part, own in zip(self._parts, node.key, strict=True) for move in part.moves(own))

    def _step(self, key: tuple[LazyState, ...], char: str) -> tuple[Hashable, int]:
        steps = [part.walk(node, char) for part, node in zip(self._parts, key, strict=True)]
        matches = [matches for _, matches in steps]
        if not self._apart or not any(matches):
            return tuple(node for node, _ in steps), sum(matches)
        first = matches.index(max(matches))
        # What the others have begun reaches back into the match, so they must not finish it.
        nodes = (steps[at][0] if at == first else part.start(char) for at, part in enumerate(self._parts))
        return tuple(nodes), matches[first]

    def _at_end(self, key: tuple[LazyState, ...]) -> int:
        return (max if self._apart else sum)(node.at_end for node in key)

    def _distance(self, key: tuple[LazyState, ...]) -> int:
        return min(node.distance for node in key)
