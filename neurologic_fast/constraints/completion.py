"""Ways to meet the clauses that a text still lacks, found without a model."""

import torch

from ..common.tensors import take
from .matching import BatchMatcher, BatchState

_WIDTH = 64
_FILLERS = (",", " and", " a", " the", " ", "-")  # to part two phrases that must not touch, or to add length


def completions(matcher: BatchMatcher, state: BatchState, minimum: int, maximum: int) -> list[list[int]]:
    """A few of the shortest, by a beam search on the tokens still needed. ``state`` is [1, 1], on the host."""
    spelled = map(matcher.vocabulary.spell_shortest, _FILLERS)
    fillers = [ids[0] for ids in spelled if ids and len(ids) == 1]
    written: list[list[int]] = [[]]
    idle, fewest = 0, float("inf")
    for length in range(1, maximum + 1):
        wanted = matcher.next_tokens(state)
        required = matcher.constraint_tokens(wanted)
        tokens = torch.cat([required, required.new_tensor(fillers).expand(1, len(written), -1)], 2)
        match = matcher.advance(state, tokens.clamp(min=0), wanted)
        width, flat_tokens = tokens.shape[2], tokens.flatten().tolist()
        open_ = (match.allowed[0] & (tokens.flatten() >= 0)).nonzero()[:, 0]
        order = open_[match.need[0, open_].argsort(stable=True)].tolist()
        done = [written[i // width] + [flat_tokens[i]] for i in order[:_WIDTH] if match.satisfied[0, i]]
        if done and length >= minimum:
            return done[:4]
        distinct: dict[bytes, int] = {}
        for index in order:
            if not match.stopped[0, index] and len(distinct) < _WIDTH:
                distinct.setdefault(b"".join(part[0, index].numpy().tobytes() for part in match.state), index)
        if not distinct:
            break
        need = int(match.need[0, order[0]])
        idle, fewest = (0, need) if need < fewest or length < minimum else (idle + 1, fewest)
        if idle > 2 * matcher.tables.spellings.tokens.shape[2] + 8:
            break
        written = [written[index // width] + [flat_tokens[index]] for index in distinct.values()]
        state = take(match.state, torch.tensor([list(distinct.values())]))
    return []
