"""What the launchers of the step's kernels share."""

from typing import NamedTuple

from torch import Tensor

from neurologic_kernels import TokenText, Trie
from neurologic_kernels.constants import BANS, STOP

from ...common.tensors import Tree, tree_map
from ...constraints.matching import BatchMatcher

# The room that the kernels have for a task's flags and spellings. Each pair is a variant to compile.
WIDTHS = ((16, 64), (256, 256), (1024, 1024))


class KernelAutomaton(NamedTuple):
    """One that is not ``used`` has the tables of another, so that it is no other variant of a kernel."""

    trie: Trie
    text: TokenText
    pitch: int  # twice the width of the trie's table, plus 1: Triton compiles again for a 1 or a multiple of 16
    used: bool


def automaton(matcher: BatchMatcher, column: int, used: bool) -> KernelAutomaton:
    trie, text = matcher.dfa(column if used else BANS)
    return KernelAutomaton(trie, text, 2 * trie.edges.shape[1] + 1, used)


def ban_automata(matcher: BatchMatcher) -> tuple[KernelAutomaton, ...]:
    """The tasks' own bans, and then the long lists, of which there is room for one at least."""
    columns = matcher.ban_columns
    return tuple(
        automaton(matcher, at, at in columns) for at in (BANS, *range(STOP + 1, max([STOP + 1, *columns]) + 1))
    )


def widths(matcher: BatchMatcher) -> tuple[int, int]:
    """Zeros if no kernel has room."""
    flags, spellings = matcher.tables.goal.shape[1], matcher.tables.spellings.length.shape[1]
    return next((room for room in WIDTHS if flags <= room[0] and spellings <= room[1]), (0, 0))


def dense(tree: Tree) -> Tree:
    return tree_map(Tensor.contiguous, tree)
