"""Compile every kernel for A100 and H100 at real model sizes, without a GPU.

Fails on a register spill, on too much shared memory, and on a kernel that no case launches.
"""

import argparse
import importlib
import os
import pkgutil
import re
import subprocess
import tempfile
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget

from neurologic_kernels import _triton
from neurologic_kernels.checks import Sizes, cases

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one block may have, by CUDA's programming guide
MODELS = {
    "gpt2-large": Sizes(rows=48, vocab=50_257, heads=20, kv_heads=20, head_dim=64, beam=20),
    "llama-3-8b": Sizes(rows=48, vocab=128_256, heads=32, kv_heads=8, head_dim=128, beam=20),
    "gemma-2-9b": Sizes(rows=48, vocab=256_000, heads=16, kv_heads=8, head_dim=256, beam=20),
}


class OfflineDriver:
    """As much of a driver as Triton's JIT needs to compile, with the specialisations of a real launch."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps a cache for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def resources(compiled: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", report)}
    return {
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": compiled.metadata.shared + used["SHARED"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=list(SHARED_BYTES), action="append")
    modules = [importlib.import_module(f"{_triton.__name__}.{m.name}") for m in pkgutil.iter_modules(_triton.__path__)]
    unused = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    built: dict[str, Any] = {}

    def compile_only(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        compiled = kernel.warmup(*args, grid=grid, **constants)
        built.setdefault(compiled.hash, compiled)

    for module in modules:
        module.launch = compile_only  # type: ignore[attr-defined]
    failures = 0
    for capability in parser.parse_args().capability or SHARED_BYTES:
        triton.runtime.driver.set_active(OfflineDriver(capability))
        for model, sizes in MODELS.items():
            for dtype in (torch.float32, torch.float16, torch.bfloat16):
                for name, case in cases(torch.device("meta"), dtype, sizes).items():
                    known = len(built)
                    case(backend="triton")
                    for compiled in list(built.values())[known:]:
                        unused.discard(compiled.name)
                        used = resources(compiled)
                        bad = used["spilled"] > 0 or used["shared"] > SHARED_BYTES[capability]
                        failures += bad
                        print("FAIL" if bad else "ok  ", f"sm_{capability}", model, dtype, name, compiled.name, used)
    if failures or unused:
        raise SystemExit(f"{failures} kernels spill or take too much shared memory; never launched: {sorted(unused)}")
    print(f"{len(built)} kernel variants compiled")


if __name__ == "__main__":
    main()
