"""Where a job's windows run: in this process, or on Ray actors with a decoder each."""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...api.files.requests import FileEntry
from ...errors import InputError
from . import cluster
from .job import Records
from .worker import Done, Worker, WorkerSettings, failure

TRIES = 3  # of a request that loses its worker, and of a worker that is lost before it has loaded its model
_WINDOWS_AHEAD = 2  # for each worker, of the first that is not yet written
_CALLS = 2  # on their way to one worker, so that the next is there when one returns


def here(
    settings: WorkerSettings, windows: Iterable[list[FileEntry]], progress: Callable[[int], object]
) -> Generator[Records, None, None]:
    worker = Worker(settings)
    for window in windows:
        yield worker.run(window, progress)


def on_ray(
    settings: WorkerSettings,
    workers: int,
    address: str | None,
    windows: Iterable[list[FileEntry]],
    progress: Callable[[int], object],
) -> Generator[Records, None, None]:
    """Only this process touches the files, so the machines need not share a disk."""
    with cluster.connected(address, workers) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share = cluster.share(nodes, workers, settings.loading.get("device"), address not in (None, "local"))
        pool = _Pool(ray, ray.remote(**share)(_RayWorker), ray.put(settings), workers)
        ahead: deque[list[int]] = deque()

        def first() -> Records:
            while any(number not in pool.done for number in ahead[0]):
                progress(pool.advance())
            return [pool.done.pop(number) for number in ahead.popleft()]

        for window in windows:
            pool.waiting.extend(window)
            ahead.append([entry.number for entry in window])
            if len(ahead) > _WINDOWS_AHEAD * workers:
                yield first()
        while ahead:
            yield first()


class _RayWorker:
    def start(self, settings: WorkerSettings) -> int | InputError:
        """How many requests it runs at once, or a refusal for the user."""
        try:
            self._worker = Worker(settings)
        except InputError as error:
            return error
        return self._worker.at_once

    def exchange(self, entries: list[FileEntry]) -> tuple[Done, list[str]]:
        with warnings.catch_warnings(record=True) as caught:
            return self._worker.exchange(entries), [str(one.message) for one in caught]


@dataclass(eq=False)
class _Actor:
    handle: Any
    calls: deque[Any]
    lost_starts: int
    at_once: int = 0  # until it has started
    holds: dict[int, FileEntry] = field(default_factory=dict)


class _Pool:
    """Ray would run a call again on a restarted actor, but cannot tell which request was at fault. So here, a worker
    that dies or raises is replaced, and each request that it held is tried again alone.
    """

    def __init__(self, ray: Any, remote: Any, settings: Any, workers: int) -> None:
        self._ray, self._remote, self._settings = ray, remote, settings
        self.waiting, self._suspects = deque[FileEntry](), deque[FileEntry]()
        self.done: Done = {}
        self._losses = Counter[int]()
        self._actors = [self._started(0) for _ in range(workers)]

    def advance(self) -> int:
        """Wait for one call. Returns how many requests have ended."""
        for actor in self._actors:
            self._feed(actor)
        calls, before = {actor.calls[0]: actor for actor in self._actors if actor.calls}, len(self.done)
        actor = calls[self._ray.wait(list(calls))[0][0]]
        try:
            answer = self._ray.get(actor.calls.popleft())
        except self._ray.exceptions.RayError as error:  # after a CUDA error, every later call would fail too
            self._replace(actor, f"{getattr(error, 'cause', None) or error}".strip().partition("\n")[0])
            return len(self.done) - before
        if isinstance(answer, InputError):
            raise answer
        if not actor.at_once:
            actor.at_once = answer
            return 0
        records, said = answer
        for number, record in records.items():
            self.done[actor.holds.pop(number).number] = record
        for message in said:
            warnings.warn(message, stacklevel=1)
        return len(records)

    def _started(self, lost_starts: int) -> _Actor:
        handle = self._remote.remote()
        return _Actor(handle, deque([handle.start.remote(self._settings)]), lost_starts)

    def _feed(self, actor: _Actor) -> None:
        while actor.at_once and len(actor.calls) < _CALLS:
            entries = [self._suspects.popleft()] if self._suspects and not actor.holds else []
            if not entries and not self._suspects and not any(map(self._losses.get, actor.holds)):
                entries = [self.waiting.popleft() for _ in range(min(actor.at_once, len(self.waiting)))]
            if not entries and not actor.holds:
                return
            actor.holds |= {entry.number: entry for entry in entries}
            actor.calls.append(actor.handle.exchange.remote(entries))

    def _replace(self, actor: _Actor, cause: str) -> None:
        self._ray.kill(actor.handle)
        lost_starts = 0 if actor.at_once else actor.lost_starts + 1
        if lost_starts == TRIES:
            raise RuntimeError(f"a worker was lost {TRIES} times before it had loaded the model: {cause}")
        warnings.warn(f"a worker is being replaced: {cause}", stacklevel=1)
        for number, entry in actor.holds.items():
            self._losses[number] += 1
            if self._losses[number] < TRIES:
                self._suspects.append(entry)
            else:
                self.done[number] = failure(entry, f"its worker was lost {TRIES} times: {cause}")
        self._actors[self._actors.index(actor)] = self._started(lost_starts)
