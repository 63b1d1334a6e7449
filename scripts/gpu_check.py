"""Check and time the kernels and whole decodes on a GPU. It needs no network, weights or installation.

With --tiny it runs the same checks at a toy size, in Triton's interpreter where there is no GPU.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

import torch

from bench import judge
from bench.data import PROMPT, Item
from bench.measure import environment, measured, table
from bench.quality import speed
from bench.synthetic import byte_level_tokenizer, random_model, tiny_model
from bench.systems import ours, plain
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
GOALS = {"paper, beam 20": 1.0, "default": 0.25}  # times transformers' plain beam search, on an H100


class Check:
    def __init__(self, device: torch.device, tiny: bool, seconds: float) -> None:
        self.device, self.tiny, self.deadline = device, tiny, time.monotonic() + seconds
        self.tokenizer = byte_level_tokenizer()
        self.report: dict[str, Any] = {
            "setting": environment(device),
            "failed": [],
            "skipped": [],
            "ops": [],
            "decodes": [],
        }

    def attempt(self, name: str, work: Callable[[], None]) -> None:
        """One failure should not hide the others: time on a GPU is scarce."""
        if time.monotonic() > self.deadline:
            self.report["skipped"].append(name)
            return
        start = time.monotonic()
        try:
            work()
            print(f"ok    {name} ({time.monotonic() - start:.1f} s)", flush=True)
        except Exception:
            self.report["failed"].append(name)
            print(f"FAIL  {name}\n{traceback.format_exc(limit=-6)}", flush=True)

    def kernels(self, label: str, sizes: Sizes, dtypes: tuple[torch.dtype, ...]) -> None:
        for dtype in dtypes:
            for name, case in cases(self.device, dtype, sizes).items():
                self.attempt(f"{name}, {label}, {dtype}", functools.partial(compare, name, case, dtype))

    def decode(self, kind: str, lookahead: str | None) -> None:
        """Graphs against eager kernels against twins. The last call replays the first one's graphs on new inputs."""
        model = tiny_model(kind, len(self.tokenizer)).to(self.device)
        graphs, eager, twins = (Decoder(model, self.tokenizer, backend) for backend in ("triton", "triton", "torch"))
        eager._engine.recorder = None
        calls = [("the man", 4), ("the man", 8), ("a dog", 4)] if not self.tiny else [("the man", 2)]
        options: dict[str, Any] = {
            "lookahead": lookahead,
            "lookahead_steps": 2,
            "max_new_tokens": 4 if self.tiny else 12,
            "seed": 0,
        }
        for prompt, beams in calls:
            request: dict[str, Any] = {
                "prompt": prompt,
                "include": ["red wine"],
                "exclude": "cat",
                "stop": ".",
                "num_beams": beams,
            }
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "CUDA graph capture failed")
                results = [decoder.generate(**request, **options) for decoder in (graphs, eager, twins)]
            assert results[0].token_ids == results[1].token_ids == results[2].token_ids, results
            exact = judge.rescore(model, self.tokenizer(prompt)["input_ids"], results[0].token_ids)
            assert abs(results[0].logprob - exact) < 0.01 and judge.has("red wine", results[0].text), results
        if self.device.type == "cuda":
            assert all(search._graphs._replays for search, _ in graphs._engine._kept.values())  # type: ignore[attr-defined]

    def time_ops(self) -> None:
        for name, case in cases(self.device, torch.bfloat16, TOY if self.tiny else LARGE).items():
            row: dict[str, Any] = {"op": name}
            for backend in ("triton", "torch"):
                case(backend=backend)
                repeats = 1 if self.tiny else 20
                with measured(self.device) as figures:
                    for _ in range(repeats):
                        case(backend=backend)
                row[f"{backend} µs"] = 1e6 * figures["seconds"] / repeats
            self.report["ops"].append(row)

    def time_decodes(self) -> None:
        tokenizer = self.tokenizer if self.tiny else byte_level_tokenizer(pad_to=LARGE.vocab)
        sizes = (
            {"n_embd": 16, "n_layer": 1, "n_head": 1} if self.tiny else {"n_embd": 1280, "n_layer": 36, "n_head": 20}
        )
        with self.device:
            model = random_model("gpt2", len(tokenizer), **sizes).to(torch.bfloat16)
        # Random weights would end a sentence by chance, so every decoder writes the same number of tokens.
        beams, tokens = (2, 3) if self.tiny else (20, 30)
        length: dict[str, Any] = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        paper: dict[str, Any] = {"preset": "paper", "num_beams": beams, **length} | (
            {"lookahead_steps": 1} if self.tiny else {}
        )
        default: dict[str, Any] = length | ({"num_beams": 2} if self.tiny else {})
        kernels, twins = Decoder(model, tokenizer, "triton"), Decoder(model, tokenizer, "torch")
        systems = {
            "transformers": plain(model, tokenizer, beams, **length),
            "default": ours(kernels, **default),
            "paper, beam 20": ours(kernels, **paper),
            "default, twins": ours(twins, **default),
            "paper, beam 20, twins": ours(twins, **paper),
        }
        for item in ITEMS[:1] if self.tiny else ITEMS:
            records: dict[str, list[dict[str, Any]]] = {name: [] for name in systems}
            for turn in range(1 if self.tiny else 4):
                for name, system in systems.items():
                    if turn < 2 or (not name.endswith("twins") and time.monotonic() < self.deadline):
                        records[name].append(system(item))
            warm = {name: runs[1:] or runs for name, runs in records.items()}  # the first compiles and captures
            base = statistics.median(run["seconds"] for run in warm["transformers"])
            for name, runs in warm.items():
                row = {
                    "request": item.name,
                    "decoder": name,
                    **speed(runs, None),
                    "first s": records[name][0]["seconds"],
                }
                self.report["decodes"].append(row | {"x plain": row["median s"] / base, "goal": GOALS.get(name)})
                assert name == "transformers" or all(judge.covered(item.include, runs[0]["text"], PROMPT)), runs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    parser.add_argument("--seconds", type=float, default=400, help="start nothing new after this long")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        if not arguments.tiny:
            raise SystemExit("There is no CUDA device. --tiny runs the checks in Triton's interpreter.")
        if os.environ.get("TRITON_INTERPRET") != "1":  # it has to be set before triton is imported
            os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"TRITON_INTERPRET": "1"})

    check = Check(device, arguments.tiny, arguments.seconds)
    check.kernels("awkward sizes", TOY if arguments.tiny else Sizes(), DTYPES)
    decodes = [("gpt2", "greedy"), ("llama", "soft"), ("t5", "beam"), ("gemma2", "sample"), ("bart", None)]
    for kind, lookahead in decodes[: 1 if arguments.tiny else None]:
        check.attempt(f"decode, {kind}, lookahead {lookahead}", functools.partial(check.decode, kind, lookahead))
    check.attempt("time the ops", check.time_ops)
    check.attempt("time the decodes", check.time_decodes)
    if not arguments.tiny:
        check.kernels("GPT-2-large", LARGE, DTYPES)
        check.kernels("Llama-3-8B", GROUPED, DTYPES[2:])

    report = check.report
    if device.type == "cuda":  # the interpreter's times say nothing
        print("", table(report["ops"]), table(report["decodes"]), json.dumps(report["setting"]), sep="\n\n")
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))
    if report["failed"] or report["skipped"]:
        raise SystemExit(f"Failed: {report['failed']}\nNot run for lack of time: {report['skipped']}")
    print("All checks passed.")


if __name__ == "__main__":
    main()
