"""Find out whether a formula contradicts itself. A rule is a disjunction of signed variable numbers."""

from collections.abc import Sequence

from ..common.pacing import checkpoint

_WORK = (
    400_000  # rules looked at. Past it a formula has the benefit of the doubt, and the search reports what is unmet.
)


def conflict(rules: Sequence[frozenset[int]]) -> list[int]:
    """Indices of rules that cannot hold together, or none. They are as few as can be found quickly."""
    solver, core = _Solver(), list(range(len(rules)))
    if solver.satisfiable(list(rules)):
        return []
    size = len(core)
    while size > 1:
        size, kept = (size + 1) // 2, core
        for at in range(0, len(kept), size):
            dropped = set(kept[at : at + size])
            rest = [index for index in core if index not in dropped]
            core = core if solver.work > _WORK or solver.satisfiable([rules[index] for index in rest]) else rest
    return core


class _Solver:
    """DPLL, on the shortest rule first."""

    work = 0

    def satisfiable(self, rules: list[frozenset[int]]) -> bool:
        stack = [rules]
        while stack:
            checkpoint()
            rules = stack.pop()
            used = frozenset().union(*rules)
            rules = [rule for rule in rules if all(-literal in used for literal in rule)]  # the others are easily met
            if not rules or self.work > _WORK:
                return True
            for literal in min(rules, key=len):
                self.work += len(rules)
                stack.append([rule - {-literal} for rule in rules if literal not in rule])
        return False
