"""Counts and times of a decode, by phase."""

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


class Meter:
    """Adds to a profile, and names the same phases for torch.profiler."""

    def __init__(self) -> None:
        self.profile = Profile()
        self.open: list[str] = []  # the phases that are running, outermost first
        self._since = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._book()
        self.open.append(name)
        try:
            if torch.autograd._profiler_enabled():
                with torch.profiler.record_function(f"neurologic/{name}"):
                    yield
            else:
                yield
        finally:
            self._book()
            self.open.pop()

    def _book(self) -> None:
        now = time.perf_counter()
        if self.open:
            self.profile.seconds[self.open[-1]] += now - self._since
        self._since = now
