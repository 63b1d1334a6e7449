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
    """Whether ``dot`` should work in float32. The interpreter's bfloat16 product is wrong."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and interpreting())


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:  # noqa: SIM108
        # Three TF32 products come close to float32; a single one would not match the twin.
        out = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="tf32x3")
    else:
        out = tl.dot(a.to(b.dtype), b)
    return out


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """A shift for exponents that makes no NaN when everything so far is masked."""
    return tl.where(tl.abs(peak) == float("inf"), 0.0, peak)
