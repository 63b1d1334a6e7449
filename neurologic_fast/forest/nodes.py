"""The AND-OR graph behind a forest."""

from collections import Counter
from collections.abc import Hashable

from ..common import limits
from .language import Languages
from .order import children_first
from .text import Rules

# A word carries the space before it, unless it is attached to the last one: " dog", ".".
Alternative = tuple["str | Node", ...]


class Node:
    """A choice among sequences of words and other nodes. It never changes."""

    __slots__ = ("alternatives", "longest")

    def __init__(self, alternatives: list[Alternative]) -> None:
        self.alternatives = tuple(dict.fromkeys(alternatives))
        self.longest: int = max(
            sum(part.longest if isinstance(part, Node) else 1 for part in parts) for parts in alternatives
        )
        limits.check("the number of words in a forest's longest sentence", self.longest, limits.FOREST_WORDS)

    @classmethod
    def from_rules(cls, rules: Rules) -> "Node":
        built: dict[Hashable, Node] = {}
        for name, ways in rules.items():
            built[name] = cls([tuple(p if isinstance(p, str) else built[p[0]] for p in parts) for parts in ways])
        return next(reversed(built.values()))

    def children(self) -> list["Node"]:
        return [part for parts in self.alternatives for part in parts if isinstance(part, Node)]

    def nodes(self) -> list["Node"]:
        """This node and all below it, children first."""
        return list(children_first([self], Node.children))

    def flattened(self) -> dict["Node", list[Alternative]]:
        """Each node's alternatives, children first. A choice that is only ever one choice of another is merged into it.

        A long chain of those, each with all that lies below it, would take memory by the square.
        """
        nodes = self.nodes()
        uses = Counter(child for node in nodes for child in node.children())
        flat: dict[Node, list[Alternative]] = {}
        for node in nodes:
            lists = [
                flat.pop(parts[0])
                if len(parts) == 1 and isinstance(parts[0], Node) and uses[parts[0]] == 1
                else [parts]
                for parts in node.alternatives
            ]
            flat[node] = longest = max(lists, key=len)
            longest += [parts for some in lists if some is not longest for parts in some]
        return flat

    def language(self, languages: Languages) -> int:
        ids: dict[Node, int] = {}
        for node, alternatives in self.flattened().items():
            ids[node] = languages.either(
                languages.sequence([ids[p] if isinstance(p, Node) else languages.symbol(p) for p in parts])
                for parts in alternatives
            )
        return ids[self]
