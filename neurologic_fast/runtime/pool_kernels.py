"""Launches the kernels of neurologic_kernels.step.pool."""

import torch
import triton
from torch import Tensor

from neurologic_kernels import forward as columns
from neurologic_kernels.building_blocks import carve, launch, rows_a_program
from neurologic_kernels.step.pool import STEPS, append_kernel, fitting_kernel, mark_kernel, sweep_kernel

from .rows import Branches, Rows


def mark(marks: Tensor, value: int, path: Tensor, length: Tensor | None, alive: Tensor) -> None:
    rows, depth = alive.numel(), path.shape[-1]
    each, length = rows_a_program(rows, 16, 1024), None if length is None else length.contiguous()
    grid = triton.cdiv(rows, each), triton.cdiv(depth, STEPS.value)
    launch(mark_kernel, grid, marks, path.contiguous(), length, alive.contiguous(), value, rows, depth, ROWS=each)


def sweep(marks: Tensor, value: int, free: Tensor, used: Tensor, slots: int) -> None:
    launch(sweep_kernel, (1,), marks, free, used, value, slots)


def append(
    branches: Branches,
    active: Tensor,
    known: Tensor | None,
    inputs: Tensor,
    count: int,
    spans: Tensor,
    free: Tensor,
    used: Tensor,
) -> tuple[Branches, Rows, Tensor]:
    """Also the number of slots that are then in use."""
    (rows, depth), soft = branches.path.shape, inputs.is_floating_point()
    shapes = [rows, depth], [rows], [1], [count], [count, columns.PATH + depth]
    path, length, new_used, places, table = carve(active, *((torch.int64, shape) for shape in shapes))
    each, old = rows_a_program(rows, 16, 1024), Branches(*map(Tensor.contiguous, branches))
    launch(
        append_kernel, (triton.cdiv(rows, each),), active.contiguous(), None if known is None else known.contiguous(),
        None if soft else inputs.contiguous(), old, spans, free, used, path, length, new_used, places, table,
        rows, depth, count, ROWS=each,
    )  # fmt: skip
    vectors = inputs.index_select(0, places) if soft else None
    return Branches(branches.prompt, path, length), Rows(places, table, vectors), new_used


def fitting(alive: Tensor, count: int) -> Tensor:
    out, (tasks, beams) = torch.empty_like(alive, memory_format=torch.contiguous_format), alive.shape
    launch(fitting_kernel, (tasks,), alive.contiguous(), out, beams, count)
    return out
