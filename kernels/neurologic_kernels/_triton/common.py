"""What the kernels share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import interpreting

KERNELS: list[Any] = []  # for the compiler check, which fails if its cases leave one out


def kernel(function: Callable[..., None], aligned: bool = False) -> Any:
    """An entry point. It is not compiled again for the value of an ``int``, nor for the alignment of a tensor.

    Inside a tuple Triton looks at both all the same. So a tensor there starts at a multiple of 16 bytes, and a switch
    is a ``bool``.
    """
    kinds = function.__annotations__.items()
    sizes = [name for name, kind in kinds if kind is int and not (aligned and name.endswith("_stride"))]
    pointers = [name for name, kind in kinds if kind is tl.tensor and not aligned]
    KERNELS.append(triton.jit(function, do_not_specialize=sizes + pointers))
    return KERNELS[-1]


def aligned_kernel(function: Callable[..., None]) -> Any:
    """One whose wide loads need the alignment of its tensors and strides, which is fixed for one model."""
    return kernel(function, aligned=True)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The first argument is a tensor on the device."""
    if 0 not in grid:
        run(kernel, grid, *args, **constants)


def run(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The one door to the device, where the compiler check, the counts and the replay test see every launch."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **constants)


def carve(like: Tensor, *parts: tuple[torch.dtype, Sequence[int]]) -> list[Tensor]:
    """Uninitialised tensors of these types and shapes, from one allocation."""
    starts = [0]
    for dtype, shape in parts:
        starts.append(starts[-1] + -(-math.prod(shape) * dtype.itemsize // 16) * 16)  # Triton compiles by alignment
    typed = functools.cache(like.new_empty(starts[-1] + 16, dtype=torch.uint8).view)
    return [
        typed(dtype).as_strided(
            shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))], start // dtype.itemsize
        )
        for (dtype, shape), start in zip(parts, starts, strict=False)
    ]


class Scratch:
    """Room for the partial results of one op at a time. Ops that share it allocate only when it has to grow."""

    def __init__(self) -> None:
        self._room: Tensor | None = None

    def floats(self, like: Tensor, count: int) -> Tensor:
        if self._room is None or len(self._room) < count:
            self._room = like.new_empty(count, dtype=torch.float32)
        return self._room


def block(size: int, classes: Sequence[int]) -> int:
    """The first of a few ``classes`` that holds ``size``. Each is a variant to compile."""
    return next(one for one in classes if one >= size)


@functools.cache
def absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a tensor that a switch keeps the kernel from reading. None would be another variant."""
    return torch.zeros(1, dtype=dtype, device=device)


def rows_a_program(rows: int, on_gpu: int, maximum: int = 64) -> int:
    """The interpreter pays by the program, and a GPU by the register."""
    return min(maximum, triton.next_power_of_2(max(1, rows))) if interpreting() else on_gpu


def widen_dot(dtype: torch.dtype) -> bool:
    """Whether products should be taken in float32. The interpreter's bfloat16 product is wrong."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and interpreting())


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A shift for exponents that makes no NaN when everything so far is masked."""
    return tl.where(tl.abs(peak) == float("inf"), 0.0, peak)
