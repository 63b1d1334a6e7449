"""Launches the kernels of neurologic_kernels.step.fork."""

import triton
from torch import Tensor

from neurologic_kernels.building_blocks import carve, launch, rows_a_program
from neurologic_kernels.step.fork import fork_kernel

from ...common.tensors import leaves, tree_map
from ..settings import Settings
from ..state import Candidates, Expansion, Finished, LookaheadResult, State


def fork(
    settings: Settings,
    state: State,
    expansion: Expansion,
    candidates: Candidates,
    ahead: LookaheadResult,
    finished: Finished,
    columns: Tensor,
) -> State:
    old, (tasks, beams), match = state._replace(finished=None), columns.shape, state.beams.match  # type: ignore[arg-type]
    parts = iter(carve(columns, *((x.dtype, x.shape) for x in leaves(old))))
    new, each, rollout = tree_map(lambda _: next(parts), old), rows_a_program(beams, 8, 1024), state.beams.rollout
    launch(
        fork_kernel, (tasks, triton.cdiv(beams, each)), columns, expansion.active, ahead.rank,
        ahead.rollout if rollout else None, expansion.faulty, settings, candidates, expansion.branches, finished, old,
        new, ahead.rank.shape[1], beams, finished.score.shape[1], state.beams.tokens.shape[2],
        *(x.shape[2] for x in (match.nodes, match.seen, match.met, match.progress)),
        rollout.slots.shape[2] if rollout else 0, ROWS=each, maxnreg=255,
    )  # fmt: skip
    return new._replace(finished=finished)
