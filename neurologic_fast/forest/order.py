"""Walk an acyclic graph without recursion: a forest made from a lattice is as deep as its sentences are long."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=Hashable)


class CycleFound(Exception):
    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes  # each leads to the next, and the last is the first again


def children_first(
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]], known: Container[Node] = ()
) -> Iterator[Node]:
    """Every node below ``roots`` once, after all of its children. It does not enter those that are ``known``."""
    done: set[Node] = set()
    path: dict[Node, None] = {}
    waiting = [iter(roots)]
    while waiting:
        for node in waiting[-1]:
            if node in path:
                open_ = list(path)
                raise CycleFound([*open_[open_.index(node) :], node])
            if node not in done and node not in known:
                path[node] = None
                waiting.append(iter(children(node)))
                break
        else:
            waiting.pop()
            if path:
                node = path.popitem()[0]
                done.add(node)
                yield node
