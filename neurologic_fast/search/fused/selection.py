"""Launches the kernels of neurologic_kernels.step.selection."""

from torch import Tensor

from neurologic_kernels.building_blocks import candidate_block, carve, launch
from neurologic_kernels.step.selection import finish_kernel

from ..settings import Settings
from ..state import Candidates, Finished, State

MAX_PLACES = 256  # finished outputs. More would spill registers.


def finish(settings: Settings, state: State, candidates: Candidates, rank: Tensor) -> Finished:
    old, (tasks, n), beams = state.finished, rank.shape, state.beams._replace(rollout=None)
    new = Finished(*carve(rank, *((x.dtype, x.shape) for x in old)))
    places, depth = old.tokens.shape[1:]
    sizes = candidate_block(n)
    sizes["num_warps"] = max(4, sizes["num_warps"])  # for the copies
    sizes["maxnreg"] = min(255, 2048 // sizes["num_warps"])  # left to itself, ptxas spills to fit a round number
    launch(
        finish_kernel, (tasks,), rank, state.length, settings, candidates, beams, old, new, n, beams.alive.shape[1],
        places, depth, old.met.shape[2], PLACES=MAX_PLACES, **sizes,
    )  # fmt: skip
    return new
