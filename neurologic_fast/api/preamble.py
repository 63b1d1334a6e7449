"""What the keyword search reads before a bare start, since a model is at its worst on a text's first words."""

import re

from ..constraints.formula import required, text_of
from ..constraints.program import Program
from ..search.options import Options

ORDINARY_DAY = "It is an ordinary day. "
# After these a sentence's subject does something, and is not just described. They are the same for every request, so
# the prefix cache holds them. A model likes to copy from them, which the rule against repeated trigrams prevents. Their
# trigrams are rare, so that this rule takes little else away.
EXAMPLES = """Example sentences:
A tourist sits by a fountain, peeling an orange.
Two workers are carrying a heavy box into the attic.
Last week we took a taxi to the museum.
The janitor uses a sponge to wash the van in the driveway.
The shop raised its prices in March.
A pony runs across a meadow toward a fence.
The baker stands by the oven and stirs the batter with a spoon.
A neighbor holds a lantern while her father opens the shed.
"""
_BARE = re.compile(r"[A-Z][A-Za-z']*( [A-Za-z']+){0,5}")  # the first words of a sentence, and nothing before them
# Any other start may be a question, an order, or in another language, which the examples would pull towards English.
_SUBJECT = re.compile(
    r"(The|An?|This|That|These|Those|My|Our|Your|His|Her|Their|Some|Several|Many|One|Two|Three|"
    r"I|We|You|He|She|They|Someone|People)\b"
)


def preambles(start: str, program: Program, options: Options) -> list[str]:
    """Those that suit an English ``start``, the best first. The caller takes one that the model has room for."""
    words = [text_of(phrases[0]) for clause in program.clauses if (phrases := required(clause))]
    if not (_BARE.fullmatch(start) and words and all(map(str.isascii, words))):
        return []
    # Any other rule against repeats would let the model copy the examples, or keep it from their common words.
    suits = (options.no_repeat_ngram_size, options.repetition_penalty, options.do_sample) == (3, 1, False)
    return [EXAMPLES, ORDINARY_DAY] if suits and _SUBJECT.match(start) else [ORDINARY_DAY]
