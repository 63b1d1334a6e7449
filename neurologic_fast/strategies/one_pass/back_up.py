"""A ban blocks only a phrase's last token. Backing up to its first leaves no stump."""

from ...constraints.packed import PackedMatcher, Step
from ...search.task import Task
from .choices import Choice
from .text import Rules, Text, report

_REACH, _RETRIES = 6, 4  # tokens that a ban can take back, and how often before the text gets further


class BackUp:
    def __init__(self, task: Task, matcher: PackedMatcher, rules: Rules) -> None:
        unwanted = bool(task.program.ban_lists) or min(task.program.bias.values(), default=0) < 0
        unwanted |= bool(task.program.spec and task.program.spec.limits)
        self._task, self._matcher, self._reach = task, matcher, _REACH * (unwanted and rules.back_up)
        self._phrases = matcher
        self.settled = self._retries = 0  # the first counts the tokens that nothing can take back

    def settle(self, main: Text, forks: list[int]) -> None:
        if (settled := min([len(main.tokens) - self._reach, *forks])) > self.settled:
            self.settled, self._retries = settled, 0

    def earlier(self, main: Text, first: int, best: Choice) -> Text | None:
        """Where a ban or a bias has put the model's ``first`` aside: the next best choice where its phrase began.

        That is taken if it costs less than the ``best`` here, or if a stump would be left.
        """
        if not (best.regret > 0 and self._reach and self._retries < _RETRIES):
            return None
        tokens, step = main.tokens, self._matcher.advance(main.state, first)
        if step.allowed and self._matcher.earned(step.state) >= self._matcher.earned(main.state):
            return None
        at, stump = self._start(main, first, step)
        if at == len(tokens) or not (left := self._usable(main.others[at])):
            return None
        choice, *others = left
        if not stump and choice.regret - main.choices[at].regret >= best.regret:
            return None
        text = main.until(at).then(choice, others)
        report(self._task, "Backing up", at, text, main)
        self._retries += 1
        return text

    def _start(self, main: Text, first: int, step: Step) -> tuple[int, bool]:
        """Where the phrase began that ``first`` would complete, and whether a stump is left without it."""
        tokens, starts = main.tokens, range(len(main.tokens), self.settled - 1, -1)
        at = next((at for at in starts if self._unwanted(tokens[:at], (*tokens[at:], first))), len(tokens))
        return at, at < len(tokens) and not step.allowed and self._task.program.vocabulary.continues_word(
            tokens[-1], first
        )

    def _usable(self, choices: list[Choice]) -> list[Choice]:
        return choices

    def _unwanted(self, before: tuple[int, ...], tokens: tuple[int, ...]) -> bool:
        """Whether these tokens alone hold a banned phrase, or one with a bias against it."""
        state = self._phrases.start([*self._task.prompt[-4:], *before[-4:]])
        for token in tokens:
            state = (step := self._phrases.advance(state, token, allow_pending=True)).state
        return not step.can_end or self._phrases.earned(state) < 0
