"""Requests join, share steps, and leave.

All that runs is in ``waiting``, ``tables`` and ``texts``, which are replaced whole. What the KV pool and the arena hold
is worked out from them, so an error or a Ctrl-C at any point leaves the engine as it was before or after that step. A
strategy that is interrupted starts again, and comes to the same text.
"""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence, Set
from concurrent import futures
from typing import Any

import torch

from ..common.tensors import one_row
from ..constraints.arena import ConstraintArena
from ..errors import NoMemoryError, bad_logits
from ..runtime.cuda import Read
from ..runtime.kv_pool import Held
from ..runtime.runner import ModelRunner
from ..search.final_text import Contenders, FinalText
from ..search.hypotheses import searched
from ..search.settings import Layout, layout_of, unusable_tokens
from ..search.state import State
from ..search.task import Task
from . import prefill
from .calls import Extend, Score
from .feed import Feed, needs_no_pass
from .memory import out_of_memory
from .prefill import Prefill
from .repairs import with_repairs
from .request import Request, RequestHandle, RequestSlot, Run
from .runs import PATIENCE, resume, start_job
from .scheduler import Scheduler, groups
from .stepper import Stepper
from .table import Table
from .texts import Texts, held_slots

_OUT_OF_MEMORY = "the search ran out of memory. Lower num_beams, max_new_tokens or the lookahead"
_NAP = 0.005  # seconds that a step with nothing to run waits for a job


