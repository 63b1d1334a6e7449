"""One of the paper's tasks: our methods beside the decoders that it compares with."""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from bench.journal import Journal
from bench.measure import environment, table
from bench.paper import metrics
from bench.paper.examples import Example, with_endings
from bench.paper.runner import Runner
from bench.paper.settings import TASKS, Task, methods
from bench.quality import Records
from bench.run import option
from neurologic_fast import InputError
from neurologic_fast.common import limits
from neurologic_fast.integrations.cli.arguments import count

_PAIRS = [("greedy", "wide"), ("fast", "greedy"), ("fast", "plain"), ("auto", "fast"), ("inflect", "auto")]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("task", choices=TASKS)
    add("--data", type=Path, required=True, help="the data folder; or a file of stories or sentences to translate")
    add("--model", help="a name or folder; commongen-tuned and e2e need one from bench/finetune.py")
    add("--size", type=count, help="so many examples, from a fixed shuffle; all by default")
    add("--methods", nargs="+", metavar="NAME")
    add("--num-beams", type=count, help="the paper's by default, like the next two")
    add("--lookahead-steps", type=count)
    add("--openers", type=count, help="try only the first so many")
    add("--option", type=option, action="append", default=[], metavar="NAME=VALUE", help="for the method fast")
    add("--batch-size", type=count, default=5)
    add("--workers", type=count, default=1, help="processes that share the batches")
    add("--threads", type=count, help="of each worker")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    add("--resume", type=Path, help="keep each measurement in this file, and skip those in it")
    add("--json", type=Path, help="write the tables and every output here")
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = parser().parse_args(argv)
    task = TASKS[arguments.task]
    task = task._replace(
        beams=arguments.num_beams or task.beams,
        steps=arguments.lookahead_steps or task.steps,
        openers=task.openers[: arguments.openers],
        fast=dict(arguments.option),
    )
    model, names = arguments.model or task.model, list(arguments.methods or task.methods)
    if not model:
        raise SystemExit(f"{arguments.task} needs --model. bench/finetune.py makes one")
    if unknown := [name for name in names if name not in methods(task)]:
        raise SystemExit(f"{arguments.task} has no method {unknown[0]!r}. It has {', '.join(methods(task))}")
    if "wide" in names and not {"greedy", task.baseline} <= set(names):
        raise SystemExit(f"wide takes its beam from the cost of greedy and {task.baseline}, so it needs both")
    examples = task.read(arguments.data)
    if not examples:
        raise SystemExit(f"{arguments.data} has no examples")
    examples = random.Random(0).sample(examples, len(examples))[: arguments.size]

    threads = arguments.threads or max(1, torch.get_num_threads() // arguments.workers)
    loading = {"name": model, "device": arguments.device, "dtype": arguments.dtype}
    setting = {"task": arguments.task, **loading, **environment(torch.device(arguments.device)), "threads": threads}
    setting["batch size"] = arguments.batch_size
    journal = Journal(arguments.resume, setting)
    runner = Runner(task, loading, threads, arguments.workers, arguments.batch_size, journal)
    try:
        runs = runner.run({name: methods(task)[name] for name in names if name != "wide"}, examples)
        wide = equal_cost_beam(task, runs) if "wide" in names else 0
        runs |= runner.run({"wide": methods(task, wide)["wide"]} if wide else {}, examples)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    setting |= {"examples": len(examples), "beams": task.beams, "lookahead steps": task.steps, "wide beam": wide}
    report(task, examples, {name: runs[name] for name in names}, setting, arguments.json)


def equal_cost_beam(task: Task, runs: dict[str, Records]) -> int:
    """The beam at which the search without lookahead would run as many rows as the one with it."""
    ahead, without = (sum(record["rows"] for record in runs[name]) for name in ("greedy", task.baseline))
    return min(limits.BEAMS, max(task.beams + 1, round(task.beams * ahead / without)))


def report(
    task: Task, examples: list[Example], runs: dict[str, Records], setting: dict[str, Any], path: Path | None
) -> None:
    judged = {name: list(map(with_endings, examples)) if name == "inflect" else examples for name in runs}
    values = {name: metrics.measure(task, judged[name], records) for name, records in runs.items()}
    rows = [{"method": name, **metrics.summary(values[name], runs[name])} for name in runs]
    pairs = [(name, task.baseline) for name in task.lookaheads] + [(f"top-k-{n}", "top-k") for n in task.lookaheads]
    differences = [
        {"difference": f"{one} - {other}", **metrics.difference(values[one], values[other])}
        for one, other in pairs + _PAIRS
        if one in runs and other in runs
    ]
    outputs = [
        {"item": example.name, "prompt": example.prompt, "include": example.include}
        | {name: records[index]["text"] for name, records in runs.items()}
        for index, example in enumerate(examples)
    ]
    first = json.dumps(outputs[0], indent=1, ensure_ascii=False)
    print(*map(table, filter(None, (rows, differences))), first, json.dumps(setting), sep="\n\n")
    if path:
        whole = {"setting": setting, "results": rows, "differences": differences, "outputs": outputs}
        path.write_text(json.dumps(whole, indent=1))


if __name__ == "__main__":
    main()
