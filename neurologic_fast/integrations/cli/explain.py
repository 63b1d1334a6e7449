"""--explain: the search step by step, and the words that met each clause."""

import functools
import itertools
from collections import Counter

import torch

from ...api.result import Result
from ...constraints.formula import Clause, negated, occurrences, required
from ...engine.request import Request
from ...search.plugins import Trace
from ...search.state import written
from ...search.task import Task

_TEXT_WIDTH = 34
_ABSENT = "met, since a negated phrase is absent"
_LEGEND = (
    "rank = logprob / length + reward + ahead. A group is the candidates that meet the same clauses; the beam takes\n"
    "every group's best, then every group's second, and so on. + kept, * complete, - dropped."
)


class Explanation:
    """Run ``request``, which is the given one with observers, and then ask for the report."""

    def __init__(self, request: Request, shown: int) -> None:
        tasks = [task._replace(observer=functools.partial(self._observe, at)) for at, task in enumerate(request.tasks)]
        self.request, self._shown = request._replace(tasks=tasks), shown
        self._steps: list[dict[int, list[str]]] = [{} for _ in tasks]  # for each task, by its searches
        self._seen: list[Task] = []  # so that no other takes their ids

    def report(self, result: Result) -> str:
        lines = [f"Clause {n}: {_name(clause)}" for n, clause in enumerate(self.request.program.given, 1)]
        lines += [f"Strategy: {result.strategy}", *([_LEGEND] if result.strategy != "one_pass" else [])]
        own = self._steps[self.request.openers.index(result.opener)]
        for steps in [own] if own else self._steps:  # its opener has shared the search of another
            lines += itertools.chain(*steps.values())
        lines += ["", f"Output: {result.text!r}, logprob {result.logprob:.2f}"]
        for number, (clause, span) in enumerate(zip(self.request.program.given, result.matches, strict=False), 1):
            how = f"met by {result.text[slice(*span)]!r} at character {span[0] + 1}" if span else _ABSENT
            lines.append(f"Clause {number}: {'not met' if clause in result.unmet else how}")
            lines[-1] += ", at a high price" * (clause in result.forced)
        return "\n".join(lines)

    def _observe(self, place: int, task: Task, trace: Trace | str) -> None:
        """The one-pass strategy says in words what it does."""
        if id(task) not in self._steps[place]:
            self._seen.append(task)
            self._steps[place][id(task)] = _introduction(task, self.request.program.unconstrained)
        if isinstance(trace, str):
            self._steps[place][id(task)].append(trace)
        elif trace.candidates.valid.any():
            self._steps[place][id(task)] += self._step(task, trace)

    def _step(self, task: Task, trace: Trace) -> list[str]:
        state, candidates, base_rank, (rank, _, rollout), columns = trace
        length, decode, kept = int(state.length) + 1, task.program.vocabulary.decode, columns[0].tolist()
        kept = [column for column in kept if column >= 0]
        valid = candidates.valid[0].nonzero()[:, 0]
        order = valid[rank[0, valid].argsort(descending=True, stable=True)].tolist()
        groups, ends = candidates.group[0].tolist(), candidates.ends[0].tolist()
        sizes: Counter[int] = Counter()
        place = {}
        for column in (column for column in order if not ends[column]):
            sizes[groups[column]] += 1
            place[column] = sizes[groups[column]]
        shown = kept[: self._shown] + [column for column in order if ends[column]][:2]
        shown += [column for column in order if column in place and column not in kept][:2]

        lines = ["", f"Step {length}: {len(order)} candidates in {len(sizes)} groups, {len(kept)} kept"]
        lines.append(f"  {'text':>{_TEXT_WIDTH}} {'rank':>7} {'logprob':>8} {'reward':>7} {'ahead':>7}  meets, and why")
        tokens = written(state, candidates, torch.tensor([shown], device=rank.device))[0][0, :, :length]
        for column, ids in zip(shown, tokens.tolist(), strict=True):
            total, base, logprob = (float(part[0, column]) for part in (rank, base_rank, candidates.total))
            met = candidates.match.state.met[0, column, : len(task.program.clauses)].nonzero()[:, 0] + 1
            if ends[column]:
                mark, why = "*", "ends here"
            elif column in kept:
                mark, why = "+", "best of its group" if place[column] == 1 else f"no. {place[column]} of its group"
            else:
                mark, why = "-", f"no. {place[column]} of its group; the beam filled in round {place[kept[-1]]}"
            figures = f"{total:7.2f} {logprob:8.2f} {round(base - logprob / length, 2) + 0:7.2f} {total - base:7.2f}"
            lines.append(f"{mark} {_tail(decode(ids)):>{_TEXT_WIDTH}} {figures}  {met.tolist()} {why}")
            if rollout and (ahead := rollout.tokens[0, column][rollout.slots[0, column] >= 0].tolist()):
                lines.append(f"  {'':>{_TEXT_WIDTH}} ...{decode(ahead)!r}")
        return lines


def _tail(text: str) -> str:
    text = repr(text)  # which also keeps the model's control characters from the terminal
    return text if len(text) <= _TEXT_WIDTH else "..." + text[3 - _TEXT_WIDTH :]


def _name(clause: Clause) -> str:
    name = " or ".join([*map(repr, required(clause)), *(f"not {phrase!r}" for phrase in negated(clause))])
    return name + f", {occurrences(clause)} times" * (occurrences(clause) > 1)


def _introduction(task: Task, plain: bool) -> list[str]:
    if task.program.unconstrained and not plain:
        return ["", "The unconstrained output."]
    lines = ["", "The search under the constraints."] * (not plain)
    lines += [f"It adds to the prompt: {task.hint!r}"] if task.hint else []
    lines += [f"It goes on from {task.text([])!r}"] if task.written else []
    return (
        lines
        + ["Its logprob has the costs of leaving the unconstrained output taken off."] * task.objective.changes_scores
    )
