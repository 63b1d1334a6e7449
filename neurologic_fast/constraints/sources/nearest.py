"""The runs of a source that come closest to a text which is none."""

import difflib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..characters import UNSPACED_CLASS
from ..lazy.base import TEXT_BREAK
from .index import RunIndex

_LETTERS = rf"[^\W{UNSPACED_CLASS}]+"
_WORD = re.compile(rf"(?=\w)[{UNSPACED_CLASS}]|{_LETTERS}(?:(?:'(?!s\b)|(?<=\d)[.,](?=\d)){_LETTERS})*")
_ANCHORS, _OCCURRENCES = 4, 12  # the rarest words of the text, and the places of each that are looked at
_RUNS = 8
_SLACK = 40  # characters on either side of the text's own length


class NearRun(NamedTuple):
    likeness: float  # the F1 of the words that both have in the same order, each weighted by its length
    shared: int  # the letters of those words
    start: int
    end: int


def nearest_runs(index: RunIndex, text: str) -> list[NearRun]:
    """A few, the closest first."""
    folded, text = index.folded, text.replace("İ", "i").replace("’", "'").lower()
    words = _WORD.findall(text)
    places = {word: _places(index, word) for word in words}
    rarest = sorted(filter(places.get, places), key=lambda word: (len(places[word]), -len(word)))[:_ANCHORS]
    windows = set()
    for at in (at for word in rarest for at in places[word]):
        low, high = max(0, at - len(text) - _SLACK), at + len(text) + _SLACK
        low, end = max(low, folded.rfind(TEXT_BREAK, low, at) + 1), folded.find(TEXT_BREAK, at, high)
        windows.add((low, high if end < 0 else end))
    runs = {run for window in windows for run in _runs_in(index, window, words)}
    closest = sorted(runs, key=lambda run: (-run.likeness, run.start, run.end))[:_RUNS]
    return [_with_signs(run, folded, text) for run in closest]


def _places(index: RunIndex, word: str) -> list[int]:
    starts = (found.start() for found in re.finditer(re.escape(word), index.folded))
    whole = (at for at in starts if index.boundaries[at] and index.boundaries[at + len(word)])
    return list(itertools.islice(whole, _OCCURRENCES))


def _runs_in(index: RunIndex, window: tuple[int, int], words: list[str]) -> Iterator[NearRun]:
    """Each begins and ends with words that the text has."""
    own = [one for one in _WORD.finditer(index.folded, *window) if index.boundaries[list(one.span())].all()]
    weights = list(itertools.accumulate((len(one[0]) for one in own), initial=0))
    # difflib fixes the longest match first. One at the text's end, such as a name, must not hide all before it.
    for size in {len(words), 2 * len(words) // 3}:
        matcher = difflib.SequenceMatcher(None, [one[0] for one in own], words[:size], autojunk=False)
        blocks = matcher.get_matching_blocks()[:-1]
        for first, (start, _, _) in enumerate(blocks):
            shared = 0
            for at, _, count in blocks[first:]:
                shared += weights[at + count] - weights[at]
                likeness = 2 * shared / (weights[at + count] - weights[start] + sum(map(len, words)))
                yield NearRun(likeness, shared, own[start].start(), own[at + count - 1].end())


def _with_signs(run: NearRun, source: str, text: str) -> NearRun:
    """With the $ before it, or the % or the bracket after it, if the text has those too."""
    start, end = run.start, run.end
    signs = {char for char in text if not char.isalnum()} - set(" ,.;:'\"“”")
    while start and source[start - 1] in signs:
        start -= 1
    while source[end] in signs:
        end += 1
    return run._replace(start=start, end=end)
