"""A table of source and target terms."""

import re
from collections.abc import Mapping
from typing import Any

from ..constraints.formula import checked_phrase
from ..constraints.symbols import Normalization, pattern
from ..errors import InputError
from ..textfile import TextFile
from .cells import alternatives
from .table import Table

_FIELDS = {name + ending: name for name in ("source", "target") for ending in ("", " term", " terms")}
_NORMALIZATION = Normalization(ignore_case=True, loose=True)


class Glossary:
    def __init__(self, file: TextFile) -> None:
        self._targets: dict[bytes, list[str]] = {}  # by the source term's symbols
        for line, row, fault in Table(file, _FIELDS, ["source", "target"]):
            try:
                if fault:
                    raise InputError(fault)
                sources, targets = (
                    [checked_phrase(term, f"the {name} column") for term in alternatives(row.get(name, ""))]
                    for name in ("source", "target")
                )
            except InputError as error:
                raise file.error(line, str(error)) from error
            for source in sources:
                known = self._targets.setdefault(_symbols(source), [])
                known += [target for target in targets if target not in known]

    def clauses(self, prompt: Any) -> list[list[str]]:
        """For each source term in the prompt, its targets. A term inside a longer one gives way to it."""
        if isinstance(prompt, list):  # chat messages: the user's own words
            said = [m.get("content") for m in prompt if isinstance(m, Mapping) and m.get("role") == "user"]
            prompt = " . ".join(content for content in said if isinstance(content, str))
        if not isinstance(prompt, str) or not prompt.strip():
            return []
        text = _symbols(prompt)
        spans = [
            (found.start(), found.start() + len(term), term)
            for term in self._targets
            if term in text
            for found in re.finditer(b"(?=%s)" % re.escape(term), text)
        ]
        terms, reach = [], 0
        for _, end, term in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > reach:
                terms.append(term)
                reach = end
        return [list(targets) for targets in dict.fromkeys(tuple(self._targets[term]) for term in terms)]


def _symbols(text: str) -> bytes:
    """Any run of white space reads as one space, and a curly apostrophe as a straight one."""
    return pattern(" ".join(text.replace("’", "'").split()), _NORMALIZATION, whole_words=True)
