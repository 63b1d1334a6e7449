"""Select: the candidates that end here join the finished outputs."""

import triton.language as tl

from ..building_blocks import column_of, kernel, sort_key
from .common import before, copy_rows, copy_text, power


@kernel
def finish_kernel(
    rank: tl.tensor, lengths: tl.tensor, settings: tl.tensor, candidates: tl.tensor, beams: tl.tensor, old: tl.tensor,
    new: tl.tensor, n: int, num_beams: int, places: int, depth: int, clauses: int,
    BLOCK: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    """Each one that ends is inserted into a sorted list in registers. In most steps there is none."""
    task, column, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PLACES)[None, :]
    length, cell = tl.load(lengths + task) + 1, task * n + column
    contender = tl.load(candidates.valid + cell, column < n, 0) != 0
    contender &= (
        tl.where(length == tl.load(settings.max_new_tokens + task), 0, tl.load(candidates.unmet + cell, contender, 1))
        == 0
    )
    key = sort_key(tl.load(rank + cell, contender, float("-inf")), column)
    ends = tl.load(candidates.ends + cell, contender, 0) != 0

    own, real = task * places + place, place < places
    unmet, score = tl.load(old.unmet + own, real, 1 << 30), tl.load(old.score + own, real, float("-inf"))
    origin = place  # an old place, or ~column
    alpha = tl.load(settings.alpha + task)
    divisor = power(length + tl.load(settings.counted + task), tl.load(settings.length_penalty + task))
    best = tl.max(tl.where(ends, key, -1))
    while (best >= 0) & (tl.sum((key > best).to(tl.int32)) < places):
        at = task * n + column_of(best)
        its_unmet = tl.load(candidates.unmet + at)
        its_score = (alpha * tl.load(candidates.total + at) + (1 - alpha) * tl.load(candidates.verdict + at)) / divisor
        ahead = tl.sum(((unmet < its_unmet) | ((unmet == its_unmet) & (score >= its_score))).to(tl.int32))
        unmet = tl.where(place < ahead, unmet, tl.where(place == ahead, its_unmet, before(unmet)))
        score = tl.where(place < ahead, score, tl.where(place == ahead, its_score, before(score)))
        origin = tl.where(
            place < ahead, origin, tl.where(place == ahead, ~column_of(best).to(tl.int32), before(origin))
        )
        best = tl.max(tl.where(ends & (key < best), key, -1))

    tl.store(new.unmet + own, unmet, real)
    tl.store(new.score + own, score, real)
    done = 0
    while done < places:  # a few places at a time, to stay within the registers
        some = done + tl.arange(0, 16)
        source = tl.gather(tl.reshape(origin, (PLACES,)), tl.minimum(some, PLACES - 1), 0)
        to, stays, joins = task * places + some, (some < places) & (source >= 0), (some < places) & (source < 0)
        kept, came = task * places + source, task * n + ~source
        tl.store(new.length + to, tl.where(stays, tl.load(old.length + kept, stays, 0), length), some < places)
        copy_rows(new.met, old.met, to, kept, stays, clauses)
        copy_rows(new.met, candidates.match.state.met, to, came, joins, clauses)
        token, logprob = (
            tl.load(candidates.token + came, joins, 0),
            tl.load(candidates.token_logprob + came, joins, 0.0),
        )
        copy_text(new, old, to, kept, stays, depth, -1, token, logprob)
        copy_text(new, beams, to, came // (n // num_beams), joins, depth, length - 1, token, logprob)
        done += 16
