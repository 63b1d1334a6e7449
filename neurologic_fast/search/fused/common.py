"""What the launchers of the step's kernels share."""

from typing import NamedTuple

from torch import Tensor

from neurologic_kernels import TokenText, Trie

from ...common.tensors import Tree, tree_map
from ...constraints.matching import BatchMatcher


class Automaton(NamedTuple):
    trie: Trie
    text: TokenText
    width: int  # of the trie's table
    column: int  # in MatchState.nodes


def automaton(matcher: BatchMatcher, column: int) -> Automaton:
    trie, text = matcher.dfa(column)
    return Automaton(trie, text, trie.edges.shape[1], column)


def dense(tree: Tree) -> Tree:
    return tree_map(Tensor.contiguous, tree)
