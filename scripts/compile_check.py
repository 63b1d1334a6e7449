"""Compile every kernel for A100, L40S and H100, at the sizes of every listed family, without a GPU.

Fails on a register spill, on too much shared memory, and on a kernel that no case launches.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)
sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in (".", "kernels", "tests")]

import torch
import triton
from tape import Queue, queued
from transformers import AutoConfig, logging
from triton.backends.compiler import GPUTarget

from neurologic_fast import BanList, Decoder, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.warm_up import warm_up
from neurologic_fast.runtime.families import CAUSAL
from neurologic_fast.runtime.families.causal import head_shapes
from neurologic_kernels._triton import common
from neurologic_kernels.checks import Sizes, cases
from support.synthetic import byte_level_tokenizer, tiny_model
from support.variants import Launch, recorded

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most for one block, by CUDA's programming guide
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Heads, KV heads and the size of one, beside those of each causal family's default config.
HARDEST = {"gemma-4-31b": (32, 4, 512), "starcoder": (48, 1, 128)}
HEADS = HARDEST | {
    "blenderbot-400m": (32, 32, 40), "blenderbot-3b": (32, 32, 80), "t5, bart, whisper": (16, 16, 64),
    "t5-11b": (128, 128, 128), "smollm2-135m": (9, 3, 64), "qwen2.5-7b": (28, 4, 128), "stablelm-2-12b": (32, 8, 160),
    "nemotron-4-340b": (96, 8, 192),
}  # fmt: skip
VOCABS = (32_000, 50_257, 128_256, 262_144)  # one for each size of the block that holds a row's tiles
_ATTENTION = ("_row_kernel", "_shared_kernel", "_write_kernel")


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


def all_heads() -> dict[str, tuple[int, int, int]]:
    """One shape for each way to compile: by the size of a head, and by how the heads that share keys are split."""
    shapes = list(HEADS.items())
    for kind in CAUSAL:
        shapes += [(kind, shape) for shape in head_shapes(AutoConfig.for_model(kind).get_text_config())]
    ways: dict[object, tuple[str, tuple[int, int, int]]] = {}
    for name, (heads, kv_heads, dim) in shapes:
        group = heads // kv_heads
        way = dim, group > 1, group > 16, min(group & -group, 4)
        ways.setdefault(way, (f"{name} {heads}/{kv_heads} x {dim}", (heads, kv_heads, dim)))
    return dict(ways.values())


def attention(shape: tuple[int, int, int], dtype: torch.dtype, names: tuple[str, ...]) -> None:
    ops = cases(torch.device("meta"), dtype, Sizes(48, 64, *shape))
    for name in names:
        ops[name](backend="triton")


def step(vocab: int, dtype: torch.dtype) -> None:
    """What a warm-up compiles, and then what it leaves out. These kernels see nothing of a model but its logits."""
    tokenizer = byte_level_tokenizer()
    model = tiny_model("gpt2", vocab).to(dtype)
    decoder = queued(Decoder(model, tokenizer, "triton"), Queue())
    warm_up(session_of(decoder))
    bans, small = [BanList(["ha"]), BanList(["ho"])], {"max_new_tokens": 3, "num_beams": 2}
    decoder.generate("a", "dog", bans, lookahead="soft", **small)
    decoder.generate("a", "dog", lookahead="beam", stop=".", **small)
    method = custom_generate(tokenizer, "dog", backend="triton")
    model.generate(torch.tensor([[5]]), custom_generate=method, logits_processor=[lambda _, scores: scores], **small)


def all_cases(quick: bool, dtypes: list[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    ops = (
        ("forked_attention", "shared_attention")
        if quick
        else ("forked_attention", "shared_attention", "shared_attention_extras")
    )
    for dtype in dtypes:
        for vocab in VOCABS[2:3] if quick else VOCABS:
            yield f"step, {vocab} tokens, {dtype}", functools.partial(step, vocab, DTYPES[dtype])
        for name, shape in (HARDEST if quick else all_heads()).items():
            yield f"attention, {name}, {dtype}", functools.partial(attention, shape, DTYPES[dtype], ops)


def launches_of(name: str, case: Callable[[], None], quick: bool) -> list[Launch]:
    """When ``quick``, only the variant of each of the step's kernels that has the largest blocks."""
    with recorded(dry=True) as launches, warnings.catch_warnings(action="ignore"):  # of the texts, which mean nothing
        case()
    if name.startswith("attention"):
        return list(launches.values())
    own = [one for one in launches.values() if one.kernel.__name__ not in _ATTENTION]
    own.sort(key=lambda one: sum(one.constants.values()))
    return list({one.kernel: one for one in own}.values()) if quick else own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=list(SHARED_BYTES), action="append")
    parser.add_argument("--dtype", choices=list(DTYPES), action="append")
    parser.add_argument("--quick", action="store_true", help="every kernel, but in fewer of its variants")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names hold this")
    arguments = parser.parse_args()
    logging.set_verbosity_error()  # some default configs name ids beyond their vocabulary
    dtypes, built, failures = arguments.dtype or (["bfloat16"] if arguments.quick else list(DTYPES)), {}, 0
    for name, case in all_cases(arguments.quick, dtypes):
        for kernel, args, constants in launches_of(name, case, arguments.quick) if arguments.only in name else ():
            for capability in arguments.capability or SHARED_BYTES:
                triton.runtime.driver.set_active(OfflineDriver(capability))
                compiled = kernel.run(*args, grid=(1,), warmup=True, **constants)
                if compiled.hash not in built:
                    built[compiled.hash], used = compiled.name, resources(compiled)
                    bad = used["spilled"] > 0 or used["shared"] > SHARED_BYTES[capability]
                    failures += bad
                    print("FAIL" if bad else "ok  ", f"sm_{capability}", name, compiled.name, used, flush=True)
    unused = {kernel.__name__ for kernel in common.KERNELS} - set(built.values())
    if failures:
        raise SystemExit(f"{failures} kernels spill or take too much shared memory")
    if unused and not arguments.only:
        raise SystemExit(f"never launched: {sorted(unused)}")
    print(f"{len(built)} kernel variants compiled")


if __name__ == "__main__":
    main()
