"""Counts and times of a decode, by phase."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch


@dataclass
class Profile:
    """What ``Decoder.profile()`` collects."""

    steps: int = 0
    rows: int = 0  # tokens run through the model, padding included
    # Host time in each phase, less the phases inside it. "forward" is the model. On a GPU the host only queues
    # work, so read the named ranges of a torch.profiler trace instead.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class _Clock(threading.local):
    open: tuple[str, ...] = ()  # the phases that this thread is in, outermost first
    since = 0.0


class Meter:
    """Adds to the profiles that are open, and names the same phases for torch.profiler."""

    def __init__(self) -> None:
        self._profiles: dict[int, Profile] = {}
        self.clock = _Clock()

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        profile = Profile()
        try:
            self._profiles[id(profile)] = profile
            yield profile
        finally:
            del self._profiles[id(profile)]

    def count(self, steps: int = 0, rows: int = 0) -> None:
        for profile in list(self._profiles.values()):
            profile.steps += steps
            profile.rows += rows

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self.clock.open
        try:
            self._switch((*outer, name))
            if torch.autograd._profiler_enabled():  # noqa: SLF001
                with torch.profiler.record_function(f"neurologic/{name}"):
                    yield
            else:
                yield
        finally:
            self._switch(outer)

    def _switch(self, phases: tuple[str, ...]) -> None:
        clock, now = self.clock, time.perf_counter()
        for profile in list(self._profiles.values()) if clock.open else ():
            profile.seconds[clock.open[-1]] += now - clock.since
        clock.open, clock.since = phases, now
