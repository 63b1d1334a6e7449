"""Greedy and soft rollouts, which have one branch each. They move on in place. N = R x n candidates."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import AT_END, join, kernel, own_rows
from .common import among, fired

_FLOOR, _TAKEN = tl.constexpr(constants.FLOOR), tl.constexpr(16)


@kernel
def admit_kernel(
    upper: tl.tensor, groups: tl.tensor, columns: tl.tensor, rounds: tl.tensor, remaining: tl.tensor,
    inherited: tl.tensor, moving: tl.tensor, counts: tl.tensor, n: int, beams: int, depth: int, steps: int,
    constrained: int, inherits: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Ends the rollouts whose candidate cannot reach the admission threshold, and counts those that are left."""
    task, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    at, real = task * n + column, column < n
    live = (tl.load(moving.live + at, real, 0) != 0) & (depth < tl.load(remaining + at, real, 0))
    if constrained != 0:
        last = tl.load(rounds + task * beams + beams - 1)
        if last >= 0:  # else the beam has room for all
            group = tl.load(groups + at, real, 0)[:, None]
            earlier, member = tl.full((ROWS,), float("-inf"), tl.float32), tl.full((ROWS,), float("-inf"), tl.float32)
            done = 0
            while done < beams:
                place = task * beams + tl.minimum(done + tl.arange(0, _TAKEN)[None, :], beams - 1)
                taken, its_round = task * n + tl.load(columns + place), tl.load(rounds + place)
                rank = tl.where(group == tl.load(groups + taken), tl.load(moving.at_least + taken), float("-inf"))
                earlier = tl.maximum(earlier, tl.max(tl.where(its_round == last - 1, rank, float("-inf")), 1))
                member = tl.maximum(member, tl.max(tl.where(its_round == last, rank, float("-inf")), 1))
                done += _TAKEN
            member = tl.maximum(
                member, tl.load(moving.at_least + task * n + tl.load(columns + task * beams + beams - 1))
            )
            live &= tl.load(upper + at, real, 0.0) >= tl.where(last > 0, tl.minimum(earlier, member), member)
    known = tl.full((ROWS,), -1, tl.int64)
    if inherits != 0:
        known = tl.load(inherited + at * steps + depth + 1, column < tl.where(depth + 1 < steps, n, 0), -1)
    tl.store(moving.live + at, live, real)
    tl.store(moving.known + at, known, real)
    tl.atomic_add(counts + 2 * depth, tl.sum(live.to(tl.int32)))
    tl.atomic_add(counts + 2 * depth + 1, tl.sum((live & (known < 0)).to(tl.int32)))


@triton.jit
def _score(
    picked: tl.tensor, counts: tl.tensor, length: tl.tensor, room: tl.tensor, first: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The best phrase that is complete in one token. The others go to ``first``."""
    counts &= length <= room
    tl.store(first, tl.where(counts & (length > 1), picked, float("-inf")), mask)
    return tl.max(tl.where(counts & (length == 1), picked, _FLOOR), 1)


@kernel
def follow_kernel(
    upper: tl.tensor, base: tl.tensor, weight: tl.tensor, scan: tl.tensor, inherited: tl.tensor, phrases: tl.tensor,
    branches: tl.tensor, eos_ids: tl.tensor, stop: tl.tensor, moving: tl.tensor, trail: tl.tensor, firsts: tl.tensor,
    lanes: int, n: int, depth: int, steps: int, spellings: int, path_width: int, n_eos: int, constrained: int,
    inherits: int, as_reward: int, ROWS: tl.constexpr, SPELLINGS: tl.constexpr,
) -> None:  # fmt: skip
    lane, real, _ = own_rows(None, lanes, ROWS)
    live, s = real & (tl.load(moving.live + lane) != 0), tl.arange(0, SPELLINGS)[None, :]
    cached, has = live & (tl.load(moving.known + lane) >= 0), real[:, None] & (s < spellings)
    ran, step, own = live & ~cached, lane * steps + depth, lane[:, None] * spellings + s
    total, node, carry = tl.load(moving.logprob + lane), tl.load(moving.stop_node + lane), tl.load(moving.carry + lane)
    tl.debug_barrier()  # several threads read a lane, and must have done so before one of them writes it
    token, logprob = tl.maximum(tl.load(scan.top_ids + lane, ran, 0), 0), tl.load(scan.top_logprobs + lane, ran, 0.0)
    picks = scan.picked + lane[:, None] * 2 * spellings + s
    picked = tl.load(picks, has & ran[:, None], 0.0)
    if inherits != 0:
        token = tl.where(cached, tl.load(inherited.tokens + step + 1, cached, 0), token)
        logprob = tl.where(cached, tl.load(inherited.logprobs + step + 1, cached, 0.0), logprob)
        kept = tl.load(inherited.starts + (step + 1)[:, None] * spellings + s, has & cached[:, None], 0.0)
        picked = tl.where(cached[:, None], kept, picked)
    tip = lane * path_width + tl.load(branches.length + lane) - 1
    tl.store(trail.slots + step, tl.load(branches.path + tip, live, -1), real)
    tl.store(trail.tokens + step, token, real)
    tl.store(trail.logprobs + step, logprob, real)
    tl.store(trail.starts + step[:, None] * spellings + s, picked, has)

    if constrained != 0:
        length, room = tl.load(phrases.length + own, has, 0), tl.load(phrases.remaining + lane)[:, None] - depth
        counts = live[:, None] & (tl.load(phrases.wanted + own, has, 0) != 0)
        if as_reward != 0:
            counts &= tl.load(phrases.starts + own, has, -1) == token[:, None]
        own_firsts = firsts + lane[:, None] * (steps + 1) * spellings + s
        estimate = _score(picked, counts, length, room, own_firsts + (depth + 1) * spellings, has)
        estimate = tl.maximum(estimate, tl.load(moving.estimate + lane))
        if depth == 0:  # the rest of a phrase under way
            progress = tl.load(phrases.progress + own, has, 0)
            counts = live[:, None] & (progress > 0)
            if as_reward != 0:
                counts &= tl.load(phrases.continues + own, has, -1) == token[:, None]
            rest = tl.load(picks + spellings, has & ran[:, None], 0.0)
            estimate = tl.maximum(estimate, _score(rest, counts, length - progress, room, own_firsts, has))
        gain = estimate
        if as_reward != 0:
            gain = -tl.log(1 - tl.minimum(tl.exp(estimate), 1 - 1e-6))
        at_least = tl.minimum(tl.load(base + lane) + tl.load(weight + lane // n) * gain, tl.load(upper + lane))
        tl.store(moving.estimate + lane, estimate, live)
        tl.store(moving.at_least + lane, at_least, live)

    total += logprob
    tl.store(moving.logprob + lane, total, live)
    tl.store(moving.token + lane, token, live)
    goes_on = live & (total > float("-inf")) & ~among(token, eos_ids, n_eos)
    if stop.used != 0:
        node, first = fired(stop, node, carry, token, live)
        carry = join(stop.text.edges, carry, token)[1]
        tl.store(moving.stop_node + lane, node, live)
        tl.store(moving.carry + lane, carry, live)
        goes_on &= first >= AT_END
    tl.store(moving.live + lane, goes_on, real)
