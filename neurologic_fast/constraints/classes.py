"""Sort a vocabulary into tokens that a formula cannot tell apart, so that one of each kind can be matched for all."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels import Trie, ban_mask
from neurologic_kernels.trie import BEFORE

from .automaton import Automaton
from .program import Program

_MAX_SETS = 4096  # beyond these, every token is matched for itself


class TokenClasses(NamedTuple):
    """They hold for the formula and the stop strings, but not for bans."""

    of_token: Tensor  # [vocab]
    examples: Tensor  # [classes]: a token of each
    whole: int  # the classes from here on begin inside a character


def token_classes(program: Program, apart: list[int], device: torch.device) -> TokenClasses:
    """A token has a class to itself if it is ``apart``, or if in any state it could end a phrase or a stop string."""
    vocabulary = program.vocabulary
    text = vocabulary.text(program.normalization, device)
    size, inside = text.offsets.diff(), text.edges[:, 0] > 0
    alone = inside.clone()
    if program.automaton:
        trie, zero = _from_any_node(program.automaton, device), size.new_zeros(1)
        alone |= True if trie is None else ban_mask(trie, text, zero, zero)[0]
    spelled = [token for spelling in program.spellings for token in spelling.tokens]
    ending = [token for stop in program.stops for token in vocabulary.holding(stop.encode()[-1:])]
    alone[[token for token in (*apart, *spelled, *ending) if token < len(alone)]] = True

    # Of the others, only the first symbol and the last character matter.
    first = text.symbols[text.offsets[:-1].clamp(max=len(text.symbols) - 1)]
    kind = (first == BEFORE) * (size > 0) + 2 * (size == 0) + 4 * vocabulary.kinds(device)
    kind = kind + 16 * (text.edges[:, 2] < 0) + 32 * (text.edges[:, 2].clamp(min=0) & 3) + 128 * text.edges[:, 3]
    ids = torch.arange(len(size), device=device)
    keys = torch.where(alone, 256 + ids + len(ids) * inside, kind)
    present = torch.zeros(256 + 2 * len(ids), dtype=torch.bool, device=device).index_fill_(0, keys, True)
    of_token = (present.cumsum(0) - 1)[keys]
    shortest = ids.new_zeros(int(present.sum())).scatter_reduce_(
        0, of_token, size * len(ids) + ids, "amin", include_self=False
    )
    return TokenClasses(of_token, shortest % len(ids), len(shortest) - int(inside.sum()))


def _from_any_node(automaton: Automaton, device: torch.device) -> Trie | None:
    """The subset construction from all nodes at once. A boundary that opens a token raises no flag here."""
    edges, accepts = automaton.edges.tolist(), set(np.flatnonzero(automaton.flags.any(1)).tolist())
    sets: list[tuple[frozenset[int], bool]] = [(frozenset(range(len(edges))), False)]
    numbers, table, boundary = {sets[0]: 0}, [], int(automaton.classes[BEFORE])
    for at, (nodes, _) in enumerate(sets):
        if len(sets) > _MAX_SETS:
            return None
        row = []
        for column, targets in enumerate(zip(*map(edges.__getitem__, nodes), strict=True)):
            after = (
                frozenset(targets),
                not accepts.isdisjoint(targets) and bool(at or not boundary or column != boundary),
            )
            row.append(numbers.setdefault(after, len(sets)))
            sets += [after] * (row[-1] == len(sets))
        table.append(row)
    fires = torch.tensor([fired for _, fired in sets], device=device)
    classes, rows = (
        torch.from_numpy(automaton.classes).to(device),
        torch.tensor(table, dtype=torch.int32, device=device),
    )
    return Trie(classes, rows, fires[:, None], fires)
