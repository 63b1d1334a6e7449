"""Vocabulary scan. One pass over the logits leaves the peak of each chunk; only the winning chunks are read again."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import MAX_POPS
from ..scan import Scan
from .common import Scratch, absent, carve, finite_or_zero, kernel, launch, rows_a_program

_CHUNK, _CHUNKS = tl.constexpr(128), tl.constexpr(32)  # tokens in a chunk, and chunks in a tile
TILE = tl.constexpr(_CHUNK.value * _CHUNKS.value)
PARTS = tl.constexpr(34)  # of a tile's result: the peaks of its chunks, its own peak, and its sum
_PICKS = tl.constexpr(128)


class Closed(NamedTuple):
    """The tokens that are left out of the top of a row."""

    blocked: Tensor  # [vocab] or [rows, vocab]
    # In a row whose carry holds part of a character, so is every token that begins another.
    carry: Tensor  # [places]
    edges: Tensor  # as in TokenText
    blocks: bool
    strict: bool  # whether the carry counts

    @classmethod
    def of(cls, device: torch.device, blocked: Tensor | None, text: tuple[Tensor, Tensor] | None = None) -> "Closed":
        """``text`` has the carry and the edges."""
        carry, edges = text or (absent(torch.int32, device),) * 2
        mask = absent(torch.bool, device) if blocked is None else blocked
        return cls(mask, carry, edges, blocked is not None, text is not None)

    @property
    def pitch(self) -> int:
        return self.blocked.stride(0) if self.blocked.dim() == 2 else 0


class Tiles(NamedTuple):
    """Logits after the first pass."""

    logits: Tensor  # [rows, vocab]; the tokens of a row lie side by side
    parts: Tensor  # [rows, tiles, PARTS], flat


def count_tiles(vocab: int) -> int:
    return triton.cdiv(vocab, TILE.value)


@triton.jit
def _open(
    x: tl.tensor, closed: tl.tensor, token: tl.tensor, mask: tl.tensor, offset: tl.tensor, place: tl.tensor
) -> tl.tensor:
    if closed.blocks != 0:
        mask = tl.load(closed.blocked + offset + token, mask, 1) == 0
    if closed.strict != 0:
        cut = mask & (tl.load(closed.carry + place) != 0)
        mask &= (tl.load(closed.edges + 4 * token, cut, 1) > 0) | (tl.load(closed.edges + 4 * token + 2, cut, -1) < 0)
    return tl.where(mask & (x == x), x, float("-inf"))


@triton.jit
def own_rows(places: tl.tensor, rows: int, ROWS: tl.constexpr) -> tl.tensor:
    """A program's rows [ROWS] of the logits, whether each exists, and its place in the outputs."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < rows
    place = tl.minimum(row, rows - 1)
    row = place
    if places is not None:
        place = tl.load(places + row)
    return row, real, place


@triton.jit
def scan_tile(
    own_logits: tl.tensor, closed: tl.tensor, parts: tl.tensor, row: tl.tensor, real: tl.tensor, place: tl.tensor,
    blocked_pitch: int, vocab: int,
) -> None:  # fmt: skip
    """The first pass, over the tile of this program's second id."""
    chunk = tl.arange(0, _CHUNKS)[None, :]
    token = (tl.program_id(1) * _CHUNKS + chunk)[:, :, None] * _CHUNK + tl.arange(0, _CHUNK)[None, None, :]
    mask = real[:, None, None] & (token < vocab)
    x = tl.load(own_logits[:, None, None] + token, mask, float("-inf")).to(tl.float32)
    peak = tl.max(tl.max(tl.where(x == x, x, float("-inf")), 2), 1)
    total = tl.sum(tl.sum(tl.exp(x - finite_or_zero(peak)[:, None, None]), 2), 1)  # a NaN logit survives in the sum
    x = _open(x, closed, token, mask, row[:, None, None] * blocked_pitch, place[:, None, None])
    parts += (row * tl.num_programs(1) + tl.program_id(1)) * PARTS
    tl.store(parts[:, None] + chunk, tl.max(x, 2), real[:, None])
    tl.store(parts + _CHUNKS, peak, real)
    tl.store(parts + _CHUNKS + 1, total, real)


