"""How time and memory grow along one axis at a time, and what long ban lists and long prompts cost."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.data import PROMPT, Item
from bench.measure import measured
from bench.systems import Bench, System, add_arguments
from neurologic_fast import BanList, Decoder
from neurologic_fast.api.decoder import session_of

AXES: dict[str, list[Any]] = {
    "beam": [4, 16, 64],
    "lookahead": [0, 1, 2, 5],
    "batch": [1, 10],
    "prompt": [90, 900],
    "output": [30, 300],
    "clauses": [2, 8, 64],
    "bans": [0, 10, 2000, 10_000],
    "rollouts": [400],
}


class Sweep:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        texts = decoder.tokenizer.batch_decode([[token] for token in range(len(decoder.tokenizer))])
        words = [text[1:] for text in texts if text[0] == " " and text[1:].isalpha() and text.islower()]
        self.words = words[min(500, len(words) // 2) :]  # past the commonest, without which there is no English

    def system(self, axis: str, value: int) -> System:
        # Every setting writes a fixed number of tokens, so that only the axis differs.
        tokens = value if axis == "output" else 80 if axis == "clauses" else 20
        options: dict[str, Any] = {
            "preset": "fast",
            "num_beams": 16,
            "max_new_tokens": tokens,
            "min_new_tokens": tokens,
        }
        prompt, notes = PROMPT, {}
        if axis == "beam":
            options["num_beams"] = value
        elif axis == "lookahead":
            options |= {"preset": "paper", "num_beams": 4, "lookahead_steps": value}
        elif axis in ("prompt", "rollouts"):
            prompt = " ".join(["", *random.Random(0).choices(self.words, k=900 if axis == "rollouts" else value)])
        elif axis == "bans" and value:
            rng = random.Random(0)
            phrases = [" ".join(rng.choices(self.words, k=rng.randint(1, 3))) for _ in range(value)]
            start = time.perf_counter()
            options["exclude"] = BanList(phrases)
            notes["compile s"] = time.perf_counter() - start
        if axis == "rollouts":  # 20 beams x 20 tokens, none of which the likelihood heuristic can prune
            options = {"preset": "paper", "num_beams": 20, "lookahead_steps": 5, "max_new_tokens": 7}
            notes["allowance MiB"] = self._allowance(900, value, 5)

        def run(item: Item) -> dict[str, Any]:
            include: list[Any] = [] if axis == "rollouts" else self.words[:value] if axis == "clauses" else item.include
            if bans := options.get("exclude"):
                include = [clause for clause in include if not all(map(bans.find, clause))]
            requests = [{"prompt": prompt, "include": include}] * (value if axis == "batch" else 1)
            with self.decoder.profile() as profile, measured(self.decoder.model.device) as figures:
                self.decoder.generate_batch(requests, **options)
            return figures | {
                "steps": profile.steps,
                "rows": profile.rows,
                "forward": profile.seconds["forward"],
                **notes,
            }

        return run

    @property
    def weights(self) -> int:
        return sum(parameter.nbytes for parameter in self.decoder.model.parameters())

    def _allowance(self, prompt: int, rollouts: int, steps: int) -> float:
        """The weights, one copy of the prompt's cache, and the rollouts' own tokens and logits."""
        model = session_of(self.decoder).model
        return (self.weights + (prompt + rollouts * steps) * model.slot_bytes + rollouts * model.vocab * 4) / 2**20


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("axes", nargs="*", help=f"of {', '.join(AXES)}; all by default")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.axes) - set(AXES):
        parser.error(f"unknown axes: {sorted(unknown)}")
    bench = Bench(arguments)
    sweep, rows = Sweep(bench.decoder), []
    bench.decoder.generate(PROMPT, "a", "b", max_new_tokens=2)  # builds the tokenizer's tables
    for axis in arguments.axes or AXES:
        systems = {f"{axis} {value}": sweep.system(axis, value) for value in AXES[axis]}
        for name, records in bench.run(systems, warm_up=False).items():
            rows.append({"setting": name, **_summary(records, sweep.weights)})
    bench.report(rows)


def _summary(records: list[dict[str, Any]], weights: int) -> dict[str, Any]:
    def median(of: Callable[[dict[str, Any]], float]) -> float:
        return float(statistics.median(map(of, records)))

    row: dict[str, Any] = {
        "seconds": median(lambda r: r["seconds"]),
        "ms/step": median(lambda r: 1000 * r["seconds"] / r["steps"]),
        "rows": median(lambda r: r["rows"]),
        "model s": median(lambda r: r["forward"]),
        "outside the model %": median(lambda r: 100 * (1 - r["forward"] / r["seconds"])),
        **{note: records[0][note] for note in ("compile s", "allowance MiB") if note in records[0]},
    }
    if records[0]["peak_bytes"] is not None:
        row["peak MiB"] = max(record["peak_bytes"] for record in records) / 2**20
        if "allowance MiB" in row:
            row["x allowance"] = (weights / 2**20 + row["peak MiB"]) / row["allowance MiB"]
    return row


if __name__ == "__main__":
    main()
