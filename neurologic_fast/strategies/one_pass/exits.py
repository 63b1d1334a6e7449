"""A text that runs into a limit goes back to the best place to end a sentence, and ends there."""

from collections.abc import Iterator

from ...constraints.spec.matcher import Position
from ...search.task import Task
from .choices import Choice
from .spec_choices import SpecChooser
from .text import Text, report

_LOST = 0.12  # nats for each token that is taken back
_LINE_END = 2.0  # the most that a mark costs where the model ended a line without one
_EARLY, _SHORTEST_STRING = (
    4.0,
    12,
)  # in JSON, while tokens are left: the dearest mark, and the tokens of a string to cut


class Exits:
    def __init__(self, task: Task, chooser: SpecChooser) -> None:
        self._task, self._marks, self._matcher, self._budget = task, chooser.marks, chooser.matcher, chooser.budget
        self.floor = 0  # no exit lies before so many tokens, so a stream may show them
        self._taken = 0  # the tokens at the last exit. The next lies after it, or the text could go round for ever.

    def passed(self, main: Text) -> None:
        state = main.state
        free = not self._budget.near(state) or not state.state.reading.in_prose
        if free or (self._budget.ends_sentence(main.tokens) and self._ready(state)):
            self.floor = len(main.tokens)

    def taken(self, main: Text, refused: bool, ranked: list[Choice], settled: int) -> Text | None:
        """``refused`` says that the model's own next token is not among ``ranked``."""
        state, plan = main.state, self._matcher.plan(main.state)
        if state.due or not plan or not state.state.reading.in_prose:
            return None
        is_json = self._matcher.spec.is_json
        last = self._budget.tight(state) and (refused or (self._budget.out_of_tokens(state) and not is_json))
        # One long string must leave tokens for the values after it.
        early = is_json and self._budget.slack(state) < min(2 * (len(plan.tokens) - 3), self._matcher.maximum // 3)
        if not last and not (early and self._in_one_string(main, len(main.tokens) - _SHORTEST_STRING)):
            return None
        exits = sorted(
            self._exits(main, ranked, settled), key=lambda one: one[0] + _LOST * (len(main.tokens) - len(one[1].tokens))
        )
        for cost, text in exits:
            if (last or cost < _EARLY) and self._ready(text.state):
                report(self._task, "At the limit", len(text.tokens) - 1, text, main)
                rest = self._matcher.fresh_plan(text.state).tokens
                text.state.due = (
                    rest[:1] if self._matcher.spec.is_json else (*rest, *self._task.options.eos_token_id[:1])
                )
                self.floor = self._taken = len(text.tokens)
                return text
        return None

    def _ready(self, state: Position) -> bool:
        """In JSON, later strings may take what is missing."""
        return self._matcher.viable(state) and (
            self._matcher.spec.is_json or not self._matcher.plans.lacks(state.state)
        )

    def _in_one_string(self, main: Text, start: int) -> bool:
        return start > 0 and all(one.step.state.state.reading.in_prose for one in main.choices[start - 1 :])

    def _exits(self, main: Text, ranked: list[Choice], settled: int) -> Iterator[tuple[float, Text]]:
        pieces = self._task.program.vocabulary.pieces
        for at in range(len(main.tokens), max(settled - 1, self._taken), -1):
            last, text = main.choices[at - 1], main.until(at)
            if not last.step.state.state.reading.in_prose:
                return
            if self._budget.ends_sentence(text.tokens):
                yield 0.0, text._replace(state=last.step.state)
            elif self._matcher.spec.is_json and not self._in_one_string(text, at - _SHORTEST_STRING):
                if at < len(main.tokens) and not self._task.program.vocabulary.continues_word(
                    last.token, main.tokens[at]
                ):
                    yield _EARLY, text._replace(state=last.step.state)  # a name or a tag takes no mark
            elif pieces[last.token][-1:].isalnum() or pieces[last.token][-1:] >= b"\x80":
                breaks = at < len(main.tokens) and pieces[main.tokens[at]].startswith(b"\n")
                for mark in main.others[at] if at < len(main.tokens) else ranked:
                    if mark.token in self._marks:
                        yield min(mark.regret, _LINE_END) if breaks else mark.regret, text.then(mark, [])
