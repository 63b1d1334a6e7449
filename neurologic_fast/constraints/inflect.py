"""English inflections."""

import functools
from typing import Any

from ..errors import ConstraintError
from .formula import checked_phrase, text_of

_PARTICLES = {
    "about", "across", "after", "ahead", "along", "apart", "around", "aside", "at", "away", "back", "by", "down", "for",
    "forward", "from", "in", "into", "of", "off", "on", "onto", "out", "over", "through", "to", "together", "up",
    "upon", "with",
}  # fmt: skip


def _lemminflect() -> Any:
    try:
        import lemminflect
    except ImportError as error:
        raise ConstraintError('inflections need lemminflect: pip install ".[inflect]" in the checkout') from error
    return lemminflect


def inflections(phrase: str) -> list[str]:
    """``phrase``, then its other English forms: "catch" gives "catches", "catching" and "caught".

    In a longer phrase the last word is inflected, or the verb of a phrasal verb. A word that lemminflect does not list
    gets the regular forms of a noun.
    """
    lemminflect, phrase = _lemminflect(), text_of(checked_phrase(phrase, "inflections()"))
    words = phrase.split(" ")
    phrasal = len(words) > 1 and words[-1].lower() in _PARTICLES
    at = 0 if phrasal else len(words) - 1
    word, lemmas = words[at], lemminflect.getAllLemmas(words[at], "VERB" if phrasal else None)
    # A word that is a lemma itself is taken as one, so that "ground" does not bring in "grind".
    own = {tag: (word,) for tag, forms in lemmas.items() if word in forms}
    tables = [lemminflect.getAllInflections(form, tag) for tag, forms in (own or lemmas).items() for form in forms]
    if not any(tables) and word.isascii() and word.isalpha() and not phrasal:
        tables = [lemminflect.getAllInflectionsOOV(word, "NOUN")]
    others = {form for table in tables for forms in table.values() for form in forms} - {word}
    return [phrase, *(" ".join([*words[:at], form, *words[at + 1 :]]) for form in sorted(others))]


@functools.lru_cache(1 << 14)
def lemmas(word: str) -> list[str]:
    """The words that ``word`` may be a form of. One that lemminflect does not list is taken for a regular noun."""
    found = [lemma for forms in _lemminflect().getAllLemmas(word).values() for lemma in forms]
    plurals = [("s", ""), ("es", ""), ("ies", "y")]
    return found or [word.removesuffix(ending) + stem for ending, stem in plurals if word.endswith(ending)]
