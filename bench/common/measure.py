"""Time, memory and the machine."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def environment(device: torch.device) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version()}
    for package in ("torch", "transformers", "triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": f"{cpu} ({torch.backends.cpu.get_cpu_capability()})",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        **versions,
    }


@contextlib.contextmanager
def measured(device: torch.device) -> Iterator[dict[str, Any]]:
    """Fills in seconds, processor seconds, and the peak of memory above what was in use at the start."""
    figures: dict[str, Any] = {}
    before = _reset_peak(device)
    start, busy = time.perf_counter(), time.process_time()
    yield figures
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    figures |= {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - busy, "peak_bytes": None}
    if before is not None:
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _resident("VmHWM")
        figures["peak_bytes"] = peak - before


def _reset_peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    try:  # Linux with glibc only
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed by the last run would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _resident("VmRSS")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown, padded to read well in a terminal too."""

    def show(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.3f}"
        return "" if value is None else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([show(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
