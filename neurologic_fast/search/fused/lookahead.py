"""Launches the kernels of neurologic_kernels.step.lookahead."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from neurologic_kernels.building_blocks import (
    Closed,
    Scratch,
    embed_into,
    empty_scan,
    empty_selection,
    launch,
    rows_a_program,
    scan_into,
    select_into,
)  # fmt: skip
from neurologic_kernels.step.lookahead import admit_kernel, follow_kernel

from ...common.tensors import flat, tree_map, unflat
from ...constraints.matching import STOP
from ..lookahead import RolledOut, RolloutPlan
from ..phrases import PhraseStarts
from ..state import RolloutCache
from .common import automaton, dense, widths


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
    selection, stop = empty_selection(upper, ranking.num_beams), automaton(plan.matcher, STOP, plan.matcher.has_stop)
    switches, inherited = (int(plan.constrained), int(inherited is not None)), inherited or trail
    closed, wide = Closed.of(upper.device, special.blocked), widths(plan.matcher)[1]
    table = model.embedding.weight[: len(special.blocked)]
    vectors = table.new_zeros(lanes, table.shape[1]) if lookahead.kind == "soft" else None
    branches, history, scratch = roots.branches, [], Scratch()

    for depth in range(steps):
        if plan.constrained:
            select_into(selection, moving.at_least.view(tasks, n), candidates.group, candidates.valid, candidates.ends)
        each = rows_a_program(n, 64, 1024)
        launch(
            admit_kernel, (tasks, triton.cdiv(n, each)), upper, candidates.group, *selection, phrases.remaining,
            inherited.slots, moving, counts, n, ranking.num_beams, depth, steps, *switches, ROWS=each,
        )  # fmt: skip
        living, count = counts[depth].tolist()  # the one read of this pass
        if depth and not living:
            break
        inputs = model.scale_like_embedding(vectors) if depth and vectors is not None else moving.token
        branches, rows = runner.pool.extend(branches, moving.live, inputs, count, moving.known)
        for places, logits in runner.forward(rows):
            scan_into(scan, logits, closed, picks, places, scratch)
            if vectors is not None and depth + 1 < steps:
                embed_into(vectors, logits, table, lookahead.temperature, special.blocked, places, scratch)
        each = rows_a_program(lanes, max(1, 256 // wide), (1 << 16) // wide)
        launch(
            follow_kernel, (triton.cdiv(lanes, each),), upper, ranking.base, ranking.weight, scan, inherited, phrases,
            branches, special.eos_ids, stop, moving, trail, firsts, lanes, n, depth, steps, spellings,
            branches.path.shape[1], len(special.eos_ids), *switches, int(ranking.as_reward),
            ROWS=each, SPELLINGS=wide, maxnreg=255,
        )  # fmt: skip
        history += [unflat(branches, (lanes, 1))] * (1 if depth else 2)

    starts = [PhraseStarts(its, firsts[:, at : at + 1]) for at, its in enumerate(history)]
    return RolledOut(moving.estimate.view(tasks, n), moving.logprob.view(tasks, n), starts, trail)
