"""Phrases as the terms of a glossary, and as hot words."""

from ..common import limits
from .characters import unspaced
from .formula import CasedPattern, CasedStem, CasedText, Pattern, Phrase, Regex, Stem, text_of
from .program import Program


def as_term(target: Phrase, inflect: bool) -> Phrase:
    """With ``inflect`` its words may take endings. One with a capital inside a word matches only so."""
    text = text_of(target)
    if isinstance(target, Regex):
        return target
    if inflect and "*" not in text and len(text.split()) <= limits.PATTERN_STARS:
        target = Stem(" ".join(word + "*" * (word[-1].isalpha() and not unspaced(word[-1])) for word in text.split()))
        target = target if "*" in target.text else text
    if any(
        char.isupper() for word in text.split() for char in word.rpartition("-")[2][1:] + word.partition("-")[0][1:]
    ):
        if isinstance(target, Stem):
            return CasedStem(target.text)
        return CasedPattern(target.text) if isinstance(target, Pattern) else CasedText(target)
    return target


def rewarded_words(program: Program) -> dict[str, float]:
    """The phrases with a bias above 0. A pattern stands for the first word that matches it."""
    spelled = {one.clause: one.tokens for one in reversed(program.spellings)}
    return {
        program.vocabulary.decode(list(spelled[flag])).strip() if isinstance(phrase, Pattern) else phrase: weight
        for flag, (phrase, weight) in enumerate(program.bias.items(), len(program.goals) + len(program.negated))
        if weight > 0 and flag in spelled and not isinstance(phrase, Regex)
    }
