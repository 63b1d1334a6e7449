"""The KV pool's work in a step, as Triton kernels. KVPool has their torch references."""

import triton
import triton.language as tl

from .. import forward as columns
from ..building_blocks import kernel

_LENGTH, _POSITION, _TOKEN, _PATH = map(tl.constexpr, (columns.LENGTH, columns.POSITION, columns.TOKEN, columns.PATH))
STEPS, _SWEPT = tl.constexpr(64), tl.constexpr(2048)


@kernel
def mark_kernel(
    marks: tl.tensor, path: tl.tensor, length: tl.tensor, alive: tl.tensor, mark: int, rows: int, depth: int,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    step = tl.program_id(1) * STEPS + tl.arange(0, STEPS)[None, :]
    held = (tl.load(alive + row, row < rows, 0) != 0) & (step < depth)
    if length is not None:
        held &= step < tl.load(length + row, row < rows, 0)
    slot = tl.load(path + row * depth + step, held, -1)
    tl.store(marks + slot, mark, slot >= 0)


@kernel
def sweep_kernel(marks: tl.tensor, free: tl.tensor, used: tl.tensor, mark: int, slots: int) -> None:
    """The free list is filled from its end, so that one pass is enough."""
    left, done = slots, 0
    while done < slots:
        slot = slots - 1 - done - tl.arange(0, _SWEPT)
        vacant = (tl.load(marks + slot, slot >= 0, mark) != mark).to(tl.int32)
        tl.store(free + (left - tl.cumsum(vacant, 0)), slot, vacant != 0)
        left -= tl.sum(vacant)
        done += _SWEPT
    tl.store(used, left)


@triton.jit
def _fresh(active: tl.tensor, known: tl.tensor, row: tl.tensor, rows: int) -> tl.tensor:
    fresh = tl.load(active + row, row < rows, 0) != 0
    if known is not None:
        fresh &= tl.load(known + row, row < rows, 0) < 0
    return fresh.to(tl.int32)


@kernel
def append_kernel(
    active: tl.tensor, known: tl.tensor, tokens: tl.tensor, old: tl.tensor, spans: tl.tensor, free: tl.tensor,
    used: tl.tensor, new_path: tl.tensor, new_length: tl.tensor, new_used: tl.tensor, places: tl.tensor,
    table: tl.tensor, rows: int, depth: int, count: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program counts the fresh rows before its own, which spares a launch for the prefix sum."""
    first = tl.program_id(0) * ROWS
    before, total, done = 0, 0, 0
    while done < rows:
        others = done + tl.arange(0, _SWEPT)
        some = _fresh(active, known, others, rows)
        before, total, done = before + tl.sum(tl.where(others < first, some, 0)), total + tl.sum(some), done + _SWEPT
    row = first.to(tl.int64) + tl.arange(0, ROWS)
    real, fresh = row < rows, _fresh(active, known, row, rows)
    ahead = before + tl.cumsum(fresh, 0) - fresh
    grows, runs = tl.load(active + row, real, 0) != 0, fresh != 0
    slot = tl.load(free + tl.load(used) + ahead, runs, 0)
    if known is not None:
        slot = tl.where(runs, slot, tl.load(known + row, real, 0))
    length = tl.load(old.length + row, real, 0)
    tl.store(new_length + row, length + grows.to(tl.int64), real)
    if first == 0:
        tl.store(new_used, tl.load(used) + total)

    at = tl.where(runs, ahead, total + row - ahead)  # in the pass: the rows that run, and then idle ones as padding
    listed, column = real & (at < count), tl.arange(0, _PATH)[None, :]
    tl.store(places + at, row, listed)
    spans += tl.load(old.prompt + row, real, 0)[:, None] * 4
    header = tl.load(spans + column, runs[:, None] & (column < 4), 0)
    header = tl.where(column == _LENGTH, length[:, None] + 1, header)
    header = tl.where(column == _POSITION, length[:, None] + tl.load(spans + 1), header)
    if tokens is not None:
        header = tl.where(column == _TOKEN, tl.load(tokens + row, runs, 0)[:, None], header)
    table += at[:, None] * (depth + _PATH)
    tl.store(table + column, tl.where(runs[:, None], header, 0), listed[:, None])
    done = 0
    while done < depth:
        step = done + tl.arange(0, STEPS)[None, :]
        mask = real[:, None] & (step < depth)
        path = tl.load(old.path + row[:, None] * depth + step, mask, 0)
        path = tl.where(grows[:, None] & (step == tl.minimum(length, depth - 1)[:, None]), slot[:, None], path)
        tl.store(new_path + row[:, None] * depth + step, path, mask)
        tl.store(table + _PATH + step, path, mask & listed[:, None])
        done += STEPS


@kernel
def fitting_kernel(alive: tl.tensor, out: tl.tensor, beams: int, count: int) -> None:
    first, total, done = tl.program_id(0) * beams, 0, 0
    while done < first + beams:
        row = done + tl.arange(0, _SWEPT)
        total, done = total + tl.sum((tl.load(alive + row, row < first + beams, 0) != 0).to(tl.int32)), done + _SWEPT
    done = first
    while done < first + beams:
        row = done + tl.arange(0, _SWEPT)
        tl.store(out + row, (tl.load(alive + row, row < first + beams, 0) != 0) & (total <= count), row < first + beams)
        done += _SWEPT
