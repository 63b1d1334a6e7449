"""A word lattice as rules: a node for each state, which stands for the ways from there to the end."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from ..errors import ForestError
from .order import CycleFound, children_first
from .text import Part, Rules, split_words


def lattice_rules(arcs: Iterable[Any], start: Hashable, end: Hashable) -> Rules:
    """Each node comes after those that it names. States that cannot reach ``end`` are left out."""
    leaving: dict[Hashable, list[tuple[Hashable, tuple[str, ...]]]] = defaultdict(list)
    for number, arc in enumerate(arcs, 1):
        if not (isinstance(arc, tuple | list) and len(arc) == 3 and isinstance(arc[2], str)):
            raise ForestError(f"arc {number} must be (from, to, words), not {arc!r:.60}")
        leaving[arc[0]].append((arc[1], split_words(arc[2])))
    try:
        order = list(children_first([start], lambda state: [to for to, _ in leaving[state]]))
    except CycleFound as cycle:
        raise ForestError(f"the lattice has a cycle: {' -> '.join(map(repr, cycle.nodes))}") from None
    rules: Rules = {}
    for state in order:
        ways: list[tuple[Part, ...]] = [(*words, (to,)) for to, words in leaving[state] if to in rules]
        if ways or state == end:
            rules[state] = ways or [()]
    if start not in rules:
        raise ForestError(f"the lattice has no path from {start!r} to {end!r}")
    return rules
