"""Check the kernels and whole decodes on a GPU, and then time them. It needs no network, weights or installation.

With --tiny it runs the same checks at a toy size, in Triton's interpreter where there is no GPU.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

STARTED = time.monotonic()  # the imports count against the budget too
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

import torch

from bench import judge
from bench.data import PROMPT, Item
from bench.gpu_cases import Cases
from bench.measure import environment, measured, table
from bench.peers import products_floor
from bench.quality import speed
from bench.synthetic import byte_level_tokenizer, random_model
from bench.systems import System, ours, plain
from neurologic_fast import Decoder
from neurologic_kernels.checks import Sizes, cases, compare

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LARGE = Sizes(rows=400, vocab=50_257, heads=20, kv_heads=20, head_dim=64, prompt=200, depth=30, candidates=900, beam=20)
GROUPED = Sizes(rows=77, vocab=128_256, heads=32, kv_heads=8, head_dim=128, prompt=900, depth=33)
TOY = Sizes(rows=3, vocab=70, heads=2, kv_heads=1, head_dim=8, prompt=3, depth=2, candidates=9, beam=2)
ITEMS = [
    Item("one-token phrases", [["dog"], ["cat", "man"], ["the"]], []),
    Item("longer phrases", [["old stone"], ["dog", "pets"], ["red wine"]], []),
]
Work = Callable[[], dict[str, Any] | None]  # a check raises, and a timing returns a row of figures


class Plan:
    """All that is to be run, by name. Correctness comes first."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        self._device, self._tiny = device, tiny
        self._cases = functools.cache(lambda kind: Cases(kind, device, tiny))
        self._baselines: dict[str, float] = {}

    def work(self) -> dict[str, Work]:
        tiny, bind = self._tiny, functools.partial
        work: dict[str, Work] = {
            f"kernels, awkward sizes, {dtype}": bind(self._kernels, TOY if tiny else Sizes(), dtype) for dtype in DTYPES
        }
        work["the fused step"] = bind(self._decode, "gpt2", "phases")
        work["search, gpt2"] = bind(self._decode, "gpt2", "search")
        if not tiny:
            work["kernels, GPT-2-large"] = bind(self._kernels, LARGE, torch.bfloat16)
            work["kernels, Llama-3-8B"] = bind(self._kernels, GROUPED, torch.bfloat16)
            work["layers"] = bind(self._decode, "llama", "layers", compile=False)
            work["search, mixtral"] = bind(self._decode, "mixtral", "search")
        for name in ("joining", "threads", "plugins", "adapters"):
            work[name] = bind(self._decode, "gpt2", name)
        lookaheads = {"gpt2": "greedy", "llama": "soft", "t5": "beam", "gemma2": "sample", "bart": None}
        for kind, lookahead in list(lookaheads.items())[: 1 if tiny else None]:
            options = {"lookahead": lookahead, "lookahead_steps": 1 if tiny else 2}
            work[f"search, {kind}, lookahead {lookahead}"] = bind(self._decode, kind, "search", **options)
        for item in ITEMS[: 1 if tiny else None]:
            for name in ("transformers", "fast", "paper"):
                work[f"time {name}, {item.name}"] = bind(self._time_decode, name, item)
        if not tiny:  # last of the decodes, since Inductor may take a minute
            work["layers, compiled"] = bind(self._decode, "llama", "layers", compile=True)
        for name in cases(torch.device("meta"), torch.bfloat16, TOY):
            work[f"time {name}"] = bind(self._time_op, name)
        return work

    def _kernels(self, sizes: Sizes, dtype: torch.dtype) -> None:
        wrong = []
        for name, case in cases(self._device, dtype, sizes).items():
            try:
                compare(name, case, dtype)
            except AssertionError as error:
                wrong.append(str(error))
        assert not wrong, "\n".join(wrong)

    def _decode(self, kind: str, name: str, **options: Any) -> None:
        getattr(self._cases(kind), name)(**options)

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

    def _time_decode(self, name: str, item: Item) -> dict[str, Any]:
        runs = [self._systems[name](item) for _ in range(1 if self._tiny else 4)]
        warm = runs[1:] or runs  # the first compiles and captures
        assert name == "transformers" or all(judge.covered(item.include, runs[0]["text"], PROMPT)), runs[0]
        seconds = statistics.median(run["seconds"] for run in warm)
        base = (
            self._baselines.setdefault(item.name, seconds) if name == "transformers" else self._baselines.get(item.name)
        )
        row = {**speed(warm, None), "first s": runs[0]["seconds"], "x plain": base and seconds / base}
        if name != "transformers":
            steps = runs[-1]["steps"]
            row["x products"] = seconds / products_floor(self._decoder, [runs[-1]["rows"] // steps] * steps)
        return row

    @functools.cached_property
    def _systems(self) -> dict[str, System]:
        tiny = self._tiny
        tokenizer = byte_level_tokenizer(pad_to=0 if tiny else LARGE.vocab)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1} if tiny else {"n_embd": 1280, "n_layer": 36, "n_head": 20}
        with self._device:
            model = random_model("gpt2", len(tokenizer), **sizes).to(torch.bfloat16)
        # Random weights would end a sentence by chance, so every decoder writes the same number of tokens.
        length: dict[str, Any] = dict.fromkeys(("max_new_tokens", "min_new_tokens"), 3 if tiny else 30)
        small: dict[str, Any] = {"num_beams": 2, "lookahead_steps": 1} if tiny else {}
        self._decoder = decoder = Decoder(model, tokenizer, "triton")
        presets = {name: ours(decoder, preset=name, **length, **small) for name in ("fast", "paper")}
        return {"transformers": plain(model, tokenizer, 2 if tiny else 20, **length), **presets}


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
    parser.add_argument("--seconds", type=float, default=400, help="stop after this long, even in mid-check")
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
