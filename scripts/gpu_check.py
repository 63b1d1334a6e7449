"""Check the kernels and whole decodes on a GPU, and time them. It needs no network, weights or installation.

With --tiny it runs the same checks at a toy size, in Triton's interpreter where there is no GPU.
"""

import argparse
import functools
import importlib.util
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

STARTED = time.monotonic()  # the imports count against the budget too
sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in (".", "kernels", "tests")]

import torch

from bench.common.data import Item
from bench.common.measure import environment, measured, table
from neurologic_kernels.checks import Sizes, cases, compare
from scripts.gpu.cases import Cases
from scripts.gpu.serving import Serving
from scripts.gpu.timing import LongText, Sentences

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LARGE = Sizes(rows=400, vocab=50_257, heads=20, kv_heads=20, head_dim=64, prompt=200, depth=30, candidates=900, beam=20)
GROUPED = Sizes(rows=77, vocab=128_256, heads=32, kv_heads=8, head_dim=128, prompt=900, depth=33)
WIDE_HEADS = Sizes(heads=32, kv_heads=4, head_dim=512, prompt=200)
MANY_HEADS = Sizes(heads=48, kv_heads=1, head_dim=128, prompt=200)
TOY = Sizes(rows=3, vocab=70, heads=2, kv_heads=1, head_dim=8, prompt=3, depth=2, candidates=9, beam=2)
ITEMS = [
    Item("one-token phrases", [["dog"], ["cat", "man"], ["the"]], []),
    Item("longer phrases", [["old stone"], ["dog", "pets"], ["red wine"]], []),
]
Work = Callable[[], dict[str, Any] | None]  # a check raises, and a timing returns a row of figures


