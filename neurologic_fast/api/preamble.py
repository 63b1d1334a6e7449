"""What the keyword search reads before a bare start, since a model is at its worst on a text's first words."""

import re

from ..constraints.formula import required, text_of
from ..constraints.program import Program

ORDINARY_DAY = "It is an ordinary day. "
# Under these a sentence's subject does something, and is not just described. They are the same for every request, so
# the prefix cache holds them. Examples with their keywords beside them made a small model string the words together.
EXAMPLES = """Example sentences:
A woman sits on a bench in the park, peeling an orange.
Two workers are carrying a heavy box into the house.
We took a taxi to the museum.
The boy uses a sponge to wash the car in the driveway.
The shop raised its prices in March.
A horse runs across the field toward a fence.
The cook stands at the stove and stirs the soup with a spoon.
She holds a lantern while her father opens the door.
"""
_BARE = re.compile(r"[A-Z][A-Za-z']*( [A-Za-z']+){0,5}")  # the first words of a sentence, and nothing before them
# Any other start may be a question, an order, or in another language, which the examples would pull towards English.
_SUBJECT = re.compile(
    r"(The|An?|This|That|These|Those|My|Our|Your|His|Her|Their|Some|Several|Many|One|Two|Three|"
    r"I|We|You|He|She|They|Someone|People)\b"
)


def preambles(start: str, program: Program) -> list[str]:
    """Those that suit an English ``start``, the best first. The caller takes one that the model has room for."""
    words = [text_of(phrases[0]) for clause in program.clauses if (phrases := required(clause))]
    if not (_BARE.fullmatch(start) and words and all(map(str.isascii, words))):
        return []
    return [EXAMPLES, ORDINARY_DAY] if _SUBJECT.match(start) else [ORDINARY_DAY]
