"""Time and memory of forest ranking against the number of paths, beside two searches of the same lattice."""

import argparse
import json
import math
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kenlm
import torch

from bench.common.measure import environment, table
from neurologic_fast import Forest
from neurologic_fast.forest.language import END as FINAL
from neurologic_fast.forest.language import Languages
from neurologic_fast.forest.ngrams import END, START, NGrams, Words
from neurologic_fast.forest.order import children_first
from support.arpa import write_random_arpa

WORDS = [f"w{number}" for number in range(120)]
Lattice = dict[int, dict[str, int]]  # each state's arcs; the start comes first, and every arc leads to a later state
_MAX_LISTED = 2_000_000


def sentence(clauses: int) -> Forest:
    """Shaped like Langkilde's example: clauses in the active or the passive voice, which share their noun phrases."""
    chance = random.Random(0)

    def choice(n: int, *more: str) -> Forest:
        return Forest.either(*chance.sample(WORDS, n), *more)

    parts = []
    for _ in range(clauses):
        agent, patient = (Forest(choice(2, ""), choice(2)) for _ in range(2))
        modal = choice(3)
        passive = Forest(patient, modal, choice(1), choice(2), choice(1), agent)
        parts += [Forest.either(Forest(agent, modal, choice(2), patient), passive), choice(2)]
    return Forest(*parts)


def lattice(forest: Forest) -> Lattice:
    languages = Languages()
    states = list(
        children_first([forest.__wrapped__.language(languages)], lambda state: languages.moves(state).values())
    )
    return {state: languages.moves(state) for state in reversed(states)}


def exhaustive(arcs: Lattice, model: Any) -> float:
    """Every path, as in the paper's comparison. Paths share the score of a common start."""
    lm = NGrams(model)
    best, stack = -math.inf, [(next(iter(arcs)), (START,) * (lm.order - 1), 0.0)]
    while stack:
        state, context, score = stack.pop()
        if state == FINAL:
            best = max(best, score + lm.score(context, END))
        stack += [(to, (*context[1:], word), score + lm.score(context, word)) for word, to in arcs[state].items()]
    return best


def viterbi(arcs: Lattice, model: Any) -> float:
    """Exact too: the best score for each state and context."""
    lm = NGrams(model)
    reached: dict[int, dict[Words, float]] = {next(iter(arcs)): {(START,) * (lm.order - 1): 0.0}}
    for state in list(arcs)[:-1]:
        for context, score in reached.pop(state).items():
            for word, to in arcs[state].items():
                known, after = reached.setdefault(to, {}), (*context[1:], word)
                known[after] = max(known.get(after, -math.inf), score + lm.score(context, word))
    return max(score + lm.score(context, END) for context, score in reached[FINAL].items())


def measure(search: Callable[[], float]) -> dict[str, float]:
    times = []
    for _ in range(3):
        start = time.process_time()
        score = search()
        times.append(time.process_time() - start)
    tracemalloc.start()  # in a run of its own, since tracing is slow
    search()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"ms": 1000 * sorted(times)[1], "peak KiB": peak / 1024, "score": score}


def compare(forest: Forest, model: Any) -> list[dict[str, Any]]:
    arcs, paths = lattice(forest), forest.count()
    searches = {"forest": lambda: forest.rank(model)[0].score, "lattice, Viterbi": lambda: viterbi(arcs, model)}
    searches["forest, 10 best"] = lambda: forest.rank(model, 10)[0].score
    if paths <= _MAX_LISTED:
        searches["lattice, exhaustive"] = lambda: exhaustive(arcs, model)
    rows = [{"order": model.order, "sentences": f"{paths:.1e}", "search": n, **measure(s)} for n, s in searches.items()]
    if any(abs(row["score"] - rows[0]["score"]) > 1e-3 for row in rows):
        raise SystemExit(f"the searches disagree:\n{table(rows)}")
    return rows


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    colours = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(row["search"] for row in rows))}
    for axes, measured in zip(figure.subplots(1, 2), ("ms", "peak KiB"), strict=True):
        for order, name in dict.fromkeys((row["order"], row["search"]) for row in rows):
            points = [(float(r["sentences"]), r[measured]) for r in rows if (r["order"], r["search"]) == (order, name)]
            style = {"color": colours[name], "marker": ".", "linestyle": ":" if order == 2 else "-"}
            axes.loglog(*zip(*points, strict=True), label=f"{name} ({order}-gram)", **style)
        axes.set(xlabel="paths", ylabel=measured)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clauses", type=int, nargs="+", default=[1, 2, 4, 6, 10, 16])
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="write the table here too")


def run(arguments: argparse.Namespace) -> None:
    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    with tempfile.TemporaryDirectory() as folder:
        models = [kenlm.Model(str(write_random_arpa(Path(folder, f"{n}"), WORDS, n)), config) for n in (2, 3)]
    rows = [row for model in models for size in arguments.clauses for row in compare(sentence(size), model)]
    setting = environment(torch.device("cpu"))
    print(table(rows), json.dumps(setting), sep="\n\n")
    if arguments.plot:
        plot(rows, arguments.plot)
    if arguments.json:
        arguments.json.write_text(json.dumps({"setting": setting, "results": rows}, indent=1))
