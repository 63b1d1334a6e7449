"""Measurements kept in a file as they are made, so that a run can resume."""

import json
from pathlib import Path
from typing import Any


class Journal:
    """JSON lines. Without a path nothing is kept. A line that was cut short is dropped."""

    def __init__(self, path: Path | None, setting: dict[str, Any]) -> None:
        self._path, self._setting = path, setting
        self.records: list[dict[str, Any]] = []
        if not path:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            file.seek(0)
            content = file.read()
            whole = content[: content.rfind(b"\n") + 1]
            try:
                self.records = [json.loads(line) for line in whole.splitlines()]
                others = [record["setting"] for record in self.records if record["setting"] != setting]
                if content[len(whole) :][:1] not in b"{":
                    raise ValueError
            except (ValueError, KeyError, TypeError):
                raise SystemExit(f"{path} is not a file of measurements") from None
            if others:
                raise SystemExit(f"{path} was measured with another model, machine or version: {others[0]}")
            file.truncate(len(whole))

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        self.records.append(record | {"setting": self._setting})
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(self.records[-1]), file=file)
        return self.records[-1]
