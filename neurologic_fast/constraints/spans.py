"""The spans of a source that must come out unchanged: placeholders, tags, URLs, and those that the caller names."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..common import limits
from ..errors import ConstraintError
from .formula import Pattern, Regex, checked_phrase, listed
from .lazy.base import DEAD, LazyState
from .lazy.phrases import nfa_of
from .lazy.prose import Suffixes

# A space is not taken for a flag, or "50% in all" would hold a placeholder.
_PRINTF = r"%(?:\d+\$|\(\w+\))?[-+#0]?\d*(?:\.\d+)?(?:ll|l|h)?[sdifgexXuc@]"
# No text can be read as attributes in two ways, or a tag that fails to match would take exponential time.
_BRACES = r"\{(?:[^{}<]|\{[^{}<]*\})*\}"
_ATTRIBUTE = rf"[\w:@.-]+(?:=(?:\"[^\"]*\"|'[^']*'|{_BRACES}|[^\s<>\"'{{][^\s<>]*))?|{_BRACES}"
_TAG = rf"</?[A-Za-z0-9][\w:-]*(?:\s+(?:{_ATTRIBUTE}))*\s*/?>"
PLACEHOLDERS = rf"\{{\{{[^{{}}\n]+\}}\}}|[$%]?\{{[\w.]*(?:[:!][^{{}}\s]*)?\}}|%%|{_PRINTF}|{_TAG}"
_URL = r"(?:https?://|www\.)(?:\([^\s()<>]*\)|[^\s()<>\"])*(?:\([^\s()<>]*\)|[^\s()<>\".,;:!?'\]])"
_OTHERS = rf"{_URL}|(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|&#?\w+;"
_UNNUMBERED = re.compile(r"%(?!\d+\$|[(%{]).*|\{(?:[:!].*)?\}")  # these are filled in by their order
MASK = r"\[\d+\]"


class Span(NamedTuple):
    text: str  # as the model is to write it
    source: str  # as the source has it
    before: str = ""  # the source's characters on either side
    after: str = ""


def find_spans(source: str, keep: Any, masks: bool) -> list[tuple[int, int]]:
    """Of two that overlap, the first counts, or else the longer. With ``masks``, text that looks like one is kept."""
    given = [] if keep is True else [checked_phrase(one, "keep") for one in listed(keep, "keep")]
    regexes = [one.text for one in given if isinstance(one, Regex)]
    limits.check("the number of regexes in keep", len(regexes), limits.REGEXES)
    found = {one.span() for one in re.finditer(f"{PLACEHOLDERS}|{_OTHERS}" + f"|{MASK}" * masks, source)}
    for regex in regexes:
        found.update(nfa_of(regex).spans(source, limits.REGEX_STEPS // len(regexes)))
    for phrase in given:
        if isinstance(phrase, Pattern):
            raise ConstraintError(f"keep takes True, or a list of strings and Regex, not {phrase!r}")
        if isinstance(phrase, str) and phrase in source:
            found.update(one.span() for one in re.finditer(bounded(phrase), source))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
        if not spans or start >= spans[-1][1]:
            limits.check("the length of a span to keep", end - start, limits.REGEX_CHARACTERS)
            spans.append((start, end))
    limits.check("the number of spans to keep", len(spans), limits.KEPT_SPANS)
    return spans


def spans_of(source: str, places: Sequence[tuple[int, int]], masks: bool) -> list[Span]:
    return [
        Span(f"[{n}]" if masks else source[start:end], source[start:end], source[:start][-1:], source[end : end + 1])
        for n, (start, end) in enumerate(places, 1)
    ]


def bounded(text: str, before: str = "", after: str = "") -> str:
    """An expression for ``text`` that is not part of a longer word, unless it is so between these neighbours."""
    word, url = re.compile(r"\w", re.ASCII).match, re.fullmatch(_URL, text)
    left = "(?<![A-Za-z0-9_])" if word(text[0]) and not word(before) else ""
    right = "(?![A-Za-z0-9_])" if word(text[-1]) and not word(after) else ""
    return left + re.escape(text) + (r"(?![\w/#=&%-])" if url else right)


def restored(text: str, spans: Sequence[Span], final: bool) -> str:
    """``text`` with each mask's span in its place. Unless ``final``, it stops before what may become a mask."""
    sources = {span.text: span for span in spans}
    text = text if final else re.sub(r" ?(?:\[\d*)?\Z", "", text)
    whole, last = "", None
    for at, part in enumerate(re.split(f"({MASK})", text)):
        # A model sets a mask off as a word, but a tag holds its text closely.
        if last and _tag(last.source)[0] > 0 and last.after.strip():
            part = part.removeprefix(" ")
        if last and part[:1].isalnum() and last.source[-1].isalnum() and not last.after.isalnum():
            part = " " + part
        if last := sources.get(part) if at % 2 else None:
            whole = whole.removesuffix(" ") if _tag(last.source)[0] < 0 and last.before.strip() else whole
            part = " " * (whole[-1:].isalnum() and last.source[0].isalnum() and not last.before.isalnum()) + last.source
        whole += part
    return whole


def _tag(text: str) -> tuple[int, str]:
    """1 for a start tag, -1 for an end tag, and else 0; and its name."""
    if not re.fullmatch(_TAG, text) or text.endswith("/>"):
        return 0, ""
    return -1 if text[1] == "/" else 1, re.split(r"[\s>]", text.lstrip("</"))[0].lower()


def _paired(spans: Sequence[Span]) -> dict[str, tuple[int, str]]:
    """The tags that have a partner, by their text. Others, such as <br>, may stand anywhere."""
    tags, open_ = dict[str, tuple[int, str]](), list[Span]()
    for span in spans:
        side, name = _tag(span.source)
        if side > 0:
            open_.append(span)
        elif side and (partners := [at for at, one in enumerate(open_) if _tag(one.source)[1] == name]):
            tags |= {open_[partners[-1]].text: (1, name), span.text: (-1, name)}
            del open_[partners[-1] :]
    own = [tags[span.text] for span in spans if span.text in tags]
    return {text: (side, name) for text, (side, name) in tags.items() if own.count((1, name)) == own.count((-1, name))}


class Nesting(Suffixes):
    """Keeps tags nested, and unnumbered placeholders in their order. Other rules see to their counts.

    The key is that of ``Suffixes``, the names of the open tags, and the number of those placeholders written.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        # A longer span may hold a shorter one's text, which then cannot be told from it.
        inner = {one.text for one in spans for other in spans if one.text in other.text and one.text != other.text}
        self._order = [span.text for span in spans if _UNNUMBERED.fullmatch(span.source) and span.text not in inner]
        self._tags = _paired(spans)
        super().__init__([*self._tags, *self._order] or [" "])
        self.root = self.node(("", (), 0))

    def _step(self, key: Any, char: str) -> tuple[Hashable, int]:
        (suffix, _), (_, names, placed) = super()._step(key[0], char), key
        if suffix in self._order:
            return (suffix, names, placed + 1), DEAD * (self._order[placed : placed + 1] != [suffix])
        side, name = self._tags.get(str(suffix), (0, ""))
        if side < 0:
            return (suffix, names[:-1], placed), DEAD * (names[-1:] != (name,))
        return (suffix, names + (name,) * side, placed), 0

    def _break(self, node: LazyState) -> tuple[Hashable, int]:
        return ("", *node.key[1:]), 0
