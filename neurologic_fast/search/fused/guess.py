"""Launches the kernel of neurologic_kernels.step.guess, after those of the scan."""

from typing import Any

import torch
import triton
from torch import Tensor

from neurologic_kernels import Scan
from neurologic_kernels.building_blocks import (
    Closed,
    Repeats,
    Scratch,
    absent,
    carve,
    in_order,
    launch,
    merge_into,
    rows_a_program,
    scan_penalized,
    scan_tiles,
)  # fmt: skip
from neurologic_kernels.constants import GUESSES
from neurologic_kernels.step.guess import guess_kernel


def scan_and_guess(
    logits: Tensor, k: int, blocked: Tensor, inputs: Any, gumbel: Tensor | None
) -> tuple[Tensor, Tensor]:
    """``inputs`` is the reference's ``Inputs``, and the result its ``Scanned``."""
    (rows, picks), f32, i64 = inputs.pick.shape, torch.float32, torch.int64
    closed, places = Closed.of(logits.device, blocked), in_order(logits)
    if inputs.seen.shape[1]:
        scanned = scan_penalized(logits, None, closed, places, Repeats(inputs.penalty, inputs.seen, inputs.seen[:, :0]))
    else:
        scanned = scan_tiles(logits, closed, places, Scratch())
    *parts, guesses, packed = carve(
        logits, (f32, [rows]), (i64, [rows, k]), (f32, [rows, k]), (f32, [rows, picks]),
        (i64, [rows, GUESSES]), (f32, [rows, GUESSES + 1 + 2 * k + picks]),
    )  # fmt: skip
    scan, each = Scan(*parts), rows_a_program(rows, 1)
    merge_into(scan, scanned, closed, inputs.pick, places)
    launch(
        guess_kernel, (triton.cdiv(rows, each),), guesses, packed, scan, inputs,
        absent(f32, logits.device) if gumbel is None else gumbel, rows, k, picks, int(gumbel is not None), ROWS=each,
    )  # fmt: skip
    return guesses, packed
