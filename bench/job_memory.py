"""Resident memory over a job of 1,000 requests, on a small random model beside which any growth would show."""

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

REQUESTS = 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer, rng = Path(name), byte_level_tokenizer(), random.Random(0)
        tokenizer.save_pretrained(folder)
        tiny_model("gpt2", len(tokenizer)).save_pretrained(folder)
        source, output = folder / "in.jsonl", folder / "out.jsonl"
        with source.open("w") as file:
            for _ in range(REQUESTS):
                prompt = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
                print(json.dumps({"prompt": prompt, "include": rng.sample(WORDS, 2)}), file=file)
        output.touch()
        flags = ["--model", name, "--input", str(source), "--output", str(output), "--num-beams", "8"]
        peaks = [0] * 5
        with subprocess.Popen([sys.executable, "-m", "neurologic_fast", "generate", *flags]) as job:
            while job.poll() is None and (done := output.read_bytes().count(b"\n")) < REQUESTS:
                fifth = 5 * done // REQUESTS
                peaks[fifth] = max(peaks[fifth], resident("VmRSS", job.pid))
                time.sleep(0.05)
    if job.returncode:
        raise SystemExit(job.returncode)
    rows = [
        {"fifth of the job": n, "peak MiB": peak / 2**20, "x first": peak / peaks[0]} for n, peak in enumerate(peaks, 1)
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
