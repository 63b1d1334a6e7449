"""Rounds weights to blocks, with the scales that give the least weighted squared error."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from . import native
from .backend import use_native
from .block_types import BLOCK_TYPES, join_bits, join_six_bits
from .blocks import ROWS_OF_PANELS, Arena, Blocks

_ROUNDED_AT_ONCE = 1 << 18  # weights
# How many steps a group's extremes may lie beyond the lowest and the highest quant. Each pair is tried.
_MARGINS = list(itertools.product((-0.45, -0.15, 0.15, 0.45), repeat=2))
_CENTRED_MARGINS = [(step / 4, 0.0) for step in range(-8, 4)]


def fit_scales(
    groups: Tensor, importance: Tensor, low: int, high: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """The scale and the min [n] of each group [n, size], so that a weight is near ``scale * quant - min``.

    Quants run from ``low`` to ``high``. If they have a sign, there is no min. The rows of ``importance`` repeat.
    """
    margins = groups.new_tensor(_CENTRED_MARGINS if low else _MARGINS)
    if use_native(backend, groups.device):
        return native.kernels().fit_scales(groups, importance, low, high, margins)
    x, weight = groups[:, None], importance[torch.arange(len(groups)) % len(importance), None]
    least, most, (below, above) = x.amin(2).clamp(max=0), x.amax(2), margins.T
    span = torch.where(-least > most, least, most) if low else most - least
    factor = torch.where(span.abs() > 1e-20, (low - below if low else high + below + above) / span, 0)  # [n, margins]
    shift = torch.zeros_like(factor) if low else -least * factor - below
    q = (x * factor[..., None] + shift[..., None]).clamp(low, high).round()
    weights, xs, qs, squares, products = ((weight * term).sum(2) for term in (1, x, q, q * q, q * x))
    scale, minimum = torch.where(squares > 0, products / squares, 0), torch.zeros_like(factor)
    if not low:  # least squares in two unknowns, wherever that gives a min that a block can store
        spread = weights * squares - qs * qs
        best_min = (qs * products - squares * xs) / spread
        usable = (spread > 1e-4 * weights * squares) & (best_min > 0)
        scale = torch.where(usable, (weights * products - qs * xs) / spread, scale)
        minimum = torch.where((squares == 0) & (xs < 0), -xs / weights, torch.where(usable, best_min, 0))
    best = (scale * products - minimum * xs).argmax(1, keepdim=True)
    return scale.gather(1, best)[:, 0], minimum.gather(1, best)[:, 0]


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale != 0, 1 / scale, 0)


def _in_units(values: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """[n, k] as one float16 unit [n, 1] and whole multiples of it."""
    unit = (values.abs().amax(1, keepdim=True) / largest).half()
    return unit, (values * _inverse(unit.float())).round_().clamp_(-largest, largest)


def _quants(x: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    """[n, groups, size] -> [n, groups * size], counted from ``low``."""
    return (x * _inverse(scales)[..., None]).round_().clamp_(low, high).sub_(low).to(torch.uint8).flatten(1)


def _q8_0(x: Tensor, importance: Tensor) -> list[Tensor]:
    unit, quants = _in_units(x, 127)
    return [unit, quants.to(torch.int8)]


def _q5_0(x: Tensor, importance: Tensor) -> list[Tensor]:
    scale = fit_scales(x, importance.view(-1, 32), -16, 15)[0].half()[:, None]
    quants = _quants(x[:, None], scale.float(), -16, 15)
    return [scale, join_bits(quants >> 4, 1, 1), join_bits(quants & 15, 4, 16)]


def _with_mins(x: Tensor, importance: Tensor, high: int) -> tuple[list[Tensor], Tensor]:
    fitted = fit_scales(x.view(-1, 32), importance.view(-1, 32), 0, high)
    (unit, scales), (min_unit, mins) = (_in_units(part.view(-1, 8).clamp(min=0), 63) for part in fitted)
    quants = _quants(x.view(-1, 8, 32) + (mins * min_unit)[..., None], scales * unit, 0, high)
    first, last = torch.stack([scales, mins], 1).to(torch.uint8).split(4, 2)
    return [unit, min_unit, (first | last >> 4 << 6).flatten(1), join_bits((last & 15).flatten(1), 4, 4)], quants


def _q4_k(x: Tensor, importance: Tensor) -> list[Tensor]:
    scales, quants = _with_mins(x, importance, 15)
    return [*scales, join_bits(quants, 4, 32)]


def _q5_k(x: Tensor, importance: Tensor) -> list[Tensor]:
    scales, quants = _with_mins(x, importance, 31)
    return [*scales, join_bits(quants >> 4, 1, 32), join_bits(quants & 15, 4, 32)]


def _q6_k(x: Tensor, importance: Tensor) -> list[Tensor]:
    unit, scales = _in_units(fit_scales(x.view(-1, 16), importance.view(-1, 16), -32, 31)[0].view(-1, 16), 127)
    quants = _quants(x.view(-1, 16, 16), scales * unit, -32, 31)
    return [join_six_bits(quants), scales.to(torch.int8), unit]


# Each takes blocks [n, inputs], and gives their fields in a file's order.
_ENCODERS: dict[str, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "Q8_0": _q8_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def encode(weight: Tensor, kind: str, importance: Tensor | None = None) -> Tensor:
    """[rows, inputs] -> [rows, bytes] as a file has them. ``importance`` [inputs] weighs each input's error."""
    importance = torch.ones(weight.shape[1], dtype=torch.float32) if importance is None else importance
    blocks = weight.float().reshape(-1, BLOCK_TYPES[kind].inputs)
    if not blocks.sum().isfinite():
        raise ValueError("a weight is not finite")
    fields = _ENCODERS[kind](blocks, importance)
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1).view(len(weight), -1)


def to_blocks(weight: Tensor, kind: str, importance: Tensor | None = None, arena: Arena | None = None) -> Blocks:
    blocks = Blocks.empty(kind, len(weight), weight.shape[1], arena)
    step = max(1, _ROUNDED_AT_ONCE // (ROWS_OF_PANELS * weight.shape[1])) * ROWS_OF_PANELS
    for first in range(0, len(weight), step):
        blocks.write(first, encode(weight[first : first + step], kind, importance))
    return blocks
