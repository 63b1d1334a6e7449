"""Host rules as the scores of a search: each beam keeps a few tokens, from which its text can still be completed."""

import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.pacing import Pacer
from ..constraints.exits import is_sentence_end
from ..constraints.interface import Status
from ..constraints.tracker import Position, Tracker, likeliest_by
from ..search.task import Deferring, NotReady, Processors

_PRICE, _LAST_PRICE = 6.0, 12.0  # nats for a clause that the search's own groups do not know: at first, and more later
_WRONG_NUMBER = 20.0  # nats, so that a beam which says something else wins
_SEARCHES = 4  # for a new completion, among the likeliest tokens of a beam. The others have to fit the last one.
_WIDER = 4  # times as many tokens are looked at as are kept
_NEAR, _TIGHT = 80, 2  # tokens of slack: near the limit, and at it
_PATIENCE = 0.03  # seconds that a step waits for the scores, if it has other clients


class HostScores:
    """For the texts of one prompt. Each keeps about ``width`` of its likeliest tokens, and those of what it wants."""

    def __init__(self, tracker: Tracker, width: int) -> None:
        self.tracker, self._width, self._traits = tracker, width, tracker.program.traits
        self.late: dict[tuple[int, ...], int] = {}  # the texts whose best token did not fit the limit, with that token
        self._kept: dict[tuple[int, ...], dict[int, Position]] = {}  # after the texts of the last two lengths

    def position(self, tokens: tuple[int, ...]) -> Position | None:
        """None unless its last token was kept."""
        return self._kept.get(tokens[:-1], {}).get(tokens[-1]) if tokens else self.tracker.first

    def scores(self, tokens: tuple[int, ...], scores: np.ndarray) -> np.ndarray:
        """``scores`` [vocab], with -inf for every token that is not kept."""
        tracker, out, position = self.tracker, np.full_like(scores, -np.inf), self.position(tokens)
        if position is None and len(positions := tracker.replay(tokens)) > len(tokens):  # a step that is run again
            position = positions[-1]
        if len(tokens) > 1 and tokens[:-2] in self._kept:
            self._kept = {text: kept for text, kept in self._kept.items() if len(text) >= len(tokens) - 1}
        if position is None or position.ended:
            return out
        kept = self._kept[tokens] = {}
        if not self._keep_likeliest(tokens, position, scores):
            legal = tracker.constraint.mask(position.state)[: len(scores)]
            self._keep_likeliest(
                tokens, position, np.where(np.pad(legal, (0, len(scores) - len(legal))), scores, -np.inf)
            )
        starts, continues = tracker.constraint.candidates(position.state, likeliest_by(scores))
        completion = tracker.completion(position)
        for token in {*starts, *continues, *(completion.tokens[:1] if completion else ()), *tracker.ends} - kept.keys():
            if token < len(scores) and (after := tracker.advance(position, token)) and tracker.viable(after):
                kept[token] = after
        price = _PRICE + _LAST_PRICE * max(position.length / tracker.max_tokens, position.status.spent) ** 2
        for token, after in kept.items():
            out[token] = scores[token] + _worth(after.status, price) - _worth(position.status, price)
        if position.status.numerals:
            out[self._wrong_numbers(tokens, position, int(scores.argmax()))] -= _WRONG_NUMBER
        return (
            out
            if self._traits.structured or not self._traits.plans_end
            else self._with_ends(tokens, position, scores, out)
        )

    def _wrong_numbers(self, tokens: tuple[int, ...], position: Position, best: int) -> list[int]:
        """If the ``best`` token is refused in or at a number: the kept ones that would give another in its place."""
        vocabulary = self.tracker.program.vocabulary
        if best >= len(vocabulary) or self.tracker.advance(position, best):
            return []
        written, kept = vocabulary.decode(list(tokens[-2:])), list(self._kept[tokens])
        inside = bool(re.search(r"\d[.,]?\Z", written))
        if re.match(r"[.,]?\d" if inside else r"\D*\d", vocabulary.decode([best])) or (
            inside and not position.status.can_end
        ):
            return [token for token in kept if inside or any(map(str.isdecimal, vocabulary.decode([token])))]
        return []

    def _with_ends(
        self, tokens: tuple[int, ...], position: Position, scores: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Near a limit, a text may end at any sentence's end for nothing, and elsewhere only if the model would."""
        tracker, status = self.tracker, position.status
        ends = [token for token in tracker.ends if token < len(out) and out[token] > -np.inf]
        if not status.spent and tracker.slack(position) >= _NEAR:
            return out
        if not status.missing and is_sentence_end(tracker.program.vocabulary, tokens, len(tokens)):
            if (status.spent > 0.5 or tracker.slack(position) < _TIGHT) and (rest := tracker.shortest(position)):
                out[list(rest.tokens[:1]) or ends[:1]] = out.max()
        elif ends and scores.argmax() not in ends and np.isfinite(out).sum() > len(ends):
            out[ends] = -np.inf
        return out

    def _keep_likeliest(self, tokens: tuple[int, ...], position: Position, scores: np.ndarray) -> bool:
        """False if none of them is legal, so that a mask could find others."""
        tracker, kept, legal, searches = self.tracker, self._kept[tokens], 0, 0
        top = torch.from_numpy(scores).topk(min(len(scores), _WIDER * self._width))
        for token in top.indices[top.values > -torch.inf].tolist():
            if legal < 2 * self._width and len(kept) < self._width and (after := tracker.advance(position, token)):
                searches += not tracker.completion(after, search=False)
                if tracker.viable(after, searches <= _SEARCHES):
                    kept[token] = after
                elif not legal and tracker.is_late(after):
                    self.late[tokens] = token
                legal += 1
        return legal > 0


def _worth(status: Status, price: float) -> float:
    return price * (sum(status.met) + status.letters + status.partial) + status.bias


class HostProcessors(Deferring):
    """The host rules of the tasks of one batch, by their rows, after any ``callers`` processors."""

    changes_scores = True

    def __init__(self, callers: Processors | None = None, pacer: Pacer | None = None) -> None:
        self.callers, self._rows, self._pacer = callers, dict[int, HostScores](), pacer
        self.job: Future[np.ndarray] | None = None
        self.reserved, self.truncates = (callers.reserved, callers.truncates) if callers else (0, False)
        self.stops_outputs = bool(callers and callers.stops_outputs)

    def add(self, row: int, scores: HostScores) -> None:
        self._rows[row] = scores
        self.stops_outputs |= bool(scores.tracker.program.stops)

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        idle = (logprobs.amax(2) == logprobs.amin(2)).tolist()  # a beam that did not run has no logits
        if self.callers and self.callers.changes_scores:
            logprobs = self.callers.process(rows, tokens, logprobs)
        work = functools.partial(self._scores, rows, tokens.tolist(), idle, logprobs.cpu().numpy().copy())
        return torch.from_numpy(self._paced(work, self._pacer) if self._pacer else work()).to(logprobs.device)

    def _scores(self, rows: Sequence[int], tokens: list[Any], idle: list[Any], scores: np.ndarray) -> np.ndarray:
        for at, (row, beams) in enumerate(zip(rows, tokens, strict=True)):
            for beam, text in enumerate(beams if row in self._rows else ()):
                scores[at, beam] = -np.inf if idle[at][beam] else self._rows[row].scores(tuple(text), scores[at, beam])
        return scores

    def _paced(self, work: Callable[[], np.ndarray], pacer: Pacer) -> np.ndarray:
        """A search that sits a step out has to run its pass again, so the wait is longer than for a reply."""
        self.job = self.job or pacer.start(work).future
        if not wait([self.job], _PATIENCE).done:
            raise NotReady
        job, self.job = self.job, None
        return job.result()

    def truncated(self, logprobs: Tensor) -> Tensor:
        assert self.callers
        return self.callers.truncated(logprobs)

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        own = [
            [row in self._rows and self._is_stopped(row, text) for text in texts]
            for row, texts in zip(rows, tokens.tolist(), strict=True)
        ]
        stops = torch.tensor(own, device=tokens.device)
        return stops | self.callers.stops(rows, tokens) if self.callers and self.callers.stops_outputs else stops

    def _is_stopped(self, row: int, text: list[int]) -> bool:
        position = self._rows[row].position(tuple(text))
        return bool(position and position.status.stopped)
