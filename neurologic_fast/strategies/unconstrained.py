"""The baseline is the model's own text, written without constraints. It is the result if it keeps them."""

from ..constraints.assembly import assemble
from ..constraints.interface import Leeway, State, Status
from ..search.task import Hypothesis, Task


def unconstrained(task: Task) -> Task:
    return task._replace(program=task.program.stops_only())


def wanted(task: Task, found: list[Hypothesis]) -> list[Hypothesis]:
    """As many distinct texts as the caller has asked for, if there are so many."""
    texts = [task.text(one.tokens) for one in found]
    return [one for at, one in enumerate(found) if texts.index(texts[at]) == at][: task.outputs]


class Checker:
    def __init__(self, task: Task) -> None:
        self._task, self._vocabulary, self.constraint = task, task.program.vocabulary, assemble(task.program)
        self.rewards = task.program.traits.rewards  # a search could earn a bias, whatever the baseline holds

    def states(self, tokens: list[int]) -> list[State]:
        """After each token, up to the first that breaks a constraint for good."""
        vocabulary, states = self._vocabulary, []
        state = self.constraint.start(vocabulary.last_character(self._task.prompt))
        for token in tokens:
            if vocabulary.pieces[token]:
                state = self.constraint.advance(state, vocabulary.pieces[token], token, Leeway.PENDING)
            # Any other special token would glue two words together, and hide a banned one.
            if state is None or not (vocabulary.pieces[token] or token in self._task.options.eos_token_id):
                break
            states.append(state)
        return states

    def status(self, tokens: list[int]) -> Status | None:
        """None if they break a constraint for good."""
        states = self.states(tokens)
        return self.constraint.status(states[-1]) if states and len(states) == len(tokens) else None

    def kept(self, found: list[Hypothesis]) -> list[Hypothesis]:
        """The wanted outputs, if they all keep the constraints and have no phrase with a bias against it."""
        task, best = self._task, wanted(self._task, found[: self._task.outputs])
        if not all((status := self.status(one.tokens)) and status.satisfied and status.bias >= 0 for one in best):
            return []
        return [one._replace(met=[True] * len(task.program.clauses)) for one in best if len(best) == task.outputs]

    def better(self, kept: list[Hypothesis], found: list[Hypothesis]) -> list[Hypothesis]:
        """Baselines that were ``kept`` stand, unless the search has ``found`` more of what a bias asks for."""
        return found if not kept or self._bias(found[0]) > self._bias(kept[0]) else kept

    def _bias(self, one: Hypothesis) -> float:
        return status.bias if (status := self.status(one.tokens)) else 0.0
