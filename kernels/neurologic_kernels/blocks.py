"""A matrix in blocks, packed so that each lane of a vector works on one of its rows."""

import abc
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import native
from .backend import use_native
from .block_types import BLOCK_TYPES, dequantize

ROWS_OF_PANELS = 16  # a multiple of every instruction set's panel
_SLAB_BYTES = 1 << 27
_CACHE_LINE = 64


class Arena:
    """Memory for a model's weights, in slabs so large that NumPy asks for huge pages. Those fill and read faster."""

    def __init__(self) -> None:
        self._free, self._given = np.empty(0, np.uint8), 0

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if len(self._free) < size + _CACHE_LINE:
            self._free = np.empty(max(size, min(4 * self._given, _SLAB_BYTES)) + _CACHE_LINE, np.uint8)
        start = -self._free.ctypes.data % _CACHE_LINE
        own, self._free = self._free[start : start + size], self._free[start + size :]
        self._given += size
        return torch.from_numpy(own).view(shape)


class QuantizedMatrix(abc.ABC):
    """Indexing gives its rows in float32, as of a tensor."""

    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size: ...

    @abc.abstractmethod
    def read(self, rows: Tensor, *, backend: str = "auto") -> Tensor:
        """[n] indices -> [n, inputs]"""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor | slice | int) -> Tensor:
        index = rows if isinstance(rows, Tensor) else torch.arange(len(self))[rows]
        return self.read(index.flatten()).view(*index.shape, self.shape[1])


@dataclass(frozen=True, eq=False)
class Blocks(QuantizedMatrix):
    """[outputs, inputs]. It has a file's bytes in another order.

    For each panel of rows and each place in them, the float16 scales come as [scales, panel], and then the other bytes
    as [words, panel, 4].
    """

    kind: str  # in BLOCK_TYPES
    packed: Tensor  # [panels, blocks of a row, panel * bytes of a block] uint8
    outputs: int

    @classmethod
    def empty(cls, kind: str, outputs: int, inputs: int, arena: Arena | None = None) -> "Blocks":
        own, panel = BLOCK_TYPES[kind], native.kernels().LANES if native.kernels() else ROWS_OF_PANELS
        packed = (arena or Arena()).empty(-(-outputs // panel), inputs // own.inputs, panel * own.size)
        return cls(kind, packed, outputs)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.outputs, self.packed.shape[1] * BLOCK_TYPES[self.kind].inputs))

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    @property
    def _panel(self) -> int:
        return self.packed.shape[2] // BLOCK_TYPES[self.kind].size

    def write(self, first: int, rows: Tensor, *, backend: str = "auto") -> None:
        """``rows`` [n, bytes] are as a file has them. ``first`` is a multiple of ROWS_OF_PANELS."""
        own, panel = BLOCK_TYPES[self.kind], self._panel
        target = self.packed[first // panel : -(-(first + len(rows)) // panel)]
        if use_native(backend, rows.device):
            native.kernels().write_blocks(Blocks(self.kind, target, len(rows)), rows)
            return
        blocks = torch.cat([rows, rows[-1:].expand(-len(rows) % panel, -1)]).view(-1, own.size)
        blocks[:, own.others] = own.rearrange(blocks[:, own.others])
        blocks = blocks.view(len(target), panel, -1, own.size)
        parts = blocks[..., own.halves].unflatten(3, (-1, 2)), blocks[..., own.others].unflatten(3, (-1, 4))
        torch.cat([part.permute(0, 2, 3, 1, 4).flatten(2) for part in parts], 2, out=target)

    def read(self, rows: Tensor, *, backend: str = "auto") -> Tensor:
        if use_native(backend, rows.device):
            return native.kernels().read_blocks(self, rows.long())
        own, panel = BLOCK_TYPES[self.kind], self._panel
        if not len(rows):
            return torch.empty(0, self.shape[1], dtype=torch.float32)
        if not 0 <= rows.min() <= rows.max() < self.outputs:
            raise IndexError(f"an index is out of range for the blocks, of size {self.outputs}")
        cut = (own.halves.stop - own.halves.start) * panel
        blocks = torch.empty(len(rows), self.packed.shape[1], own.size, dtype=torch.uint8)
        for place, part, size in (own.halves, self.packed[..., :cut], 2), (own.others, self.packed[..., cut:], 4):
            blocks[..., place] = part.unflatten(2, (-1, panel, size))[rows // panel, :, :, rows % panel].flatten(2)
        blocks = blocks.view(-1, own.size)
        blocks[:, own.others] = own.restore(blocks[:, own.others])
        return dequantize(blocks.view(len(rows), -1), self.kind)
