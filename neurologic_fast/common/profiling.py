"""Counts and times of a decode, by phase."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

_UNMEASURED = nullcontext()


@dataclass
class Profile:
    """What ``Decoder.profile()`` collects."""

    steps: int = 0
    rows: int = 0  # tokens run through the model, padding included
    # Host time in each phase, less the phases inside it. "forward" is the model. On a GPU the host only queues
    # work, so read the named ranges of a torch.profiler trace instead.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    guessed: int = 0  # of the rows, those that were guesses at later tokens
    accepted: int = 0  # of those, the ones that saved a pass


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

    def count(self, steps: int = 0, rows: int = 0, guessed: int = 0, accepted: int = 0) -> None:
        for profile in list(self._profiles.values()):
            profile.steps += steps
            profile.rows += rows
            profile.guessed += guessed
            profile.accepted += accepted

    def phase(self, name: str) -> AbstractContextManager[None]:
        """It costs next to nothing while no one is measuring."""
        traced = torch.autograd._profiler_enabled()  # noqa: SLF001
        return _Phase(self, name, traced) if self._profiles or traced else _UNMEASURED

    def switch(self, phases: tuple[str, ...]) -> None:
        clock, now = self.clock, time.perf_counter()
        for profile in list(self._profiles.values()) if clock.open else ():
            profile.seconds[clock.open[-1]] += now - clock.since
        clock.open, clock.since = phases, now


class _Phase:
    def __init__(self, meter: Meter, name: str, traced: bool) -> None:
        self._meter, self._name, self._outer = meter, name, meter.clock.open
        self._range = torch.profiler.record_function(f"neurologic/{name}") if traced else None

    def __enter__(self) -> None:
        self._meter.switch((*self._outer, self._name))
        if self._range:
            self._range.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._range:
            self._range.__exit__(*error)
        self._meter.switch(self._outer)
