"""--explain: the search step by step, and the words that met each clause."""

from collections import Counter

import torch
from torch import Tensor

from ..constraints.formula import Clause, negated, required
from ..constraints.symbols import symbols
from ..requests import Request
from ..result import Result
from ..search.scheduler import Proposal
from ..search.selection import written
from ..search.state import State, Task

_TEXT_WIDTH = 34
_LEGEND = (
    "rank = logprob / length + reward + ahead. A group is the candidates that meet the same clauses; the beam takes\n"
    "every group's best, then every group's second, and so on. + kept, * complete, - dropped."
)


class Explanation:
    def __init__(self, request: Request, shown: int) -> None:
        self._request, self._shown = request, shown
        self._steps: list[list[str]] = [[] for _ in request.tasks]

    def observe(self, state: State, proposal: Proposal, rank: Tensor, columns: Tensor) -> None:
        for row, task in enumerate(self._request.tasks):
            if proposal.candidates.valid[row].any():
                self._steps[row] += self._step(row, task, state, proposal, rank, columns[row].tolist())

    def report(self, result: Result) -> str:
        row = self._request.openers.index(result.opener)
        task = self._request.tasks[row]
        lines = [f"Clause {n}: {_name(clause)}" for n, clause in enumerate(task.constraints.clauses, 1)]
        lines += [_LEGEND, *self._steps[row], "", f"Output: {result.text!r}, logprob {result.logprob:.2f}"]
        for number, clause in enumerate(task.constraints.clauses, 1):
            lines.append(
                f"Clause {number}: {'not met' if clause in result.unmet else _witness(task, clause, result.text)}"
            )
        return "\n".join(lines)

    def _step(self, row: int, task: Task, state: State, proposal: Proposal, rank: Tensor, kept: list[int]) -> list[str]:
        _, candidates, outlook = proposal
        length, decode = int(state.length[row]) + 1, task.constraints._vocabulary.decode
        kept = [column for column in kept if column >= 0]
        valid = candidates.valid[row].nonzero()[:, 0]
        order = valid[rank[row, valid].argsort(descending=True, stable=True)].tolist()
        groups, ends = candidates.group[row].tolist(), candidates.ends[row].tolist()
        sizes: Counter[int] = Counter()
        place = {}
        for column in (column for column in order if not ends[column]):
            sizes[groups[column]] += 1
            place[column] = sizes[groups[column]]
        shown = kept[: self._shown] + [column for column in order if ends[column]][:2]
        shown += [column for column in order if column in place and column not in kept][:2]

        lines = ["", f"Step {length}: {len(order)} candidates in {len(sizes)} groups, {len(kept)} kept"]
        lines.append(f"  {'text':>{_TEXT_WIDTH}} {'rank':>7} {'logprob':>8} {'reward':>7} {'ahead':>7}  meets, and why")
        tokens = written(state, candidates, torch.tensor([shown] * len(rank), device=rank.device))[row, :, :length]
        for column, ids in zip(shown, tokens.tolist(), strict=True):
            total, base, logprob = (float(part[row, column]) for part in (rank, candidates.rank, candidates.logprob))
            met = candidates.match.state.met[row, column, : len(task.constraints.clauses)].nonzero()[:, 0] + 1
            if ends[column]:
                mark, why = "*", "ends here"
            elif column in kept:
                mark, why = "+", "best of its group" if place[column] == 1 else f"no. {place[column]} of its group"
            else:
                mark, why = "-", f"no. {place[column]} of its group; the beam filled in round {place[kept[-1]]}"
            figures = f"{total:7.2f} {logprob:8.2f} {round(base - logprob / length, 2) + 0:7.2f} {total - base:7.2f}"
            lines.append(f"{mark} {_tail(decode(ids)):>{_TEXT_WIDTH}} {figures}  {met.tolist()} {why}")
            if outlook and (ahead := [token for token in outlook.tokens[row, column].tolist() if token >= 0]):
                lines.append(f"  {'':>{_TEXT_WIDTH}} ...{decode(ahead)!r}")
        return lines


def _tail(text: str) -> str:
    text = repr(text)  # which also keeps the model's control characters from the terminal
    return text if len(text) <= _TEXT_WIDTH else "..." + text[3 - _TEXT_WIDTH :]


def _name(clause: Clause) -> str:
    return " or ".join([*map(repr, required(clause)), *(f"not {phrase!r}" for phrase in negated(clause))])


def _witness(task: Task, clause: Clause, text: str) -> str:
    """The first words of ``text`` that meet the clause, by the matcher's own reading."""
    constraints = task.constraints
    padded = (constraints._vocabulary.last_character(task.prompt) or " ") + text + " "
    for start in range(len(text)):
        for phrase in required(clause):
            if constraints._pattern(phrase) in symbols(padded[start : start + len(phrase) + 2], constraints._reading):
                words = text[start : start + len(phrase)]
                if symbols(words, constraints._reading) == symbols(phrase, constraints._reading):
                    return f"met by {words!r} at character {start + 1}"
    return "met, since a negated phrase is absent"
