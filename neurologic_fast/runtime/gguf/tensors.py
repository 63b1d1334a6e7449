"""A stored tensor in memory: in blocks, or widened. Each is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels.block_types import BLOCK_TYPES, dequantize
from neurologic_kernels.blocks import ROWS_OF_PANELS, Blocks
from neurologic_kernels.rounding import encode

from .file import FLOAT_TYPES, StoredTensor

_WEIGHTS_AT_ONCE = 1 << 21


class TensorReader(NamedTuple):
    """Llama's queries and keys have a ``head_dim``: a file has the two numbers that rotate together side by side."""

    stored: StoredTensor
    advance: Callable[[int], object]  # takes the bytes that were read
    head_dim: int | None = None

    @property
    def kept_as(self) -> str:
        """A type without a kernel is kept in 8 bits."""
        return self.stored.kind if self.stored.kind in BLOCK_TYPES else "Q8_0"

    def fill_blocks(self, blocks: Blocks, backend: str) -> None:
        for first, rows in self._chunks():
            own = rows if self.stored.kind == blocks.kind else encode(self._widened(rows), blocks.kind)
            blocks.write(first, own, backend=backend)

    def fill(self, out: Tensor) -> None:
        """``out`` has the stored shape, and any dtype and device."""
        for first, rows in self._chunks():
            torch.atleast_2d(out)[first : first + len(rows)] = self._widened(rows, out.device)
        if out.dim() == 1 and self.head_dim:
            out[:] = self._in_halves(out)

    def _chunks(self) -> Iterator[tuple[int, Tensor]]:
        total, unit = math.prod(self.stored.shape[:-1]), math.lcm(ROWS_OF_PANELS, self.head_dim or 1)
        step = max(1, _WEIGHTS_AT_ONCE // (unit * self.stored.shape[-1])) * unit
        buffer = torch.empty(min(step, total), self.stored.row_bytes, dtype=torch.uint8)
        for first in range(0, total, step):
            rows = self.stored.read(first, buffer[: total - first])
            yield first, self._in_halves(rows) if self.head_dim and len(self.stored.shape) > 1 else rows
            self.advance(rows.numel())

    def _in_halves(self, rows: Tensor) -> Tensor:
        assert self.head_dim
        order = torch.arange(len(rows)).view(-1, self.head_dim // 2, 2).mT.flatten()
        # torch would start threads beside the loader's own.
        return rows[order] if rows.dim() == 1 else torch.from_numpy(rows.numpy()[order.numpy()])

    def _widened(self, rows: Tensor, device: torch.device | None = None) -> Tensor:
        kind = self.stored.kind
        if kind in FLOAT_TYPES:
            return rows.view(FLOAT_TYPES[kind])
        if kind in BLOCK_TYPES:
            return dequantize(rows.to(device), kind)
        import gguf

        return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))
