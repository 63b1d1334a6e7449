"""llguidance follows references by recursion, and a long chain of them would overflow its stack."""

import graphlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...common import limits


def check_depth(what: str, references: Mapping[Any, Collection[Any]], limit: int, max_recursive: int) -> None:
    """A walk through a recursion could pass each of its parts, and each that leads into it."""
    depths = dict[Any, int]()
    for part in _bottom_up(references):
        depths[part] = 1 + max((depths[inner] for inner in references.get(part, ())), default=0)
    limits.check(f"the depth of {what}", max([_walked(references), *depths.values()]), limit)
    recursive = len(references.keys() - depths.keys())
    limits.check(f"the depth that the recursion in {what} could reach", recursive, max_recursive)


def unfolded_size(references: Mapping[Any, Collection[Any]]) -> int:
    """Of the largest part, if each reference is replaced by a copy."""
    sizes = dict[Any, int]()
    for part in _bottom_up(references):
        sizes[part] = 1 + sum(sizes[inner] for inner in references.get(part, ()))
    return max(sizes.values(), default=0)


def _bottom_up(references: Mapping[Any, Collection[Any]]) -> Iterator[Any]:
    """The parts that lead into no cycle, each after those that it refers to."""
    sorter = graphlib.TopologicalSorter(references)
    with suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)


def _walked(references: Mapping[Any, Collection[Any]]) -> int:
    """How deep a walk gets that visits each part once, in their order."""
    seen, stack, depth = set(), [iter(references)], 0
    while stack:
        if (part := next(stack[-1], None)) is None:
            stack.pop()
        elif part not in seen:
            seen.add(part)
            depth = max(depth, len(stack))
            stack.append(iter(references.get(part, ())))
    return depth
