"""What "auto" may put before a prompt for the search. docs/options.md quotes it."""

import re

from ..constraints.formula import required, text_of
from ..constraints.program import Program

CONTEXT = "It is an ordinary day. "
_BARE = re.compile(r"[A-Z][A-Za-z']*( [A-Za-z']+){0,5}")  # the first words of a sentence, and nothing before them


def context(start: str, program: Program) -> str | None:
    """A model is at its worst on a text's first words, so give a bare English ``start`` something to follow."""
    words = [text_of(phrases[0]) for clause in program.clauses if (phrases := required(clause))]
    return CONTEXT if _BARE.fullmatch(start) and words and all(map(str.isascii, words)) else None
