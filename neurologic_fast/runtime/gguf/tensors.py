"""A stored weight in memory: in blocks, or widened. Each is read a few rows at a time."""

import itertools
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
Advance = Callable[[int], object]  # takes the bytes that were read


class StoredWeight(NamedTuple):
    """A model's weight as a file has it."""

    parts: tuple[StoredTensor, ...]  # whose rows follow one another
    head_dim: int | None = None  # Llama's queries and keys have the two numbers that rotate together side by side
    columns: tuple[int, ...] = ()  # the order of its columns, in so many equal runs
    restore: Callable[[Tensor], Tensor] | None = None  # from the values of a vector to the model's

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it is quantized."""
        return FLOAT_TYPES[self._kind] if all(part.kind in FLOAT_TYPES for part in self.parts) else None

    @property
    def kept_as(self) -> str:
        """In 8 bits, if its type has no kernel or its blocks cannot be kept."""
        return self._kind if self._kind in BLOCK_TYPES else "Q8_0"

    @property
    def _kind(self) -> str:
        """Of the rows that are read. They are widened if their types differ, or a run of columns ends in a block."""
        kind, *others = {part.kind for part in self.parts}
        whole = kind in BLOCK_TYPES and not self.shape[-1] // (len(self.columns) or 1) % BLOCK_TYPES[kind].inputs
        return kind if not others and (whole or kind in FLOAT_TYPES or not self.columns) else "F32"

    def fill_blocks(self, blocks: Blocks, backend: str, advance: Advance) -> None:
        for first, rows in self._chunks(advance):
            own = rows if self._kind == blocks.kind else encode(_widened(rows, self._kind), blocks.kind)
            blocks.write(first, own, backend=backend)

    def fill(self, out: Tensor, advance: Advance = int) -> None:
        """``out`` has its shape, and any dtype and device."""
        for first, rows in self._chunks(advance):
            values = _widened(rows, self._kind, out.device)
            torch.atleast_2d(out)[first : first + len(rows)] = self.restore(values.float()) if self.restore else values
        if out.dim() == 1 and self.head_dim:
            out[:] = self._in_halves(out)

    def _chunks(self, advance: Advance) -> Iterator[tuple[int, Tensor]]:
        """[rows, bytes] each, in the model's order."""
        total, unit = math.prod(self.shape[:-1]), math.lcm(ROWS_OF_PANELS, self.head_dim or 1)
        step = max(1, _WEIGHTS_AT_ONCE // (unit * self.shape[-1])) * unit
        row_bytes = 4 * self.shape[-1] if self._kind == "F32" else self.parts[0].row_bytes
        buffer = torch.empty(min(step, total), row_bytes, dtype=torch.uint8)
        for first in range(0, total, step):
            rows = self._read(first, buffer[: total - first], advance)
            if self.columns:
                runs = rows.numpy().reshape(len(rows), len(self.columns), -1)
                rows = torch.from_numpy(runs.take(self.columns, 1)).flatten(1)
            yield first, self._in_halves(rows) if self.head_dim and len(self.shape) > 1 else rows

    def _read(self, first: int, out: Tensor, advance: Advance) -> Tensor:
        kind, sizes = self._kind, [math.prod(part.shape[:-1]) for part in self.parts]
        for part, size, end in zip(self.parts, sizes, itertools.accumulate(sizes), strict=True):
            start = max(first, end - size)
            if len(own := out[start - first : max(0, end - first)]):
                stored = own if part.kind == kind else torch.empty(len(own), part.row_bytes, dtype=torch.uint8)
                advance(part.read(start - end + size, stored).numel())
                if part.kind != kind:
                    own.view(torch.float32)[:] = _widened(stored, part.kind)
        return out

    def _in_halves(self, rows: Tensor) -> Tensor:
        assert self.head_dim
        order = torch.arange(len(rows)).view(-1, self.head_dim // 2, 2).mT.flatten()
        # torch would start threads beside the loader's own.
        return rows[order] if rows.dim() == 1 else torch.from_numpy(rows.numpy()[order.numpy()])


def _widened(rows: Tensor, kind: str, device: torch.device | None = None) -> Tensor:
    if kind in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[kind])
    if kind in BLOCK_TYPES:
        return dequantize(rows.to(device), kind)
    import gguf

    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))
