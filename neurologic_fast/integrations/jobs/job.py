"""Run a request file to its end, from wherever an earlier run stopped."""

import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from tqdm import tqdm

from ...api.files.requests import FileEntry, RequestFile
from .output import Output

WINDOW = 64  # requests that are sorted into batches together, and then written together

Records = list[dict[str, Any]]
# Takes the windows and a function to tell of progress, and gives the records of each window, in order.
Runner = Callable[[Iterable[list[FileEntry]], Callable[[int], object]], Generator[Records, None, None]]


class Job:
    def __init__(self, requests: RequestFile, output: Output) -> None:
        self._requests, self._output = requests, output
        self.total = sum(1 for _ in requests)
        self.counts: Counter[str] = Counter()
        self.first_error: str | None = None
        self._cut = 0
        self._count(output.written(entry.id for entry in requests))
        self.resumed = self.counts.total()

    def run(self, runner: Runner, window: int = WINDOW) -> None:
        if self.resumed == self.total:
            self._output.append([])
            return
        # A window that was cut short is run again whole. Its batches are then those of an unbroken run, and so is
        # the rounding, which could otherwise turn a near tie the other way.
        start = self.resumed - self.resumed % window
        skip = self.resumed - start
        with (
            tqdm(total=self.total, initial=start, unit=" requests", disable=None, leave=False) as bar,
            closing(runner(self._windows(start, window), bar.update)) as results,
        ):
            for records in results:
                self._requests.file.check_unchanged()
                self._output.append(records[skip:])
                self._count(records[skip:])
                skip = 0

    def summary(self) -> str:
        counts = self.counts
        text = f"{counts.total():,} of {self.total:,} requests are in {self._output.path}: "
        text += ", ".join(f"{counts[kind]:,} {kind}" for kind in ("satisfied", "unsatisfied", "failed")) + "."
        text += f" The token limit cut {self._cut:,} of the texts." if self._cut else ""
        text += f" {self.resumed:,} came from an earlier run." if self.resumed else ""
        return text + (f"\nThe first failure: {self.first_error}" if self.first_error else "")

    def _windows(self, start: int, size: int) -> Iterator[list[FileEntry]]:
        entries = itertools.islice(self._requests, start, None)
        while window := list(itertools.islice(entries, size)):
            yield window

    def _count(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self.counts["failed" if "error" in record else "satisfied" if record["satisfied"] else "unsatisfied"] += 1
            self._cut += record.get("finish_reason") == "length"
            self.first_error = self.first_error or record.get("error")
