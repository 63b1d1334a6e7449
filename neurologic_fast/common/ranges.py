"""First-fit placement of runs of rows in a table."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def place(held: Mapping[Key, range], sizes: Mapping[Key, int]) -> dict[Key, range]:
    """A range for each key of ``sizes`` that ``held`` lacks, in the lowest gap that has room for it."""
    gaps, end = [], 0
    for taken in sorted(filter(None, held.values()), key=lambda taken: taken.start):
        if taken.start > end:
            gaps.append(range(end, taken.start))
        end = taken.stop
    placed = {}
    for key, size in sizes.items():
        if key in held:
            continue
        at = next((at for at, gap in enumerate(gaps) if len(gap) >= size), None)
        if at is None:
            placed[key], end = range(end, end + size), end + size
        else:
            placed[key], gaps[at] = gaps[at][:size], gaps[at][size:]
    return placed


def extent(ranges: Mapping[Key, range]) -> int:
    """The rows that a table needs to hold them."""
    return max((taken.stop for taken in ranges.values()), default=0)
