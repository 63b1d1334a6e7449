"""Compile every kernel for A100 and H100 at real model sizes, without a GPU.

Fails on a register spill, on too much shared memory, and on a kernel that no case launches.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.fused_cases import CASES, Compared, compare_pool, compare_step
from bench.synthetic import byte_level_tokenizer, tiny_model
from neurologic_kernels._triton import common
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


def all_cases(quick: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    for model, sizes in MODELS.items():
        dtypes = [torch.float32, torch.float16, torch.bfloat16]
        for dtype in [torch.float32 if model == "gpt2-large" else torch.bfloat16] if quick else dtypes:
            for name, case in cases(torch.device("meta"), dtype, sizes).items():
                yield f"{model} {dtype} {name}", functools.partial(case, backend="triton")
    # The step's kernels see nothing of a model but its logits.
    for vocab in [128_256] if quick else [50_257, 256_000]:
        tokenizer = byte_level_tokenizer(pad_to=min(vocab, 128_256))
        tiny = tiny_model("gpt2", vocab).to(torch.bfloat16)
        yield "pool", functools.partial(compare_pool, tiny, tokenizer)
        step = functools.partial(compare_step, tiny, tokenizer, max_new_tokens=2, min_new_tokens=0)
        for name in ["soft"] if quick else CASES:
            yield f"{vocab} {name}", functools.partial(step, name)
        yield f"{vocab} beam 256", functools.partial(step, "default", num_beams=256, tokens_per_beam=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=list(SHARED_BYTES), action="append")
    parser.add_argument("--quick", action="store_true", help="every kernel, but in fewer of its variants")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names hold this")
    arguments = parser.parse_args()
    built: dict[str, Any] = {}

    def compile_only(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        for capability in arguments.capability or SHARED_BYTES:
            triton.runtime.driver.set_active(OfflineDriver(capability))
            compiled = kernel.warmup(*args, grid=grid, **constants)
            built.setdefault(compiled.hash, (capability, compiled))
        if "counts" in kernel.arg_names:  # or the rollouts would stop before their other kernels
            args[kernel.arg_names.index("counts")].fill_(1)

    mock.patch.object(common, "run", compile_only).start()
    mock.patch.object(Compared, "same").start()
    mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros).start()  # no kernel will fill them
    mock.patch("neurologic_fast.runtime.kv_pool.use_triton", lambda backend, _: backend == "triton").start()
    failures = 0
    for name, case in all_cases(arguments.quick):
        known = len(built)
        if arguments.only in name:
            case()
        for capability, compiled in list(built.values())[known:]:
            used = resources(compiled)
            bad = used["spilled"] > 0 or used["shared"] > SHARED_BYTES[capability]
            failures += bad
            print("FAIL" if bad else "ok  ", f"sm_{capability}", name, compiled.name, used, flush=True)
    unused = {kernel.__name__ for kernel in common.KERNELS} - {compiled.name for _, compiled in built.values()}
    if failures or (unused and not arguments.only):
        raise SystemExit(f"{failures} kernels spill or take too much shared memory; never launched: {sorted(unused)}")
    print(f"{len(built)} kernel variants compiled")


if __name__ == "__main__":
    main()