class Engine:
    """One thread at a time may call ``step`` or ``release``. Any thread may add and abort."""

    def __init__(self, runner: ModelRunner, budget: int, suppressed: Sequence[int]) -> None:
        self.runner, self.arena, self._suppressed = runner, ConstraintArena(runner.model.device), list(suppressed)
        self.scheduler, self.stepper = Scheduler(runner, budget), Stepper(runner)
        self.waiting: dict[RequestSlot, Prefill] = {}  # for their prompts
        self.tables: list[Table] = []
        self.texts: dict[RequestSlot, Texts] = {}  # of the calls whose tokens the host knows
        self._wrap = functools.partial(with_repairs, unusable=self._unusable, meter=runner.meter)
        self._retained: object = None  # the slots and prompts for which the arena and the pool were last swept
        self._handles: dict[int, RequestHandle] = {}  # those without an outcome, in the order of their coming
        self._ids = itertools.count()
        self._events: list[RequestHandle] = []
        self.busy = False  # its last step had work for the model

    @property
    def idle(self) -> bool:
        return not self._handles and not self._slots()

    @property
    def running(self) -> int:
        """The calls that hold rows or a prompt."""
        return len(self._slots())

    def add(self, request: Request, *, stream: bool = False) -> RequestHandle:
        return self.add_all([request], stream=stream)[0]

    def add_all(
        self, requests: Sequence[Request], *, stream: bool = False, interactive: bool = False
    ) -> list[RequestHandle]:
        """No step comes between them. With ``stream``, a handle's text grows as its request runs.

        While a request is ``interactive``, as a stream is, steps are kept short.
        """
        # Which opener wins is not known before the end.
        handles = [
            RequestHandle(next(self._ids), request, stream and len(request.openers) == 1, stream or interactive)
            for request in requests
        ]
        self._handles |= {handle.id: handle for handle in handles}
        return handles

    def abort(self, id: int) -> None:
        """Its rows are freed by the next ``step`` or ``release``."""
        if handle := self._handles.pop(id, None):
            _stop_jobs(handle)

    def step(self) -> list[RequestHandle]:
        """Move every running request on by a token. Returns the handles that have new text or an outcome."""
        with self.runner.active(), self.runner.meter.phase("other"):
            ready, new = self._schedule()
            if ready:
                self._run(ready, new)
            elif not self.waiting:
                jobs = [run.job for run in self._runs()] + [slot.scoring_job for slot in self._running()]
                futures.wait(filter(None, jobs), _NAP, futures.FIRST_COMPLETED)
            self._hand_back()
        events, self._events = list(dict.fromkeys(self._events)), []
        return events

    def _schedule(self) -> tuple[list[RequestSlot], set[RequestSlot]]:
        """The slots to run, and those that have not run yet. Right guesses are used up before the next pass."""
        self._resume()
        progress = [one for table in self.tables for one in table.progress]
        if not all(one.exact for one in progress) and not (self._reads_late() and any(one.rows for one in progress)):
            self._collect(self.tables, self.runner.checkpoint(), late=False)
            self._release()
        calls = self._calls([slot for slot, one in self.texts.items() if one.guesses and not slot.waits_for_host])
        if guessed := [slot for slot, call in calls.items() if needs_no_pass(self.texts[slot], call, self.runner)]:
            return guessed, set()
        new = self._admit()
        ready = [slot for slot in self._running() if not slot.waits_for_host]
        self.busy = bool(ready or self.waiting)
        return ready, new

    def _run(self, ready: list[RequestSlot], new: set[RequestSlot]) -> None:
        before, read = self.tables, self.runner.checkpoint()
        self._isolate(ready, self._advance, new)
        # The device has this step to work on while the host waits for the last one.
        if self._reads_late() and [table.slots for table in before] == [table.slots for table in self.tables]:
            self._collect(before, read, late=True)
        else:
            self._collect(self.tables, self.runner.checkpoint(), late=False)

    def _hand_back(self) -> None:
        self._resume()
        # Most jobs are short, and their requests would else miss every other pass.
        if jobs := [run.job for run in self._runs() if run.job and run.paced and not run.slow]:
            futures.wait(jobs, PATIENCE)
            for run in self._runs():
                run.slow |= run.job in jobs and not run.answered
            self._resume()

    def _reads_late(self) -> bool:
        return bool(self.runner.queue) and not any(slot.task.reads_back for slot in self._running())

    def release(self) -> None:
        """Free the rows, the cache and the constraints of the tasks that have ended or been aborted."""
        with self.runner.active():
            self._release()

    def _release(self) -> None:
        self._keep(lambda slot: slot.handle.id in self._handles and not slot.call.ended)
        if self.idle:
            self.busy = False
            self.scheduler.reset()
            self.runner.pool.trim()

    def _runs(self) -> list[Run]:
        return [run for handle in list(self._handles.values()) for run in handle.runs if run.found is None]

    def _interactive(self) -> bool:
        return any(handle.interactive for handle in list(self._handles.values()))

    def _resume(self) -> None:
        """Let each strategy that has its answer go on to its next call."""
        for handle in list(self._handles.values()):
            try:
                for run in handle.runs:
                    if run.found is None and (run.resuming or run.answered):
                        self._go_on(run)
                if handle.outcome is not None:
                    self._end(handle, handle.outcome)
                elif all(run.found is not None for run in handle.runs):
                    self._conclude_request(handle)
            except Exception as error:
                self._end(handle, NoMemoryError(_OUT_OF_MEMORY) if out_of_memory(error) else error)
        self._release()

    def _go_on(self, run: Run) -> None:
        handle = run.handle
        if handle.concluding and run.job:
            handle.outcome = run.job.result()
            return
        with self.runner.meter.phase("strategy"):
            resume(run, self._wrap, self._interactive, self.runner.model.device.type == "cpu")
        for call in () if run.job else run.calls:
            if call.streams and call.extend and handle.stream and handle.stream.task is call.task:
                self._events += [handle] * handle.stream.settle(list(call.extend.texts[0][: call.extend.settled]))
            elif call.streams:
                handle.stream = FinalText(call.task, self._unusable(call.task))

    def _conclude_request(self, handle: RequestHandle) -> None:
        request, last = handle.request, next((run for run in handle.runs if run.paced), None)
        conclude = functools.partial(request.conclude, request, [run.found or [] for run in handle.runs])
        if last:  # the final check is host work too
            handle.concluding, last.found = True, None
            start_job(last, conclude)
        else:
            self._end(handle, conclude())

    def _running(self) -> list[RequestSlot]:
        return list(dict.fromkeys([*(slot for table in self.tables for slot in table.slots), *self.texts]))

    def _slots(self) -> list[RequestSlot]:
        return [*self._running(), *self.waiting]

    def held(self) -> list[Held]:
        return [held for table in self.tables for held in table.held] + held_slots(self.texts.values())

    def _unusable(self, task: Task) -> set[int]:
        return unusable_tokens(layout_of(task, self.runner.model.vocab), self._suppressed)

    def _keep(self, stays: Callable[[RequestSlot], bool]) -> None:
        slots, pool = self._slots(), self.runner.pool
        if not all(map(stays, slots)):
            self._remember_replies()
            self.waiting = {slot: one for slot, one in self.waiting.items() if stays(slot)}
            self.tables = _narrowed(self.tables, stays)
            self.texts = {slot: texts for slot, texts in self.texts.items() if stays(slot)}
            slots = self._slots()
        numbers = {slot.prompt for slot in slots}.union(*(run.prompts for run in self._runs()))
        if not slots or (slots, numbers) != self._retained or len(numbers) != len(pool.placement.numbers):
            self.arena.retain([task.program for table in self.tables for task in table.tasks])
            pool.retain_prompts(numbers)
            self._retained = slots, numbers

    def _remember_replies(self) -> None:
        """Those that have ended, for a reply's next part or the next turn. A wide beam keeps no path."""
        ended = {slot: one for slot, one in self.texts.items() if slot.call.ended and slot.call.answer is not None}
        replies = [(slot, one.asked, one.path(one.asked)) for slot, one in ended.items()]
        for table in self.tables:
            lone = enumerate(table.slots if table.layout.num_beams == 1 and table.slots[0] not in self.texts else ())
            paths = table.state.beams.branches.path
            replies += [(slot, slot.call.answer.stored, paths[row, 0]) for row, slot in lone if slot.call.answer]
        try:
            for slot, tokens, path in replies:
                run, whole = slot.call.run, (*slot.task.prompt, *tokens)
                if slot.call.ended and (not slot.task.hint or slot.task.writes != "text"):  # no next turn has a hint
                    prompt = self.runner.pool.placement.numbers[slot.prompt]
                    self.runner.remember(prompt, whole[len(slot.task.prompt) - 1 :], path)
                    run.stored.append(whole)
        except Exception as error:
            if not out_of_memory(error):
                raise
            self.runner.pool.cache.clear()

    def _admit(self) -> set[RequestSlot]:
        """Let calls join, and prefill. Returns the slots that have not run a step yet."""
        calls = (call for run in self._runs() for call in run.calls)
        admitted = self.scheduler.admit(calls, self._slots())
        new = {*self.waiting, *admitted}
        if admitted:
            self._isolate(admitted, self._place, new)
        if self.waiting:
            self.busy = True
            self._isolate(list(self.waiting), self._prefill, new)
            waiting = groups(slot for slot in self.waiting if slot.handle.id in self._handles)
            done = [group for group in waiting if all(self.waiting[slot].done(self.runner) for slot in group)]
            if done:
                self._isolate([slot for group in done for slot in group], self._start, new)
        return new

    def _place(self, slots: list[RequestSlot]) -> None:
        runner, new = self.runner, {slot: Prefill.of(slot) for slot in slots}
        with runner.meter.phase("prepare"):
            footprint = self.scheduler.footprint([*self._slots(), *slots])
            depth = max(slot.task.options.max_new_tokens for slot in slots)
            runner.limit_cache(self.scheduler.spare(footprint))
            runner.limit_states(footprint.states)
            runner.place({slot.prompt: one.prompt for slot, one in new.items()}, footprint.slots, depth, self.held())
            runner.limit_cache(self.scheduler.spare(footprint))  # the pool may have grown in advance
            for slot, one in new.items():
                runner.pool.copy_start(one.prompt, slot.call.run.prompts)
            self.waiting = self.waiting | new
            for slot in slots:
                slot.call.run.prompts = set()
            for slot in slots:
                slot.call.run.prompts.add(slot.prompt)

    def _prefill(self, slots: list[RequestSlot]) -> None:
        runner = self.runner
        with runner.meter.phase("prepare"):
            prefill.advance(runner, {slot: self.waiting[slot] for slot in slots}, self._known_rows())

    def _known_rows(self) -> int:
        """The most tokens of prompts in one step, and the most to score."""
        if not self._interactive():
            return sys.maxsize
        scores = [slot for slot in self._slots() if slot.call.score]
        return self.runner.prefill_rows(shared=not set(scores).issuperset(self._running())) // (2 if scores else 1)

    def _start(self, slots: list[RequestSlot]) -> None:
        runner, fed = self.runner, [slot for slot in slots if slot.call.extend or slot.call.score]
        searches = [slot for slot in slots if not (slot.call.extend or slot.call.score)]
        with runner.meter.phase("prepare"):
            self.arena.add([slot.task.program for slot in searches])
            layouts: dict[Layout, list[RequestSlot]] = {}
            for slot in searches:
                layouts.setdefault(layout_of(slot.task, runner.model.vocab), []).append(slot)
            tables = list(self.tables)
            for layout, alike in layouts.items():
                new = Table.of(alike, layout, self.arena, runner, self._suppressed)
                at = next((at for at, table in enumerate(tables) if table.layout == layout), len(tables))
                tables[at : at + 1] = [tables[at].joined(new) if at < len(tables) else new]
                # With graphs, the host learns of a search's tokens too late to guess the next.
                if layout.num_beams == 1 and not layout.lookahead and not runner.queue:
                    fed += alike
            texts = {slot: Texts.of(slot.task, slot.prompt, runner) for slot in fed}
            started = set(slots)
            waiting = {slot: one for slot, one in self.waiting.items() if slot not in started}
            self.waiting, self.tables, self.texts = waiting, tables, self.texts | texts

    def _calls(self, slots: list[RequestSlot]) -> dict[RequestSlot, Extend | Score]:
        """What those with ``texts`` ask of the model. A search of one beam asks for that beam's text."""
        calls = {slot: call for slot in slots if (call := slot.call.extend or slot.call.score)}
        lone = {slot for slot in slots if slot in self.texts and slot not in calls}
        for table in self.tables if lone else ():
            for slot, progress, tokens in zip(table.slots, table.progress, table.state.beams.tokens, strict=True):
                if slot in lone:
                    calls[slot] = Extend(slot.task, [tuple(tokens[0, : progress.tokens].tolist())])
        return calls

    def _advance(self, slots: list[RequestSlot]) -> None:
        runner, chosen, calls = self.runner, set(slots), self._calls(slots)
        runner.pool.retain(*self.held())
        tables, idle = _narrowed(self.tables, chosen.__contains__), _narrowed(self.tables, lambda s: s not in chosen)
        known = {slot: one for table in tables for slot, one in zip(table.slots, table.progress, strict=True)}
        written = {slot: known[slot].tokens if slot in known else len(self.texts[slot].asked) for slot in slots}
        runner.expect([max(len(slot.task.prompt) + n, len(slot.task.source or ())) for slot, n in written.items()])
        others = sum(one.rows for slot, one in known.items() if slot not in calls)
        feed = Feed(runner, self.texts, calls, others, score_rows=min(runner.chunk_rows, self._known_rows()))
        stepped = self.stepper.step(tables, feed)
        for slot, error in stepped.errors.items():
            self._end(slot.handle, error)
        self.tables, self.texts = idle + stepped.tables, self.texts | stepped.texts
        for slot, answer in stepped.answers.items():
            slot.call.answer = answer

    def _collect(self, tables: list[Table], read: Read[Any], late: bool) -> None:
        """Learn from ``tables``, which have the slots of ``self.tables``, who has new text and who has ended."""
        informed = []
        for table, current in zip(tables, self.tables, strict=True):
            contenders = Contenders.of(table.state)
            known = read(contenders if any(slot.call.streams for slot in table.slots) else contenders[:2])
            informed.append(current.informed(known[0], known[1], late))
            for row, (slot, progress) in enumerate(zip(table.slots, informed[-1].progress, strict=True)):
                stream = slot.handle.stream
                if slot.handle.id not in self._handles:
                    continue
                if not progress.beams:
                    self._isolate([slot], functools.partial(self._conclude, read(one_row(table.state, row))))
                elif stream and slot.call.streams and stream.update(known, row):
                    self._events.append(slot.handle)
        self.tables = informed

    def _conclude(self, state: State, slots: list[RequestSlot]) -> None:
        (slot,) = slots
        if state.faulty:
            raise bad_logits(self.runner.model.dtype)
        slot.call.answer, slot.call.ended = searched(slot.task, state), True

    def _end(self, handle: RequestHandle, outcome: object) -> None:
        if handle.outcome is None:
            handle.outcome = outcome
        _stop_jobs(handle)
        handle.runs = []  # they point back to it, and hold their strategies' tensors
        self._handles.pop(handle.id, None)
        self._events.append(handle)

    def _isolate(
        self, slots: list[RequestSlot], work: Callable[[list[RequestSlot]], None], new: Set[RequestSlot] = frozenset()
    ) -> None:
        """Do ``work``. If it raises, do it by halves, until the slots at fault stand alone and fail.

        Without memory, the prefix cache goes first. Then those that are ``new`` go back to wait, having little to lose.
        """
        try:
            return work(slots)
        except Exception as caught:
            error = caught
        if out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            if self.runner.pool.cache.tokens:
                self.runner.pool.cache.clear()
                self.runner.limit_cache(0)
                return self._isolate(slots, work, new)
            error = NoMemoryError(_OUT_OF_MEMORY)
            everyone, waiting = list(dict.fromkeys([*self._slots(), *slots])), new & set(slots)
            if waiting:
                for slot in waiting:
                    slot.call.run.prompts = set()
                self._keep(lambda slot: slot not in waiting)
                self.runner.pool.shrink()
            torch.cuda.empty_cache()
            if waiting and len(groups(everyone)) > 1:
                self.scheduler.back_off(everyone)
                rest = [slot for slot in slots if slot not in waiting]
                return self._isolate(rest, work) if rest else None
        parts = groups(slots)
        if len(parts) > 1:
            for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
                self._isolate([slot for group in half for slot in group], work, new)
        else:
            for slot in slots:
                self._end(slot.handle, error)


def _narrowed(tables: Sequence[Table], stays: Callable[[RequestSlot], bool]) -> list[Table]:
    places = [[at for at, slot in enumerate(table.slots) if stays(slot)] for table in tables]
    return [table.only(some) for table, some in zip(tables, places, strict=True) if some]


def _stop_jobs(handle: RequestHandle) -> None:
    for run in handle.runs:
        if run.paced:
            run.paced.stop()
