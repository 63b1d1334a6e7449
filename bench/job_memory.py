"""Resident memory of the command's own process, over a job and over one ten times as long (Linux).

The model is small and random, so that any growth would show beside it.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.measure import resident, table
from bench.synthetic import WORDS, byte_level_tokenizer, tiny_model


def peak(folder: Path, requests: int, flags: list[str]) -> int:
    source, rng, maximum = folder / "in.jsonl", random.Random(0), 0
    with source.open("w") as file:
        for _ in range(requests):
            prompt = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
            print(json.dumps({"prompt": prompt, "include": rng.sample(WORDS[:12], 2)}), file=file)
    flags = [*flags, "--model", str(folder), "--input", str(source), "--output", str(folder / "out"), "--overwrite"]
    with subprocess.Popen([sys.executable, "-m", "neurologic_fast", "generate", *flags]) as job:
        while job.poll() is None:
            with contextlib.suppress(IndexError):  # it has just ended
                maximum = resident("VmHWM", job.pid)
            time.sleep(0.05)
    if job.returncode:
        raise SystemExit(job.returncode)
    return maximum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--workers", help="run on Ray, where that process is the driver")
    arguments = parser.parse_args()
    flags = ["--preset", "fast", "--num-beams", "2", "--max-new-tokens", "8", "--batch-size", "32"]
    flags += ["--workers", arguments.workers] if arguments.workers else []
    with tempfile.TemporaryDirectory() as name:
        tokenizer = byte_level_tokenizer()
        tokenizer.save_pretrained(name)
        tiny_model("gpt2", len(tokenizer)).save_pretrained(name)
        peaks = {n: peak(Path(name), n, flags) for n in (arguments.requests, 10 * arguments.requests)}
    first = peaks[arguments.requests]
    print(table([{"requests": n, "peak MiB": size / 2**20, "x first": size / first} for n, size in peaks.items()]))


if __name__ == "__main__":
    main()
