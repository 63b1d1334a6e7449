"""What a device can do: its back end, and how much memory a search may take."""

import contextlib
import functools
import os
import warnings
from pathlib import Path

import torch

from neurologic_kernels.backend import BackendError, use_native, use_triton
from neurologic_kernels.checks import check_kernels, check_native_kernels


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto", which takes the kernels only once they have matched their torch references here."""
    kernels = "triton" if use_triton(backend, device) else "native" if use_native(backend, device) else "torch"
    if kernels == "native" and dtype == torch.float64:
        if backend == "native":
            raise BackendError("backend 'native' computes in float32, and cannot run a float64 model")
        return "torch"
    if backend != "auto" or kernels == "torch":
        return kernels
    return kernels if _kernels_work(kernels, device, dtype if kernels == "triton" else torch.float32) else "torch"


@functools.cache
def _kernels_work(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    try:
        check_kernels(device, dtype) if backend == "triton" else check_native_kernels()
    except Exception as error:  # a mismatch, or any failure to compile or launch
        name = backend.replace("triton", "Triton")
        warnings.warn(f"the {name} kernels do not work on {device}, so PyTorch ops are used: {error}", stacklevel=2)
        return False
    return True


def default_budget(device: torch.device) -> int:
    """Half of the memory that is free on a GPU, or of all that this process may have on a CPU."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit on it
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 2
