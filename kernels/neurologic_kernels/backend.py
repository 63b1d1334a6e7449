"""The choice between a Triton kernel, a native one and their torch reference."""

import functools
import importlib.util
import os
import warnings

import torch

from . import native

BACKENDS = ("auto", "triton", "native", "torch")


class BackendError(ValueError):
    """The back end that was asked for does not exist or cannot run here."""


@functools.cache
def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def use_triton(backend: str, device: torch.device) -> bool:
    if backend in ("torch", "native"):
        return False
    if backend == "auto":
        return device.type == "cuda" and triton_installed()
    if backend != "triton":
        raise BackendError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if not triton_installed():
        raise BackendError("backend 'triton' needs the triton package, which is available on Linux only")
    if device.type not in ("cuda", "meta") and not interpreting():
        raise BackendError(
            f"backend 'triton' needs a CUDA device, not {device.type}. "
            "To run the kernels slowly on a CPU, set TRITON_INTERPRET=1 before Python starts"
        )
    return True


def use_native(backend: str, device: torch.device) -> bool:
    if backend == "auto" and device.type == "cpu":
        return bool(native.kernels()) or _say_what_is_missing()
    if backend != "native":
        return False
    if device.type != "cpu":
        raise BackendError(f"backend 'native' needs a CPU, not {device.type}")
    if not native.kernels():
        raise BackendError(f"backend 'native' needs the C++ kernels, but {native.fault()}")
    return True


@functools.cache
def _say_what_is_missing() -> bool:
    warnings.warn(f"PyTorch ops stand in for the faster C++ kernels, because {native.fault()}", stacklevel=4)
    return False


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Only the torch references have one."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
