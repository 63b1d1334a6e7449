"""What a device can do: its back end, and how much memory a search may take."""

import contextlib
import functools
import os
import warnings
from pathlib import Path

import torch

from neurologic_kernels.backend import use_triton
from neurologic_kernels.checks import check_kernels


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto", which takes the kernels only once they have matched their torch references here."""
    if not use_triton(backend, device):
        return "torch"
    return "triton" if backend == "triton" or _kernels_work(device, dtype) else "torch"


@functools.cache
def _kernels_work(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        check_kernels(device, dtype)
    except Exception as error:  # a mismatch, or any failure to compile or launch
        warnings.warn(f"the Triton kernels do not work on {device}, so PyTorch ops are used: {error}", stacklevel=2)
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
