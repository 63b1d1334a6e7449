"""The output file, which is also the record of how far a job has come."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ...errors import InputError

FORMAT = 1  # of the .job file
_WAY_OUT = "Name another --output, or pass --overwrite to start it afresh"


class Output:
    """Appends whole lines to ``path``. Beside it, ``path.job`` says which input and options they came from."""

    def __init__(self, path: Path, identity: dict[str, Any], overwrite: bool) -> None:
        self.path, self._identity = path, json.loads(json.dumps(identity))
        self._note = path.with_name(path.name + ".job")
        self._begun = False
        self.first_default = False  # the job names no preset, so it began when "fast" was the default
        self.line_options = True  # a job that began before lines could hold options goes on without them
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, so a job could not resume from it")
        real = path.resolve()
        self._lock = filelock.FileLock(real.with_name(f".{real.name}.lock"), timeout=0, thread_local=False)
        try:
            real.parent.stat()  # the lock would make the folder
            self._lock.acquire()
            self._begun = path.exists() and bool(path.stat().st_size) and not overwrite
            if self._begun:
                self._check_identity()
            self._file = path.open("ab+", buffering=0)
        except filelock.Timeout:
            raise InputError(f"another job is writing {self.path}") from None
        except BaseException as error:
            self._lock.release()
            if isinstance(error, OSError):
                raise InputError(f"cannot write {path}: {error.strerror}") from error
            raise

    def written(self, ids: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """The lines so far, each checked against the input's ``ids``. A half-written last line is then cut off."""
        if not self._begun:
            return
        size, ids = 0, iter(ids)
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    record = json.loads(line)
                    intact = record["id"] == next(ids) and ("error" in record or "satisfied" in record)
                except (ValueError, KeyError, TypeError, StopIteration):
                    intact = False
                if not intact:
                    raise InputError(
                        f"{self.path}, line {number}: this is not the result of request {number}. "
                        f"Delete the lines from there on to resume. Otherwise: {_WAY_OUT}"
                    )
                size += len(line)
                yield record
        self._file.truncate(size)

    def append(self, records: list[dict[str, Any]]) -> None:
        if not self._begun:  # only now, so that a job that cannot start leaves an old output as it was
            self._file.truncate(0)
            os.fsync(self._file.fileno())
            with self._note.open("w", encoding="utf-8") as note:
                json.dump({"format": FORMAT, "preset": "auto", "line_options": True, **self._identity}, note, indent=1)
                note.flush()
                os.fsync(note.fileno())
            self._begun = True
        # A lone surrogate can only stand inside a JSON string, where its backslash form is the right escape.
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        data = memoryview(text.encode(errors="backslashreplace"))
        while data:
            data = data[self._file.write(data) :]
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._lock.release()

    def _check_identity(self) -> None:
        try:
            stored = dict(json.loads(self._note.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"{self.path} exists, and no readable {self._note.name} says what made it. {_WAY_OUT}"
            ) from None
        if stored.pop("format", None) != FORMAT:
            raise InputError(f"{self._note} was written by a newer release of neurologic-fast. Upgrade to resume")
        self.line_options = bool(stored.pop("line_options", False))
        if "preset" not in stored:
            self.first_default = True
            stored["preset"] = "fast"
        # Without --preset a job goes on under the default that it began with.
        self._identity.setdefault("preset", "fast" if self.first_default else "auto")
        changed = sorted(key for key in {*stored, *self._identity} if stored.get(key) != self._identity.get(key))
        if changed:
            raise InputError(
                f"{self.path} was made with another {', '.join(changed)}: see {self._note.name}. {_WAY_OUT}"
            )
