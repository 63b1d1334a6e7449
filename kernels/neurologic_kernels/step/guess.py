"""The tokens that the host is likely to choose from a scan, so that their pass can run while it decides."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import kernel, own_rows

_GUESSES, _TOP, _PICKS = tl.constexpr(constants.GUESSES), tl.constexpr(constants.MAX_POPS), tl.constexpr(128)


@triton.jit
def _best(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Each row's greatest value, and the token in the first column that has it."""
    best, column = tl.max(values, 1), tl.arange(0, values.shape[1])[None, :]
    first = tl.min(tl.where(values == best[:, None], column, values.shape[1]), 1)
    return best, tl.sum(tl.where(column == first[:, None], tokens, 0), 1)


@kernel
def guess_kernel(
    guesses: tl.tensor, packed: tl.tensor, scan: tl.tensor, inputs: tl.tensor, gumbel: tl.tensor,
    rows: int, k: int, picks: int, sampled: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, real, _ = own_rows(None, rows, ROWS)
    place, own = tl.arange(0, _TOP)[None, :], packed + row * (_GUESSES + 1 + 2 * k + picks)
    top, cell = real[:, None] & (place < k), row[:, None] * k + place
    ids, values = tl.load(scan.top_ids + cell, top, -1), tl.load(scan.top_logprobs + cell, top, float("-inf"))
    tl.store(own + _GUESSES, tl.load(scan.lse + row), real)
    rest = own[:, None] + (_GUESSES + 1)
    tl.store(rest + place, ids.to(tl.float32), top)
    tl.store(rest + k + place, values, top)

    ids = tl.maximum(ids, 0)
    values = tl.where(place < tl.load(inputs.drawn_from + row)[:, None], values, float("-inf"))
    if sampled != 0:
        temperature = tl.load(inputs.temperature + row)[:, None]
        shares = tl.exp((values - tl.max(values, 1)[:, None]) / temperature)
        shares /= tl.sum(shares, 1)[:, None]
        values = tl.where(tl.cumsum(shares, 1) - shares >= tl.load(inputs.top_p + row)[:, None], float("-inf"), values)
        values += temperature * tl.load(gumbel + tl.load(inputs.noise + row)[:, None] + ids)
    chosen = _best(values, ids)[1]
    guess, wanted = chosen, tl.load(inputs.wanted + row)[:, None]

    for at in tl.static_range(_GUESSES):
        tl.store(guesses + row * _GUESSES + at, guess, real)
        tl.store(own + at, guess.to(tl.float32), real)
        if at + 1 < _GUESSES:
            tl.static_assert(_GUESSES <= 3, "only the first guess and the last are kept from coming again")
            last, guess, bar, done = guess, chosen, tl.full((ROWS,), float("-inf"), tl.float32), 0
            while done < picks:
                column = done + tl.arange(0, _PICKS)[None, :]
                listed, source = real[:, None] & (column < picks), row[:, None] * picks + column
                named, picked = tl.load(inputs.pick + source, listed, -1), tl.load(scan.picked + source, listed, 0.0)
                if at == 0:
                    tl.store(rest + 2 * k + column, picked, listed)
                open_ = listed & (column < wanted) & (named != chosen[:, None]) & (named != last[:, None])
                best, token = _best(tl.where(open_, picked, float("-inf")), named)
                guess, bar, done = tl.where(best > bar, token, guess), tl.maximum(best, bar), done + _PICKS
