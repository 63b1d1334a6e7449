"""Greedy and soft rollouts, which have one branch each. They move on in place. N = R x n candidates."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from neurologic_kernels.building_blocks import (
    AT_END,
    Closed,
    Scratch,
    block,
    embed_into,
    empty_scan,
    empty_selection,
    join,
    kernel,
    launch,
    own_rows,
    rows_a_program,
    scan_into,
    select_into,
    walk,
)  # fmt: skip

from ...constraints.matching import STOP
from ...tensors import flat, tree_map, unflat
from .. import phrases as spec
from ..lookahead import RolledOut, RolloutPlan
from ..phrases import PhraseStarts
from ..state import RolloutCache
from .common import among, automaton, dense

_FLOOR, _TAKEN = tl.constexpr(spec.FLOOR), tl.constexpr(16)


class _Moving(NamedTuple):
    """[N]"""

    live: Tensor
    token: Tensor
    logprob: Tensor
    stop_node: Tensor
    carry: Tensor
    estimate: Tensor
    at_least: Tensor  # the rank by that estimate
    known: Tensor  # this step's slot in the inherited rollout, or -1


@kernel
def _admit_kernel(
    upper: tl.tensor, groups: tl.tensor, columns: tl.tensor, rounds: tl.tensor, remaining: tl.tensor,
    inherited: tl.tensor, moving: tl.tensor, counts: tl.tensor, n: int, beams: int, depth: int, steps: int,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Ends the rollouts whose candidate cannot reach the admission threshold, and counts those that are left."""
    task, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    at, real = task * n + column, column < n
    live = (tl.load(moving.live + at, real, 0) != 0) & (depth < tl.load(remaining + at, real, 0))
    if columns is not None:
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
    if inherited is not None:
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
def _follow_kernel(
    upper: tl.tensor, base: tl.tensor, weight: tl.tensor, scan: tl.tensor, inherited: tl.tensor, phrases: tl.tensor,
    branches: tl.tensor, eos_ids: tl.tensor, stop: tl.tensor, moving: tl.tensor, trail: tl.tensor, firsts: tl.tensor,
    lanes: int, n: int, depth: int, steps: int, spellings: int, path_width: int, n_eos: int, constrained: int,
    AS_REWARD: tl.constexpr, ROWS: tl.constexpr, SPELLINGS: tl.constexpr,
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
    if inherited is not None:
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
        if AS_REWARD:
            counts &= tl.load(phrases.starts + own, has, -1) == token[:, None]
        own_firsts = firsts + lane[:, None] * (steps + 1) * spellings + s
        estimate = _score(picked, counts, length, room, own_firsts + (depth + 1) * spellings, has)
        estimate = tl.maximum(estimate, tl.load(moving.estimate + lane))
        if depth == 0:  # the rest of a phrase under way
            progress = tl.load(phrases.progress + own, has, 0)
            counts = live[:, None] & (progress > 0)
            if AS_REWARD:
                counts &= tl.load(phrases.continues + own, has, -1) == token[:, None]
            rest = tl.load(picks + spellings, has & ran[:, None], 0.0)
            estimate = tl.maximum(estimate, _score(rest, counts, length - progress, room, own_firsts, has))
        gain = estimate
        if AS_REWARD:
            gain = -tl.log(1 - tl.minimum(tl.exp(estimate), 1 - 1e-6))
        at_least = tl.minimum(tl.load(base + lane) + tl.load(weight + lane // n) * gain, tl.load(upper + lane))
        tl.store(moving.estimate + lane, estimate, live)
        tl.store(moving.at_least + lane, at_least, live)

    total += logprob
    tl.store(moving.logprob + lane, total, live)
    tl.store(moving.token + lane, token, live)
    goes_on = live & (total > float("-inf")) & ~among(token, eos_ids, n_eos)
    if stop is not None:
        node, first, _ = walk(stop.trie, stop.text, stop.width, 1, node, carry, token, live, tl.arange(0, 1))
        _, carry, _, _ = join(stop.text.edges, carry, token)
        tl.store(moving.stop_node + lane, node, live)
        tl.store(moving.carry + lane, carry, live)
        goes_on &= tl.min(first, 1) >= AT_END
    tl.store(moving.live + lane, goes_on, real)


def roll_out(plan: RolloutPlan) -> RolledOut:
    lookahead, runner, ranking, special = plan.lookahead, plan.runner, plan.ranking, plan.special
    phrases, roots, candidates, model = (
        dense(plan.phrases),
        tree_map(lambda x: x[:, 0], plan.roots),
        ranking.candidates,
        runner.model,
    )
    (tasks, n), (lanes, spellings), steps = ranking.base.shape, phrases.starts.shape, lookahead.steps
    own = roots.live, roots.token, roots.logprob, roots.stop_node, roots.carry, flat(plan.estimate)
    moving = tree_map(torch.clone, dense(_Moving(*own, flat(ranking.ranks(plan.estimate)), roots.token)))
    upper, inherited = ranking.ranks(torch.zeros_like(plan.estimate)), dense(plan.inherited)
    none = roots.token.new_full((lanes, steps), -1)
    trail = RolloutCache(none, none.clone(), none.float(), upper.new_zeros(lanes, steps, spellings))
    firsts, counts = upper.new_full((lanes, steps + 1, spellings), -torch.inf), roots.carry.new_zeros(steps, 2)
    picks, scan = phrases.picks(0), empty_scan(upper, lanes, 1, 2 * spellings)
    selection = empty_selection(upper, ranking.num_beams) if plan.constrained else None
    stop = automaton(plan.matcher, STOP) if plan.matcher.has_stop else None
    table = model.embedding.weight[: len(special.blocked)]
    vectors = table.new_zeros(lanes, table.shape[1]) if lookahead.kind == "soft" else None
    branches, history, scratch = roots.branches, [], Scratch()

    for depth in range(steps):
        if selection:
            select_into(selection, moving.at_least.view(tasks, n), candidates.group, candidates.valid, candidates.ends)
        each = rows_a_program(n, 64, 1024)
        launch(
            _admit_kernel, (tasks, triton.cdiv(n, each)), upper, candidates.group, *(selection or (None, None)),
            phrases.remaining, inherited.slots if inherited else None, moving, counts, n, ranking.num_beams, depth,
            steps, ROWS=each,
        )  # fmt: skip
        living, count = counts[depth].tolist()  # the one read of this pass
        if depth and not living:
            break
        inputs = model.scale_like_embedding(vectors) if depth and vectors is not None else moving.token
        branches, rows = runner.pool.extend(branches, moving.live, inputs, count, moving.known)
        for places, logits in runner.forward(rows):
            scan_into(scan, logits, Closed(special.blocked), picks, places, scratch)
            if vectors is not None and depth + 1 < steps:
                embed_into(vectors, logits, table, lookahead.temperature, special.blocked, places, scratch)
        each = rows_a_program(lanes, max(1, 256 // block(spellings)), (1 << 16) // block(spellings))
        launch(
            _follow_kernel, (triton.cdiv(lanes, each),), upper, ranking.base, ranking.weight, scan, inherited, phrases,
            branches, special.eos_ids, stop, moving, trail, firsts, lanes, n, depth, steps, spellings,
            branches.path.shape[1], len(special.eos_ids), int(plan.constrained),
            AS_REWARD=ranking.as_reward, ROWS=each, SPELLINGS=block(spellings), maxnreg=255,
        )  # fmt: skip
        history += [unflat(branches, (lanes, 1))] * (1 if depth else 2)

    starts = [PhraseStarts(its, firsts[:, at : at + 1]) for at, its in enumerate(history)]
    return RolledOut(moving.estimate.view(tasks, n), moving.logprob.view(tasks, n), starts, trail)
