"""The part of a forest that keeps a request's constraints.

It is worked out before the search, without the model, so that no beam can walk into a branch where a clause is out
of reach or a ban cannot be avoided. The work grows with the pairs of forest and matcher states, not with sentences.
"""

from collections import defaultdict

import torch

from ..common import limits
from ..common.pacing import checkpoint
from ..common.tensors import tree_map
from ..constraints.matching import BatchMatcher
from ..constraints.program import Program
from ..errors import ConstraintError
from ..forest.language import END, NONE, Languages

_CHUNK = 1 << 13  # arcs matched at a time
Pair = tuple[int, bytes]  # the forest's state and the matcher's
_DONE: Pair = END, b""


def intersect(tokens: Languages, root: int, constraints: Program, prompt: list[int]) -> int:
    """Every sequence of ``root`` closes with an end id."""
    matcher, start = BatchMatcher.of([constraints]), (root, b"")
    arcs: dict[Pair, list[tuple[int, Pair]]] = defaultdict(list)
    frontier, states, seen, total = [start], matcher.start([prompt]), {start}, 0
    ever_met = None  # the clauses that some sentence without a breach meets
    while frontier:
        checkpoint()
        moves = [(row, *move) for row, (state, _) in enumerate(frontier) for move in tokens.moves(state).items()]
        total += len(moves)
        limits.check("the number of arcs in this forest under these constraints", total, limits.FOREST_STATES)
        following, parts = [], []
        for at in range(0, len(moves), _CHUNK):
            some = moves[at : at + _CHUNK]
            rows, offered, rests = torch.tensor(some).T.contiguous()
            match = matcher.advance(states.select(rows[None]), offered[None, :, None], track=False, allow_pending=True)
            after, ended = match.state, (rests == END) & match.can_end[0]
            if ended.any():
                met = after.met[0, ended].any(0)
                ever_met = met if ever_met is None else ever_met | met
            keys = torch.cat([after.nodes[0], after.carry[0, :, None], after.seen[0].int()], 1).numpy()
            fresh = []
            for index in torch.where(rests == END, match.satisfied[0], match.allowed[0]).nonzero()[:, 0].tolist():
                row, token, rest = some[index]
                pair = _DONE if rest == END else (rest, keys[index].tobytes())
                arcs[frontier[row]].append((token, pair))
                if rest != END and pair not in seen:
                    seen.add(pair)
                    following.append(pair)
                    fresh.append(index)
            parts.append(after.select(torch.tensor([fresh], dtype=torch.int64)))
        frontier, states = following, tree_map(lambda *pieces: torch.cat(pieces, 1), *parts)

    kept = {_DONE: END}
    for pair in sorted(arcs, key=lambda pair: tokens.lengths[pair[0]]):  # an arc shortens the longest way on
        ways = [tokens.then(tokens.symbol(token), kept[after]) for token, after in arcs[pair] if after in kept]
        if (state := tokens.either(ways)) != NONE:
            kept[pair] = state
    if start not in kept:
        raise ConstraintError(_why_none(constraints, None if ever_met is None else ever_met.tolist()))
    return kept[start]


def _why_none(constraints: Program, ever_met: list[bool] | None) -> str:
    if ever_met is None:
        return "every sentence of the forest holds a banned phrase, or breaks the order or a negation of the clauses"
    never = [clause for clause, met in zip(constraints.clauses, ever_met, strict=False) if not met]
    allowed = " without a banned phrase" * bool(constraints.ban_lists)
    what = " or ".join(map(repr, never)) if never else f"all of {constraints.clauses!r} at once"
    return f"no sentence of the forest{allowed} meets {what}"
