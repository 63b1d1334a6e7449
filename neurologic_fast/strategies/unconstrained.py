"""A baseline is the model's own text, written without constraints. It is the result if it keeps them."""

from typing import Any

from ..constraints.matching import BatchMatcher
from ..constraints.packed import PackedMatcher, Step
from ..search.task import Hypothesis, Task


def unconstrained(task: Task) -> Task:
    return task._replace(program=task.program.stops_only())


def wanted(task: Task, found: list[Hypothesis]) -> list[Hypothesis]:
    """As many distinct texts as the caller has asked for, if there are so many."""
    texts = [task.text(one.tokens) for one in found]
    return [one for at, one in enumerate(found) if texts.index(texts[at]) == at][: task.outputs]


class Checker:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.matcher: Any = task.spec_matcher() if task.program.spec else PackedMatcher(BatchMatcher.of([task.program]))

    def steps(self, tokens: list[int]) -> list[Step]:
        """Up to the first token that breaks a constraint for good."""
        state, steps = self.matcher.start(self._task.prompt), []
        for token in tokens:
            step = self.matcher.advance(state, token, allow_pending=True)
            # A special token has no text, so it would glue two words together and hide a banned one.
            special = token in self._task.program.vocabulary.special and token not in self._task.options.eos_token_id
            if special or not step.allowed:
                break
            state = step.state
            steps.append(step)
        return steps

    def bias(self, one: Hypothesis) -> float:
        steps = self.steps(one.tokens)
        return self.matcher.earned(steps[-1].state) if steps else 0.0

    def kept(self, found: list[Hypothesis]) -> list[Hypothesis]:
        """The wanted outputs, if they all keep the constraints and have no phrase with a bias against it."""
        task, best = self._task, wanted(self._task, found[: self._task.outputs])
        for one in best:
            steps = self.steps(one.tokens)
            if len(steps) < len(one.tokens) or not steps or not self._whole(steps[-1]) or self.bias(one) < 0:
                return []
        return [one._replace(met=[True] * len(task.program.clauses)) for one in best if len(best) == task.outputs]

    def _whole(self, step: Step) -> bool:
        return (
            all(self.matcher.reader.kept(step.state.state)) and step.can_end
            if self._task.program.spec
            else step.satisfied
        )

    def better(self, kept: list[Hypothesis], found: list[Hypothesis]) -> list[Hypothesis]:
        """Baselines that were ``kept`` stand, unless the search has ``found`` more of what a bias asks for."""
        return found if not kept or self.bias(found[0]) > self.bias(kept[0]) else kept

    @property
    def hopes(self) -> bool:
        """Whether a search could earn a bias, whatever the baseline holds."""
        program = self._task.program
        weights = (
            [*program.bias.values(), *(count.weight for count in program.spec.counts)]
            if program.spec
            else program.bias.values()
        )
        return any(weight > 0 for weight in weights)
