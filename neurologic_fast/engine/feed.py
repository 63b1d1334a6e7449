"""One step's rows for the calls that name their tokens: texts to extend, guesses after those, and tokens to score.

A text that an earlier pass has guessed needs no row. On a GPU the model also runs a token ahead: a step scans the last
pass's logits, and the device's guesses from that scan go through the model while the host decides. There a text that
nobody guessed is answered a step later.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.constants import GUESSES

from ..runtime.rows import Branches, Rows
from ..runtime.runner import ModelRunner
from ..search.guess import TextScan, deliver, own_choice, scan_together, token_scores, upload_together
from ..search.lookup import Guess
from .calls import Extend, Score
from .request import RequestSlot
from .texts import Ids, SharedPass, Texts, end_to_end, ones


class _Row(NamedTuple):
    parent: int  # among the rows of all the earlier passes
    text: Ids
    guess: int | None = None  # the place of a token after the text, in the guesses of all scans


def needs_no_pass(texts: Texts, call: Extend | Score, runner: ModelRunner) -> bool:
    """On a GPU, the last known text of a chain is the one to run ahead from."""
    if isinstance(call, Score):
        return len(texts.scores) == len(call.tokens)
    if not texts.knows(call.texts):
        return False
    return not runner.queue or any(text[:-1] == call.texts[0] for text in texts.guesses)


class Feed:
    """It leaves ``texts`` as they are. The pass has so many rows of ``others``, and up to ``score_rows`` of scores."""

    def __init__(
        self,
        runner: ModelRunner,
        texts: Mapping[RequestSlot, Texts],
        calls: Mapping[RequestSlot, Extend | Score],
        others: int,
        score_rows: int,
    ) -> None:
        self._runner, self._texts, self.calls = runner, texts, calls
        running = {slot: call for slot, call in calls.items() if not needs_no_pass(texts[slot], call, runner)}
        # Those with logits come first, so that a row has the same number among the paths and among the logits.
        self._passes = sorted(dict.fromkeys(texts[slot].shared for slot in running), key=lambda one: one.logits is None)
        sizes = itertools.accumulate((len(one.branches.path) for one in self._passes), initial=0)
        self._offsets = dict(zip(self._passes, sizes, strict=False))
        self._rows: list[_Row] = []
        self._spans: dict[RequestSlot, slice] = {}
        self._chains: list[range] = []  # rows that each see the one before
        self._guesses: dict[RequestSlot, dict[Ids, Guess]] = {}
        self._scans: list[TextScan] = []
        self._scanned_rows: list[int] = []
        self._read = runner.checkpoint()

        extends = [call for call in running.values() if isinstance(call, Extend)]
        self._width = others + sum(len(call.texts) for call in extends) + score_rows * (len(extends) < len(running))
        wanted = sum(min(GUESSES, 1 + scan.wanted) for call in extends for scan in call.scans)
        self._device_guesses = GUESSES if wanted <= runner.row_cost.free else 1
        for slot, call in running.items():
            first = len(self._rows)
            if isinstance(call, Extend):
                self._plan_texts(slot, call)
            elif score_rows:
                done = len(texts[slot].scores)
                self._add_chain(slot, tuple(call.tokens[:done]), call.tokens[done:-1][: score_rows - 1])
                score_rows -= len(self._rows) - first
            if len(self._rows) > first:
                self._spans[slot] = slice(first, len(self._rows))
        self.rows, self.independent = [self._extended()] if self._rows else [], not self._chains

    def _plan_texts(self, slot: RequestSlot, call: Extend) -> None:
        own = self._texts[slot]
        chains = own.guesser.guesses(call.texts, call.expected, self._width)
        self._width += sum(map(len, chains))
        tokens = tuple(guess.token for guess in chains[0])
        self._guesses[slot] = {call.texts[0] + tokens[: at + 1]: guess for at, guess in enumerate(chains[0])}
        runs_ahead = own.knows(call.texts)
        for at, (text, chain) in enumerate(zip(call.texts, chains, strict=True)):
            tokens = tuple(guess.token for guess in chain)
            if not runs_ahead:
                self._add_chain(slot, text, tokens)
                continue
            if tokens:
                self._add_chain(slot, text + tokens[:1], tokens[1:])
            scan = call.scans[at] if call.scans else own_choice(call.task, self._runner.model)
            row, count = self._offsets[own.shared] + own.row_of(text), min(self._device_guesses, 1 + scan.wanted)
            if len(text) + 1 < call.task.options.max_new_tokens:
                self._rows += [_Row(row, text, len(self._scans) * GUESSES + n) for n in range(count)]
            else:  # nothing follows. The text runs again, only to stay in the pool for a step back.
                self._rows.append(_Row(row, text))
            self._scans.append(TextScan(call.task, text, scan))
            self._scanned_rows.append(row)

    def _add_chain(self, slot: RequestSlot, text: Ids, tokens: Sequence[int]) -> None:
        """A row for the last token of ``text``, and one for each of the ``tokens`` after it."""
        own, first = self._texts[slot], len(self._rows)
        parent = self._offsets[own.shared] + own.row_with(text[:-1])
        self._rows += [_Row(parent, (*text, *tokens[:count])) for count in range(len(tokens) + 1)]
        if tokens:
            self._chains.append(range(first, len(self._rows)))

    def _extended(self) -> Rows:
        runner, device, count, columns = self._runner, self._runner.model.device, len(self._rows), []
        for slot, span in self._spans.items():
            for at, (parent, text, guess) in enumerate(self._rows[span], span.start):
                length, source = (len(text), at) if guess is None else (len(text) + 1, count + guess)
                columns.append((slot.prompt, length, parent, (text or slot.task.prompt)[-1], source))
        arrays = [*np.array(columns, np.int64).T, np.array(self._scanned_rows, np.int64)]
        prompts, lengths, parents, tokens, sources, scanned = upload_together(arrays, device)
        if self._scans:
            logits = end_to_end([one.logits for one in self._passes if one.logits is not None])
            self._scanned = scan_together(logits.index_select(0, scanned), self._scans, runner.backend)
            self._read = runner.checkpoint()
            tokens = torch.cat([tokens, self._scanned.guesses.view(-1)]).index_select(0, sources)
        depth, paths = max(slot.task.options.max_new_tokens for slot in self._spans), []
        for path in (one.branches.path for one in self._passes):
            paths.append(path if path.shape[1] == depth else torch.nn.functional.pad(path, (0, depth - path.shape[1])))
        branches = Branches(prompts, end_to_end(paths).index_select(0, parents), lengths)
        self._branches, rows = runner.pool.extend(branches, ones(count, device), tokens, count)
        for chain in self._chains:  # each row has only its own new slot so far
            start = len(self._rows[chain.start].text)
            square = self._branches.path[chain.start : chain.stop, start : start + len(chain)]
            square.copy_(square.diagonal().clone())
        return runner.pool.rows(rows.places, self._branches, tokens) if self._chains else rows

    def finished(self, logits: Tensor | None) -> tuple[dict[RequestSlot, Texts], dict[RequestSlot, Any]]:
        """Once the pass of ``rows`` is queued: the calls' new texts, and the answers of those that get one."""
        runner, later, answers = self._runner, {}, dict[RequestSlot, Any]()
        guessed = deliver(self._read(self._scanned.packed), self._scans) if self._scans else []
        shared = SharedPass(self._branches, logits) if self._rows else None
        for slot, call in self.calls.items():
            old = new = self._texts[slot]
            if shared and logits is not None and (span := self._spans.get(slot)):
                texts = [text if at is None else (*text, guessed[at]) for _, text, at in self._rows[span]]
                new = old._replace(
                    texts=texts, shared=shared, first_row=span.start, guesses=self._guesses.get(slot, {})
                )
                if isinstance(call, Score):
                    tokens = call.tokens[len(old.scores) :][: len(texts)]
                    scores = token_scores(logits[span], tokens, call.alternatives, call.likeliest, runner)
                    new = new._replace(scores=[*old.scores, *scores], asked=texts[-1])
                elif bias := slot.handle.request.logit_bias:
                    bias.add(logits[span])
                slot.handle.predicted += sum(guess.predicted for guess in new.guesses.values())
                runner.meter.count(guessed=len(new.guesses))
            if isinstance(call, Score):
                answers[slot] = new.scores if len(new.scores) == len(call.tokens) else None
            elif (source := old if runner.queue else new).knows(call.texts):
                answer, new = source.logits(call.texts), new._replace(asked=call.texts[0])
                answers[slot] = self._read(answer) if call.on_host else answer
                if new.asked != old.asked and old.knows(call.texts) and (guess := old.guesses.get(new.asked)):
                    slot.handle.accepted += guess.predicted
                    runner.meter.count(accepted=1)
            later[slot] = new
        return later, answers
