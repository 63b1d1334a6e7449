"""What the kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..backend import interpreting


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """The one door to the device, where the compiler check and the replay test stand to see every launch."""
    if 0 not in grid:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def widen_dot(dtype: torch.dtype) -> bool:
    """Whether products should be taken in float32. The interpreter's bfloat16 product is wrong."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and interpreting())


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A shift for exponents that makes no NaN when everything so far is masked."""
    return tl.where(tl.abs(peak) == float("inf"), 0.0, peak)
