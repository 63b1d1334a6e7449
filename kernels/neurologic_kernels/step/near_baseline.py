"""What the offered tokens score near a baseline."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import kernel, own_rows
from .common import among, noise_row

_END_BONUS, _FREE_RUN = tl.constexpr(constants.END_BONUS), tl.constexpr(constants.FREE_RUN)
_FULL_RUN, _LONGEST_RUN = tl.constexpr(constants.FULL_RUN), tl.constexpr(constants.LONGEST_RUN)
_TOKENS, _POSITIONS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _runs(
    tokens: tl.tensor, text: tl.tensor, size: tl.tensor, written: tl.tensor, length: tl.tensor, LONGEST: tl.constexpr
) -> tl.tensor:
    """Each token's longest run in the ``size`` tokens of ``text``. The starts of the two texts count as alike."""
    longest, done, maximum = tl.zeros(tokens.shape, tl.int32), 0, tl.max(size)
    while done < maximum:
        at = done + tl.arange(0, _POSITIONS)[None, :] + size * 0
        same, run = at < size, tl.zeros(at.shape, tl.int32)
        follower = tl.load(text + at, same, -1).to(tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            own = tl.load(written + (length - back), length >= back, -2)
            same &= tl.load(text + (at - back), same & (at >= back), -2) == own
            run += same.to(tl.int32)
        runs = tl.where(tokens[:, :, None] == follower[:, None, :], run[:, None, :], 0)
        longest, done = tl.maximum(longest, tl.max(runs, 2)), done + _POSITIONS
    return longest


@kernel
def near_baseline_kernel(
    out: tl.tensor, offer: tl.tensor, first: tl.tensor, active: tl.tensor, lengths: tl.tensor, written: tl.tensor,
    settings: tl.tensor, eos_ids: tl.tensor, gumbel: tl.tensor, rows: int, beams: int, width: int, depth: int,
    baseline_width: int, n_eos: int, raw: int, sampled: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A sample's scores count from the best, among which is the model's ``first`` choice. That is column ``width``."""
    row, real, _ = own_rows(None, rows, ROWS)
    beam, real = row[:, None], real[:, None]
    task, live = beam // beams, real & (tl.load(active + beam) != 0)
    length, own = tl.load(lengths + task), written + beam * depth
    overdue = tl.maximum(length - tl.load(settings.expected_length + task), 0).to(tl.float32)
    lacking = tl.maximum(tl.load(settings.baseline_length + task) - 1 - length, 0).to(tl.float32)
    ending = _END_BONUS * overdue / tl.load(settings.overrun + task).to(tl.float32)
    ending -= tl.load(settings.brevity_penalty + task) * lacking
    baseline, noise = (
        settings.baseline + task * baseline_width,
        noise_row(gumbel, tl.load(settings.seed + task), length + 1, 0),
    )
    draws = live & (beam * 0 + sampled != 0)
    first_token = tl.maximum(tl.load(first.top_ids + beam, draws, 0), 0)
    first_score = tl.load(first.top_logprobs + beam, draws, float("-inf"))
    first_score += tl.where(raw != 0, tl.load(first.lse + beam, draws, 0.0), 0.0)

    best, done = tl.full((ROWS,), float("-inf"), tl.float32), 0
    while done < width + sampled:
        column = done + tl.arange(0, _TOKENS)[None, :]
        cell, offered = beam * width + column, real & (column < width)
        token = tl.where(column == width, first_token, tl.load(offer.tokens + cell, offered, 0)).to(tl.int32)
        score = tl.where(column == width, first_score, tl.load(offer.scores + cell, offered, float("-inf")))
        repeats = tl.maximum(_runs(token, own, length, own, length, _LONGEST_RUN) - _FREE_RUN, 0)
        follows = _runs(token, baseline, length * 0 + baseline_width, own, length, _FULL_RUN)
        score += tl.where(among(token, eos_ids, n_eos), ending, 0.0)
        score -= tl.load(settings.repeat_penalty + task) * repeats.to(tl.float32)
        score -= tl.load(settings.stray_penalty + task) * (1 - follows.to(tl.float32) / _FULL_RUN)
        score += tl.load(settings.temperature + task) * tl.load(noise + token, draws & (column <= width), 0.0)
        tl.store(out + cell, score, offered)
        best, done = tl.maximum(best, tl.max(score, 1)), done + _TOKENS

    shift, done = tl.where(draws & (best > float("-inf"))[:, None], best[:, None], 0.0), 0
    while done < width:
        column = done + tl.arange(0, _TOKENS)[None, :]
        cell, offered = beam * width + column, real & (column < width)
        tl.debug_barrier()  # here and below: the threads that read a score are not only the one that writes it
        score = tl.load(out + cell, offered, 0.0) - shift
        tl.debug_barrier()
        tl.store(out + cell, tl.where(score > 0, 0.0, score), offered)
        done += _TOKENS
