"""GGUF's block types. kernels/native/block_types.h reads the same layouts, which are llama.cpp's (ggml-common.h)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    inputs: int  # weights in a block
    size: int  # its bytes
    halves: slice  # those that are float16 scales
    decode: Callable[[Tensor, Tensor], Tensor]  # the scales [n, any] and the other bytes [n, any] -> [n, inputs]
    # From a file's order of those other bytes to the kernels', and back, where the two differ.
    rearrange: Callable[[Tensor], Tensor] = torch.clone
    restore: Callable[[Tensor], Tensor] = torch.clone

    @property
    def others(self) -> slice:
        return slice(self.halves.start) if self.halves.start else slice(self.halves.stop, None)


def split_bits(data: Tensor, bits: int, run: int) -> Tensor:
    """[n, bytes] -> [n, fields]. Each ``run`` of bytes has its lowest fields first, then its next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def join_bits(fields: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of ``split_bits``."""
    first, *others = fields.unflatten(1, (-1, 8 // bits, run)).unbind(2)
    for place, field in enumerate(others, 1):
        first = first | field << bits * place
    return first.flatten(1)


def _q4_0(scale: Tensor, data: Tensor) -> Tensor:
    return (split_bits(data, 4, 16) - 8.0) * scale


def _iq4_nl(scale: Tensor, data: Tensor) -> Tensor:
    return scale.new_tensor(_IQ4_NL)[split_bits(data, 4, 16).long()] * scale


def _q5_0(scale: Tensor, data: Tensor) -> Tensor:
    return ((split_bits(data[:, 4:], 4, 16) | split_bits(data[:, :4], 1, 1) << 4) - 16.0) * scale


def _rearranged_q5_0(data: Tensor) -> Tensor:
    """Each byte gets the fifth bits of every fourth input."""
    return torch.cat([join_bits(split_bits(data[:, :4], 1, 1), 1, 4), data[:, 4:]], 1)


def _restored_q5_0(data: Tensor) -> Tensor:
    return torch.cat([join_bits(split_bits(data[:, :4], 1, 4), 1, 1), data[:, 4:]], 1)


def _q8_0(scale: Tensor, data: Tensor) -> Tensor:
    return data.view(torch.int8) * scale


def _with_mins(units: Tensor, data: Tensor, quants: Tensor) -> Tensor:
    """Twelve bytes hold eight scales and eight mins. The last four of each borrow two bits from the first four."""
    own, shared = data[:, :8].unflatten(1, (2, 4)), split_bits(data[:, 8:12], 4, 4).unflatten(1, (2, 4))
    scales, mins = (torch.cat([own & 63, shared | own >> 6 << 4], 2) * units[..., None]).unbind(1)
    return (quants.unflatten(1, (8, 32)) * scales[..., None] - mins[..., None]).flatten(1)


def _q4_k(units: Tensor, data: Tensor) -> Tensor:
    return _with_mins(units, data, split_bits(data[:, 12:], 4, 32))


def _q5_k(units: Tensor, data: Tensor) -> Tensor:
    return _with_mins(units, data, split_bits(data[:, 44:], 4, 32) | split_bits(data[:, 12:44], 1, 32) << 4)


def _six_bits(data: Tensor) -> Tensor:
    return split_bits(data[:, :128], 4, 64) | split_bits(data[:, 128:192], 2, 32) << 4


def join_six_bits(quants: Tensor) -> Tensor:
    return torch.cat([join_bits(quants & 15, 4, 64), join_bits(quants >> 4, 2, 32)], 1)


def _q6_k(unit: Tensor, data: Tensor) -> Tensor:
    scales = data[:, 192:].view(torch.int8) * unit
    return ((_six_bits(data) - 32.0).unflatten(1, (16, 16)) * scales[..., None]).flatten(1)


def _rearranged_q6_k(data: Tensor) -> Tensor:
    """The scales come first. Of each 16 inputs, 12 get a byte each, and the last 4 share those bytes' top bits."""
    whole, shared = _six_bits(data).view(-1, 16).split(12, 1)
    return torch.cat([data[:, 192:], (whole | split_bits(shared, 2, 4)[:, :12] << 6).view(len(data), -1)], 1)


def _restored_q6_k(data: Tensor) -> Tensor:
    groups = data[:, 16:].reshape(-1, 12)
    quants = torch.cat([groups & 63, join_bits(pad(groups >> 6, (0, 4)), 2, 4)], 1)
    return torch.cat([join_six_bits(quants.view(len(data), -1)), data[:, :16]], 1)


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, slice(0, 2), _q4_0),
    "IQ4_NL": BlockType(32, 18, slice(0, 2), _iq4_nl),
    "Q5_0": BlockType(32, 22, slice(0, 2), _q5_0, _rearranged_q5_0, _restored_q5_0),
    "Q8_0": BlockType(32, 34, slice(0, 2), _q8_0),
    "Q4_K": BlockType(256, 144, slice(0, 4), _q4_k),
    "Q5_K": BlockType(256, 176, slice(0, 4), _q5_k),
    "Q6_K": BlockType(256, 210, slice(208, 210), _q6_k, _rearranged_q6_k, _restored_q6_k),
}


def dequantize(rows: Tensor, kind: str) -> Tensor:
    """[rows, bytes] as a file has them -> [rows, inputs] float32, on their device."""
    own = BLOCK_TYPES[kind]
    blocks = rows.reshape(-1, own.size)
    scales = blocks[:, own.halves].flatten().clone().view(torch.float16).float().view(len(blocks), -1)
    return own.decode(scales, blocks[:, own.others]).view(len(rows), -1)
