"""The last resort of a search that met a dead end: finish its text without the model.

The search reserves tokens for each unmet clause, but cannot foresee that a ban, an n-gram rule or a clause with a
negation will block the way. The repair backs up to a place from which the text has a completion.
"""

from ..constraints.completion import FIRST_EFFORT, Completer
from ..constraints.packed import Phrases
from .task import Hypothesis, Overrulable, Task

_CHECKPOINT = 8  # the repair tries every so many tokens on its way back, so a stream can prove that it will stop there


def repaired(task: Task, tokens: list[int], unusable: set[int], ended: bool) -> Hypothesis:
    """One that meets every clause if it can be made; else the text, or at a dead end its last clean start.

    It has no log-probabilities yet.
    """
    replay = Replay(task, unusable)
    replay.extend(tokens)
    # A caller's processors and criteria may have closed the other ways, and cannot be overruled.
    better = replay.repaired() if isinstance(task.processors, Overrulable | None) else None
    if better is None:
        length = len(tokens) if ended else replay.clean
        return Hypothesis(tokens[:length], [], 0.0, replay.met(length), task.reason(tokens[:length], ended))
    if task.forced_end is not None and len(better) < task.options.max_new_tokens:
        better += [task.forced_end] * (better[-1] not in task.options.eos_token_id)
    return Hypothesis(better, [], 0.0, [True] * len(task.program.clauses), task.reason(better, False))


class Replay:
    """One text of a task, matched on the host."""

    def __init__(self, task: Task, unusable: set[int]) -> None:
        self._task, self._unusable, self._phrases = task, unusable, Phrases(task.program)
        self._states = [self._phrases.start(task.program.vocabulary.last_character(task.prompt))]
        self.tokens: list[int] = []
        self.clean = 0  # the length of the longest start that breaks no constraint by ending
        self.satisfied = 0  # and of the longest that meets every clause too

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._states.append(step := self._phrases.step(self._states[-1].packed, token, False))
            self.tokens.append(token)
            self.clean = len(self.tokens) if step.can_end else self.clean
            self.satisfied = len(self.tokens) if step.satisfied else self.satisfied

    def met(self, length: int) -> list[bool]:
        return list(map(bool, self._phrases.status(self._states[length]).met[: len(self._task.program.clauses)]))

    def repaired(self) -> list[int] | None:
        """A start of the text and a way on from it that meets every clause. It keeps all that was ever satisfied."""
        end = len(self.tokens)
        cuts = {end + 1 - (1 << power) for power in range(end.bit_length() + 1)} | {*range(0, end, _CHECKPOINT)}
        for cut in sorted({max(cut, self.satisfied) for cut in cuts}, reverse=True):
            if whole := self._completed(cut):
                return whole
        return self.tokens[: self.satisfied] or None

    def kept(self, known: int) -> int:
        """How many tokens any repair of a longer text would keep. Up to ``known`` tokens, it has been asked before."""
        cut = len(self.tokens) // _CHECKPOINT * _CHECKPOINT
        return cut if cut > max(known, self.satisfied) and self._completed(cut) else self.satisfied

    def _completed(self, cut: int) -> list[int] | None:
        options, start = self._task.options, self.tokens[:cut]
        if not self._unusable.isdisjoint(start) or not set(start).isdisjoint(options.eos_token_id):
            return None
        room = options.max_new_tokens - cut - (self._task.forced_end is not None)
        completer = Completer(self._phrases, self._unusable.union(options.eos_token_id))
        # Each place gets a short search, and the start a long one.
        effort = FIRST_EFFORT // 16 if cut else FIRST_EFFORT
        found = completer.complete(self._states[cut], room, effort=effort, minimum=options.min_new_tokens - cut)
        return found and [*start, *found.tokens]
