"""Quality against time on CommonGen, for the settings among which the default preset was chosen."""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.quality import Quality, speed
from bench.systems import Bench, System, add_arguments, ours, plain

BASELINE, REFERENCE = "transformers, beam 20", "paper, beam 5"


def systems(bench: Bench) -> dict[str, System]:
    decoder = bench.decoder
    none: dict[str, Any] = {"preset": "paper", "lookahead": None}
    one_step: dict[str, Any] = {"preset": "paper", "num_beams": 5, "lookahead_steps": 1}
    reward: dict[str, Any] = {"tokens_per_beam": 8, "clause_reward": 5.5}
    return {
        BASELINE: plain(bench.stock_model(), decoder.tokenizer, 20),
        REFERENCE: ours(decoder, preset="paper", num_beams=5),
        "1 step, beam 5": ours(decoder, **one_step),
        "none, beam 5": ours(decoder, num_beams=5, **none),
        "none, beam 20": ours(decoder, num_beams=20, **none),
        "none, beam 64": ours(decoder, num_beams=64, **none),
        "reward, beam 20": ours(decoder, num_beams=20, **none, **reward),
        "fast, beam 20": ours(decoder, num_beams=20),
        "fast, beam 48": ours(decoder, num_beams=48),
        "fast, beam 64": ours(decoder, num_beams=64),
        "fast, beam 128": ours(decoder, num_beams=128),
    }


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    markers = {"paper": "*", "1 step": "s", "none": "v", "fast": "o"}
    for axis, metric, label in zip(axes, ("score", "BLEU-4"), ("mean final score", "BLEU-4"), strict=True):
        for index, row in enumerate(rows):
            style = {"marker": markers.get(row["decoder"].split(",")[0], "D"), "color": f"C{index % 10}", "s": 60}
            axis.scatter(row["x plain"], row[metric], label=row["decoder"] if axis is axes[0] else None, **style)
        axis.axvline(1, color="grey", linestyle=":")
        axis.set(xscale="log", xlabel=f"time over that of {BASELINE}", ylabel=label)
        axis.set_xticks([0.5, 1, 2, 5], ["0.5", "1", "2", "5"])
        axis.minorticks_off()
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args(argv)
    if not arguments.data:
        parser.error("quality needs references: give --data")
    bench = Bench(arguments)
    results, quality = bench.run(systems(bench)), Quality(bench.items)
    # With one thread, processor time is the same as the clock's, less the disturbance of other programs.
    clock = "cpu_seconds" if arguments.threads == 1 and bench.device.type == "cpu" else "seconds"
    rows = []
    for name, records in results.items():
        figures = speed(records, results[BASELINE], clock)
        row = {"decoder": name, **{key: figures[key] for key in ("x plain", "steps", "rows", "coverage %")}}
        rows.append(row if name == BASELINE else row | quality.summary(records, results[REFERENCE]))
    bench.report(rows, sets=len(bench.items))
    if arguments.plot:
        plot(rows[1:], arguments.plot)


if __name__ == "__main__":
    main()
