"""The choice between a Triton kernel and its torch reference."""

import functools
import importlib.util
import os

import torch

BACKENDS = ("auto", "triton", "torch")


class BackendError(ValueError):
    """The back end that was asked for does not exist or cannot run here."""


@functools.cache
def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def use_triton(backend: str, device: torch.device) -> bool:
    if backend == "torch":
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
