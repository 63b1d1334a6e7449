"""A text without the stop string that ended it."""

from collections.abc import Sequence

from ..constraints.check import check
from ..constraints.program import Program


def stop_start(text: str, known: int, stops: Sequence[str]) -> int | None:
    """Where the first stop string begins that was completed after ``known`` characters."""
    starts = (text.find(stop, max(0, known - len(stop) + 1)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)


def possible_start(text: str, stops: Sequence[str]) -> int:
    """Where a stop string may have begun that later tokens would complete. The text's end, if nowhere."""
    sizes = (size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
    return len(text) - max(sizes, default=0)


def safe_end(text: str, start: int, program: Program, before: str) -> int:
    """The first place from ``start`` on where ``text`` can end and keep its constraints. ``before`` precedes it.

    The stop string may be part of a required phrase, like the full stop of "Inc.", or of a word that is banned
    without it, or be a word that a count needs. A word is then kept whole.
    """
    if program.unconstrained:
        return start
    whole = check(program, text, before)
    ends = (
        end for end in range(start, len(text) + 1) if end in (start, len(text)) or not text[end - 1 : end + 1].isalnum()
    )
    return next(end for end in ends if check(program, text[:end], before) == whole)