@kernel
def _tile_kernel(
    logits: tl.tensor, closed: tl.tensor, places: tl.tensor, parts: tl.tensor,
    row_pitch: int, blocked_pitch: int, rows: int, vocab: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, real, place = own_rows(places, rows, ROWS)
    scan_tile(logits + row * row_pitch, closed, parts, row, real, place, blocked_pitch, vocab)


@triton.jit
def normaliser(parts: tl.tensor, row: tl.tensor, tiles: int, TILES: tl.constexpr) -> tl.tensor:
    """Each row's log-sum-exp [rows]."""
    tile = tl.arange(0, TILES)[None, :]
    ends = parts + (row[:, None] * tiles + tile) * PARTS + _CHUNKS
    peaks = tl.load(ends, tile < tiles, float("-inf"))
    shift = finite_or_zero(tl.max(peaks, 1))
    return shift + tl.log(tl.sum(tl.load(ends + 1, tile < tiles, 0.0) * tl.exp(peaks - shift[:, None]), 1))


@triton.jit
def merged(parts: tl.tensor, row: tl.tensor, tiles: int, TILES: tl.constexpr) -> tl.tensor:
    """The ``normaliser``, and the peaks of each row's chunks [rows, chunks]."""
    chunk = tl.arange(0, TILES * _CHUNKS)[None, :]
    at = (row[:, None] * tiles + chunk // _CHUNKS) * PARTS + chunk % _CHUNKS
    return normaliser(parts, row, tiles, TILES), tl.load(parts + at, chunk < tiles * _CHUNKS, float("-inf"))


@triton.jit
def pop(
    own_logits: tl.tensor, closed: tl.tensor, offset: tl.tensor, place: tl.tensor, vocab: int,
    peaks: tl.tensor, last: tl.tensor, last_value: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The best token [rows] after the ``last`` one, or -1; its logit; and the peaks without it."""
    chunks = tl.arange(0, peaks.shape[1])[None, :]
    best = tl.max(peaks, 1)[:, None]
    chunk = tl.min(tl.where(peaks == best, chunks, peaks.shape[1]), 1)[:, None]
    token = chunk * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    x = tl.load(own_logits[:, None] + token, token < vocab, float("-inf")).to(tl.float32)
    x = _open(x, closed, token, token < vocab, offset[:, None], place[:, None])
    tied = (x == best) & ((best < last_value[:, None]) | (token > last[:, None]))
    winner = tl.min(tl.where(tied, token, vocab), 1)
    rest = tl.max(tl.where((x < best) | (tied & (token > winner[:, None])), x, float("-inf")), 1)
    value = tl.reshape(best, winner.shape)
    return tl.where(value > float("-inf"), winner, -1), value, tl.where(chunks == chunk, rest[:, None], peaks)


@kernel
def _merge_kernel(
    logits: tl.tensor, closed: tl.tensor, places: tl.tensor, parts: tl.tensor, pick: tl.tensor, out: tl.tensor,
    row_pitch: int, blocked_pitch: int, rows: int, vocab: int, tiles: int, k: int, picks: int,
    ROWS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    row, real, place = own_rows(places, rows, ROWS)
    lse, peaks = merged(parts, row, tiles, TILES)
    own_logits = logits + row * row_pitch
    tl.store(out.lse + place, lse, real)
    token, value = tl.full((ROWS,), -1, tl.int32), tl.full((ROWS,), float("inf"), tl.float32)
    done = 0
    while done < k:
        token, value, peaks = pop(own_logits, closed, row * blocked_pitch, place, vocab, peaks, token, value)
        tl.store(out.top_ids + place * k + done, token, real)
        tl.store(out.top_logprobs + place * k + done, tl.where(token >= 0, value - lse, value), real)
        done += 1
    done = 0
    while done < picks:
        column = done + tl.arange(0, _PICKS)[None, :]
        cell, mask = place[:, None] * picks + column, real[:, None] & (column < picks)
        named = tl.load(pick + cell, mask, -1)
        x = tl.load(own_logits[:, None] + named, named >= 0, float("-inf")).to(tl.float32)
        tl.store(out.picked + cell, tl.where(x == float("-inf"), x, x - lse[:, None]), mask)
        done += _PICKS


@functools.cache
def _in_order(rows: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device)


def in_order(like: Tensor) -> Tensor:
    """As ``places``, for rows that keep their own."""
    return _in_order(max(1024, triton.next_power_of_2(len(like))), like.device)


def scan_tiles(logits: Tensor, closed: Closed, places: Tensor, scratch: Scratch) -> Tiles:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (rows, vocab), tiles, each = logits.shape, count_tiles(logits.shape[1]), rows_a_program(len(logits), 1)
    parts = scratch.floats(logits, rows * tiles * PARTS.value)
    launch(
        _tile_kernel, (triton.cdiv(rows, each), tiles), logits, closed, places, parts,
        logits.stride(0), closed.pitch, rows, vocab, ROWS=each, num_warps=8,
    )  # fmt: skip
    return Tiles(logits, parts)


def merge_into(out: Scan, scanned: Tiles, closed: Closed, pick: Tensor, places: Tensor) -> None:
    """Row i reads row ``places[i]`` of ``pick``, and writes that of ``out``."""
    logits, parts = scanned
    (rows, vocab), tiles, each = logits.shape, count_tiles(logits.shape[1]), rows_a_program(len(logits), 1)
    launch(
        _merge_kernel, (triton.cdiv(rows, each),), logits, closed, places, parts, pick.contiguous(), out,
        logits.stride(0), closed.pitch, rows, vocab, tiles, out.top_ids.shape[1], pick.shape[1],
        ROWS=each, TILES=triton.next_power_of_2(tiles), num_warps=2,
    )  # fmt: skip


def scan_into(out: Scan, logits: Tensor, closed: Closed, pick: Tensor, places: Tensor, scratch: Scratch) -> None:
    merge_into(out, scan_tiles(logits, closed, places, scratch), closed, pick, places)


def empty_scan(like: Tensor, rows: int, k: int, picks: int) -> Scan:
    f32 = torch.float32
    return Scan(*carve(like, (f32, [rows]), (torch.int64, [rows, k]), (f32, [rows, k]), (f32, [rows, picks])))


def vocab_scan(logits: Tensor, k: int, blocked: Tensor | None, pick: Tensor) -> Scan:
    out = empty_scan(logits, len(logits), k * (k <= MAX_POPS), pick.shape[1])
    closed = Closed.of(logits.device, None if blocked is None else blocked.contiguous())
    scan_into(out, logits, closed, pick, in_order(logits), Scratch())
    if k <= MAX_POPS:
        return out
    open_ = logits.float().masked_fill(logits.isnan() if blocked is None else logits.isnan() | blocked, -torch.inf)
    open_ = torch.nn.functional.pad(open_, (0, max(0, k - logits.shape[1])), value=-torch.inf)
    values, ids = (part[:, :k] for part in open_.sort(dim=1, descending=True, stable=True))
    none = values == -torch.inf
    return Scan(out.lse, ids.masked_fill(none, -1), torch.where(none, values, values - out.lse[:, None]), out.picked)