class Plan:
    """All that is to be run, by name, in order of worth."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        self._device, self._tiny = device, tiny
        self._built = functools.cache(lambda group, *kind: group(*kind, device, tiny))

    def work(self) -> dict[str, Work]:
        # A failed capture could leave the device unusable for whatever came after it.
        last = {} if self._tiny else {"a failed capture": self._of(Cases, "gpt2")("failed_capture")}
        return self._first() | self._checks() | self._timings() | last

    def _first(self) -> dict[str, Work]:
        """Every kernel in one variant, each strategy, and the figure that matters most. They are for two minutes."""
        return {
            "first: each strategy": self._of(Cases, "gpt2")("strategies"),
            "first: time the default, Llama-3-8B": self._of(LongText)("alone"),
            "first: the step's kernels": self._of(Cases, "gpt2")("phases", ["soft", "sampled near a baseline"]),
            "first: the other kernels": functools.partial(self._kernels, TOY if self._tiny else Sizes(), DTYPES[2]),
        }

    def _checks(self) -> dict[str, Work]:
        tiny, bind, gpt2, serving = self._tiny, functools.partial, self._of(Cases, "gpt2"), self._of(Serving)
        work = {"the loop": serving("loop"), "the prefix cache": serving("prefix_cache"), "search": gpt2("search")}
        work |= {"formats and counts": gpt2("formats"), "guesses": serving("guesses"), "sources": serving("sources")}
        work |= {"joining": gpt2("joining"), "a warm-up leaves nothing to compile or capture": serving("warm_up")}
        for dtype in DTYPES[:2]:
            work[f"kernels, awkward sizes, {dtype}"] = bind(self._kernels, TOY if tiny else Sizes(), dtype)
        work |= {name: gpt2(name) for name in ("penalties", "threads", "plugins", "adapters")} | {
            "hooks": serving("hooks")
        }
        for kind in ("qwen3_5_text", "gemma4_text", "lfm2", "gpt_oss"):
            work[f"a reply and a beam, {kind}"] = serving("family", kind)
        if not tiny:
            shapes = {"GPT-2-large": LARGE, "Llama-3-8B": GROUPED, "Gemma 4": WIDE_HEADS, "StarCoder": MANY_HEADS}
            work |= {f"kernels, {name}": bind(self._kernels, sizes, DTYPES[2]) for name, sizes in shapes.items()}
            work |= {"the step's kernels, every case": gpt2("phases", None)}
            if importlib.util.find_spec("gguf"):
                work["a GGUF file"] = self._of(Cases, "llama")("gguf")
            work["layers"] = self._of(Cases, "llama")("layers", compile=False)
            work |= {f"experts, {kind}": self._of(Cases, kind)("experts") for kind in ("mixtral", "phimoe")}
        lookaheads = {"gpt2": "greedy", "llama": "soft", "t5": "beam", "gemma2": "sample", "bart": None}
        for kind, lookahead in list(lookaheads.items())[: 1 if tiny else None]:
            options = {"lookahead": lookahead, "lookahead_steps": 1 if tiny else 2}
            work[f"search, {kind}, lookahead {lookahead}"] = self._of(Cases, kind)("search", **options)
        return work

    def _timings(self) -> dict[str, Work]:
        tiny, long = self._tiny, self._of(LongText)
        work = {
            "time a sample with a penalty, Llama-3-8B": long("alone", do_sample=True, seed=0, repetition_penalty=1.1),
            "time guesses, Llama-3-8B": long("guesses"),
            "time 16 requests, Llama-3-8B": long("streams", 2 if tiny else 16),
        }
        for item in ITEMS[: 1 if tiny else None]:
            for name in ("transformers", "fast", "paper"):
                work[f"time {name}, {item.name}"] = self._of(Sentences)("decode", name, item)
        if not tiny:  # last of the decodes, since Triton and Inductor may each take a minute
            work["time a warm-up, Llama-3-8B"] = long("warm_up")
            work["layers, compiled"] = self._of(Cases, "llama")("layers", compile=True)
            work["time compiled layers, Llama-3-8B"] = long("alone", compile=True)
        for name in cases(torch.device("meta"), torch.bfloat16, TOY):
            work[f"time {name}"] = functools.partial(self._time_op, name)
        return work

    def _of(self, group: type, *kind: str) -> Callable[..., Work]:
        """Binds a method by name. Its group is built at first use, since that loads a model."""
        return lambda name, *args, **options: lambda: getattr(self._built(group, *kind), name)(*args, **options)

    def _kernels(self, sizes: Sizes, dtype: torch.dtype) -> None:
        wrong = []
        for name, case in cases(self._device, dtype, sizes).items():
            try:
                compare(name, case, dtype)
            except AssertionError as error:
                wrong.append(str(error))
        assert not wrong, "\n".join(wrong)

    def _time_op(self, name: str) -> dict[str, Any]:
        case = cases(self._device, torch.bfloat16, TOY if self._tiny else LARGE)[name]
        row, repeats = {}, 1 if self._tiny else 20
        for backend in ("triton", "torch"):
            case(backend=backend)
            with measured(self._device) as figures:
                for _ in range(repeats):
                    case(backend=backend)
            row[f"{backend} µs"] = 1e6 * figures["seconds"] / repeats
        return row


class Report:
    """Each result is printed and saved as it comes, so that a run which is cut off loses only what it was doing."""

    def __init__(self, names: list[str], device: torch.device, path: Path | None) -> None:
        self._setting, self._path, self._timed = environment(device), path, device.type == "cuda"
        self._results: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in names}
        print(json.dumps(self._setting), flush=True)

    def attempt(self, name: str, work: Work) -> None:
        """One failure should not hide the others: time on a GPU is scarce."""
        start = time.monotonic()
        try:
            figures = work()
            figures = figures if self._timed else None  # the interpreter's times say nothing
            self._results[name] = {"status": "ok", **(figures or {})}
            print(f"ok    {name} ({time.monotonic() - start:.1f} s)", *[table([figures])] if figures else [], sep="\n")
        except Exception:
            self._results[name] = {"status": "failed"}
            print(f"FAIL  {name}\n{traceback.format_exc(limit=-6)}")
        sys.stdout.flush()
        if self._path:
            self._path.write_text(json.dumps({"setting": self._setting, "results": self._results}, indent=1))

    def end(self) -> NoReturn:
        """From any thread, and whatever the others are doing."""
        lacking = {name: result["status"] for name, result in self._results.items() if result["status"] != "ok"}
        print(
            *(f"{status}: {name}" for name, status in lacking.items()) if lacking else ["All checks passed."], sep="\n"
        )
        sys.stdout.flush()
        os._exit(bool(lacking))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    parser.add_argument("--seconds", type=float, default=560, help="stop after this long, even in mid-check")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose names hold this")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        if not arguments.tiny:
            raise SystemExit("There is no CUDA device. --tiny runs the checks in Triton's interpreter.")
        if os.environ.get("TRITON_INTERPRET") != "1":  # it has to be set before triton is imported
            left = ["--seconds", str(arguments.seconds - (time.monotonic() - STARTED))]
            os.execve(sys.executable, [sys.executable, *sys.argv, *left], os.environ | {"TRITON_INTERPRET": "1"})

    work = {name: one for name, one in Plan(device, arguments.tiny).work().items() if arguments.only in name}
    if not work:
        parser.error(f"no check has {arguments.only!r} in its name")
    report = Report(list(work), device, arguments.json)
    threading.Timer(arguments.seconds - (time.monotonic() - STARTED), report.end).start()
    try:
        for name, one in work.items():
            report.attempt(name, one)
    finally:
        report.end()


if __name__ == "__main__":
    main()
