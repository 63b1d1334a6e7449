"""The last resort of a search that met a dead end: finish its text without the model.

The search reserves tokens for each unmet clause, but cannot foresee that a ban, an n-gram rule or a clause with a
negation will block the way. The repair backs up, and tries the required phrases in every order that matters.
"""

import torch

from ..constraints.matching import BatchMatcher, MatchState
from ..tensors import take
from .task import Task

_WIDTH = 64
_FILLERS = (",", " and", " a", " the", " ", "-")  # to part two phrases that must not touch, or to add length
_CHECKPOINT = 8  # the repair tries every so many tokens on its way back, so a stream can prove that it will stop there


class Replay:
    """One text of a task, matched on the host."""

    def __init__(self, task: Task, unusable: set[int]) -> None:
        self._task, self._unusable, self._matcher = task, unusable, BatchMatcher.of([task.program])
        spelled = map(task.program.vocabulary.spell_shortest, _FILLERS)
        self._fillers = [ids[0] for ids in spelled if ids and len(ids) == 1]
        self._states = [self._matcher.start([task.prompt])]
        self.tokens: list[int] = []
        self.clean = 0  # the length of the longest start that breaks no constraint by ending
        self.satisfied = 0  # and of the longest that meets every clause too

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            match = self._matcher.advance(self._states[-1], torch.tensor([[[token]]]))
            self._states.append(match.state)
            self.tokens.append(token)
            self.clean = len(self.tokens) if match.can_end else self.clean
            self.satisfied = len(self.tokens) if match.satisfied else self.satisfied

    def met(self, length: int) -> list[bool]:
        return self._states[length].met[0, 0, : len(self._task.program.clauses)].tolist()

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
        options = self._task.options
        for rest in self._completions(self._states[cut], options.min_new_tokens - cut, options.max_new_tokens - cut):
            whole = self.tokens[:cut] + rest
            if self._unusable.isdisjoint(whole) and set(whole[:-1]).isdisjoint(options.eos_token_id):
                return whole
        return None

    def _completions(self, state: MatchState, least: int, most: int) -> list[list[int]]:
        """A beam search on the tokens still needed, over distinct states."""
        matcher = self._matcher
        written: list[list[int]] = [[]]
        idle, fewest = 0, float("inf")
        for length in range(1, most + 1):
            wanted = matcher.next_tokens(state)
            required = matcher.constraint_tokens(wanted)
            tokens = torch.cat([required, required.new_tensor(self._fillers).expand(1, len(written), -1)], 2)
            match = matcher.advance(state, tokens.clamp(min=0), wanted)
            width, flat_tokens = tokens.shape[2], tokens.flatten().tolist()
            open_ = (match.allowed[0] & (tokens.flatten() >= 0)).nonzero()[:, 0]
            order = open_[match.need[0, open_].argsort(stable=True)].tolist()
            done = [written[i // width] + [flat_tokens[i]] for i in order[:_WIDTH] if match.satisfied[0, i]]
            if done and length >= least:
                return done[:4]
            distinct: dict[bytes, int] = {}
            for index in order:
                if not match.stopped[0, index] and len(distinct) < _WIDTH:
                    distinct.setdefault(b"".join(part[0, index].numpy().tobytes() for part in match.state), index)
            if not distinct:
                break
            need = int(match.need[0, order[0]])
            idle, fewest = (0, need) if need < fewest or length < least else (idle + 1, fewest)
            if idle > 2 * matcher.tables.spellings.tokens.shape[2] + 8:
                break
            written = [written[index // width] + [flat_tokens[index]] for index in distinct.values()]
            state = take(match.state, torch.tensor([list(distinct.values())]))
        return []
