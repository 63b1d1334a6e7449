"""English inflections."""

from ..errors import ConstraintError
from .formula import checked_phrase


def inflections(phrase: str) -> list[str]:
    """``phrase``, then its other English forms: "catch" gives "catches", "catching" and "caught".

    In a longer phrase the last word is inflected. A word that lemminflect does not list gets the regular forms of
    a noun.
    """
    try:
        import lemminflect
    except ImportError as error:
        raise ConstraintError('inflections need lemminflect: pip install ".[inflect]" in the checkout') from error
    phrase = checked_phrase(phrase, "inflections()")
    start, space, word = phrase.rpartition(" ")
    lemmas = lemminflect.getAllLemmas(word)
    # A word that is a lemma itself is taken as one, so that "ground" does not bring in "grind".
    own = {tag: (word,) for tag, forms in lemmas.items() if word in forms}
    tables = [lemminflect.getAllInflections(form, tag) for tag, forms in (own or lemmas).items() for form in forms]
    if not any(tables) and word.isascii() and word.isalpha():
        tables = [lemminflect.getAllInflectionsOOV(word, "NOUN")]
    others = {form for table in tables for forms in table.values() for form in forms} - {word}
    return [phrase, *(start + space + form for form in sorted(others))]
