"""The scan's first pass with a repetition penalty. search/penalties.py in neurologic_fast has its torch reference."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import carve, kernel, launch, rows_a_program
from .scan import PARTS, TILE, Closed, Tiles, count_tiles, normaliser, own_rows, scan_tile

_SEEN = tl.constexpr(512)


class Repeats(NamedTuple):
    """A task has ``places // tasks`` places. The tokens are filled up with -1."""

    penalty: Tensor  # [tasks]
    prompt: Tensor  # [tasks, any]
    written: Tensor  # [places, any]


@triton.jit
def _lower(
    changed: tl.tensor, logits: tl.tensor, shift: tl.tensor, penalty: tl.tensor, seen: tl.tensor, width: int,
    real: tl.tensor,
) -> None:  # fmt: skip
    """Each value is made from the logit itself, so a token that was seen twice is lowered once."""
    done = 0
    while done < width:
        at = done + tl.arange(0, _SEEN)[None, :]
        token = tl.load(seen + at, real & (at < width), -1)
        here = (token >= 0) & (token // TILE == tl.program_id(1))
        x = tl.load(logits + token, here, 0.0).to(tl.float32) - shift
        tl.store(changed + token, tl.where(x < 0, x * penalty, x / penalty), here)
        done += _SEEN


@kernel
def _penalty_kernel(
    logits: tl.tensor, own_parts: tl.tensor, changed: tl.tensor, parts: tl.tensor, closed: tl.tensor, places: tl.tensor,
    penalties: tl.tensor, prompts: tl.tensor, written: tl.tensor, row_pitch: int, blocked_pitch: int, rows: int,
    vocab: int, beams: int, prompt_width: int, depth: int, normalises: int, ROWS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    row, real, place = own_rows(places, rows, ROWS)
    shift = tl.zeros((ROWS,), tl.float32)
    if normalises != 0:
        shift = normaliser(own_parts, row, tl.num_programs(1), TILES)
    source, target = logits + row[:, None] * row_pitch, changed + row[:, None] * vocab
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = real[:, None] & (token < vocab)
    tl.store(target + token, tl.load(source + token, mask, 0.0).to(tl.float32) - shift[:, None], mask)
    tl.debug_barrier()  # here and below, other threads of this program have written the tile
    task = (place // beams)[:, None]
    penalty = tl.load(penalties + task)
    _lower(target, source, shift[:, None], penalty, prompts + task * prompt_width, prompt_width, real[:, None])
    _lower(target, source, shift[:, None], penalty, written + place[:, None] * depth, depth, real[:, None])
    tl.debug_barrier()
    scan_tile(changed + row * vocab, closed, parts, row, real, place, blocked_pitch, vocab)


def scan_penalized(logits: Tensor, own: Tiles | None, closed: Closed, places: Tensor, repeats: Repeats) -> Tiles:
    """The penalty scales the logits, or given their ``own`` first pass, the log-probabilities."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (rows, vocab), tiles, each = logits.shape, count_tiles(logits.shape[1]), rows_a_program(len(logits), 1)
    out = Tiles(*carve(logits, (torch.float32, [rows, vocab]), (torch.float32, [rows * tiles * PARTS.value])))
    penalty, prompt, written = repeats
    launch(
        _penalty_kernel, (triton.cdiv(rows, each), tiles), logits, (own or out).parts, *out, closed, places, *repeats,
        logits.stride(0), closed.pitch, rows, vocab, len(written) // len(penalty), prompt.shape[1], written.shape[1],
        int(own is not None), ROWS=each, TILES=triton.next_power_of_2(tiles), num_warps=8,
    )  # fmt: skip
    return out
