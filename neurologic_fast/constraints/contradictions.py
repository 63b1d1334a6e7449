"""Rules that no text can keep together, refused by name before the model runs."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from ..errors import ConstraintError
from .allowed import BanOutside
from .banlist import Bans
from .formula import AtMost, Clause, Phrase, negated, occurrences, required
from .interface import Constraint, Leeway
from .lazy.base import DEAD, TEXT_BREAK
from .lazy.nfa import ANYTHING
from .lazy.phrases import nfa_of
from .lazy.prose import Words
from .phrases import MatchRules
from .rules import HostRules
from .sources.numerals import NUMBER
from .sources.source import Source
from .vocabulary import Vocabulary


class _Demand(NamedTuple):
    """The output holds one of ``texts``, so many times."""

    name: str
    texts: list[str]
    times: int = 1
    whole: bool = True  # else it may be part of a word


def check_consistent(host: HostRules, clauses: Sequence[Clause], bans: Sequence[Bans], matching: MatchRules) -> None:
    """``clauses`` are all of the request's. It finds what one demand and one rule cannot both have."""
    shape, demands = host.shape, list(_demands(host, clauses, matching))
    for minimum, maximum in (
        ("min_words", "max_words"),
        ("min_sentences", "max_sentences"),
        ("min_sentences", "max_words"),
        ("min_chars", "max_chars"),
        ("min_words", "max_chars"),
    ):
        if (getattr(shape, minimum) or 0) > (getattr(shape, maximum) or math.inf):
            _refuse(f"{minimum}={getattr(shape, minimum)}", f"{maximum}={getattr(shape, maximum)}")
    _check_counts(clauses, bans)
    outlines = host.format.outlines if bans and host.format and not host.json else []
    if outlines and all(found := [_ban_in(outline, bans) for outline in outlines]):
        _refuse(str(shape.format), f"the ban of {found[0]!r}")
    for demand in demands:
        if reason := _obstacle(host, demand, bans, matching):
            _refuse(demand.name, reason)
    # A span can be glued to any word, and so can either end of the text.
    own = (one for one in demands if one.whole and not one.name.startswith("keep"))
    certain = [one.texts[0].lower() for one in own if len(set(map(str.lower, one.texts))) == 1]
    words = {word.strip(".,;:!?") for text in certain for word in text.split()}
    ends = " ".join(filter(None, (shape.starts_with, shape.ends_with))).lower()
    words -= {word for word in words if any(word in other != word for other in words if other in ends or word in ends)}
    if (needed := Words(()).count(" ".join(words))) > (shape.max_words or math.inf):
        _refuse(f"max_words={shape.max_words}", f"the {needed} words that are required")
    if host.format and shape.starts_with and not _may_begin(host.format, shape.starts_with):
        _refuse(f"starts_with={shape.starts_with!r}", str(shape.format))


def _may_begin(form: Constraint, text: str) -> bool:
    """By the character, since one step finds another spelling for only one of its numbers."""
    state = form.start("")
    return all((state := form.advance(state, char.encode(), None, Leeway.PENDING)) is not None for char in text)


def check_spelling(host: HostRules, vocabulary: Vocabulary) -> None:
    texts = list(_fixed(host))
    if (form := host.format) and (opening := form.opening):
        texts.append((f"{opening!r:.40}, which {host.shape.format} begins with", opening))
    for name, text in texts:
        if vocabulary.spell(text) is None and vocabulary.spell(" " + text) is None:
            raise ConstraintError(f"the tokenizer cannot spell {name:.120}")


def _refuse(one: str, other: str) -> NoReturn:
    raise ConstraintError(f"the constraints contradict each other: {one:.120}; {other:.120}")


def _ban_in(outline: str, bans: Sequence[Bans]) -> Phrase | None:
    """A pattern or a regex could match what only stands for an unknown text."""
    found = (own.find(outline, True) or own.find_on_host(outline, True) for own in bans)
    return next((ban for ban in found if ban and (isinstance(ban, str) or ANYTHING not in outline)), None)


def _fixed(host: HostRules) -> Iterator[tuple[str, str]]:
    for name in ("starts_with", "ends_with"):
        if text := getattr(host.shape, name):
            yield f"{name}={text!r}", text
    yield from ((f"keep {span.source!r}", span.text) for span in host.spans)


def _demands(host: HostRules, clauses: Sequence[Clause], matching: MatchRules) -> Iterator[_Demand]:
    sources = {span.text: span.source for span in host.spans}
    for name, text in _fixed(host):
        if not host.json or text in sources:
            yield _Demand(name, [sources.get(text, text)])
    for clause in clauses:
        phrases = required(clause)
        if not isinstance(clause, AtMost) and not negated(clause) and all(isinstance(one, str) for one in phrases):
            cases = (str, str.lower, str.upper, str.title) if matching.normalization.ignore_case else (str,)
            texts = [case(str(one)) for one in phrases for case in cases]
            yield _Demand(repr(clause), texts, occurrences(clause), matching.whole_words)


def _check_counts(clauses: Sequence[Clause], bans: Sequence[Bans]) -> None:
    """The same phrases on both sides, which need not be plain text."""
    limits = [(repr(clause), set(clause), clause.n) for clause in clauses if isinstance(clause, AtMost)]
    limits += [("its ban", set(own.on_host), 0) for own in bans]
    for clause in clauses:
        for name, phrases, maximum in limits if not isinstance(clause, AtMost) else ():
            if set(clause) <= phrases and occurrences(clause) > maximum:
                _refuse(repr(clause), name)


def _obstacle(host: HostRules, demand: _Demand, bans: Sequence[Bans], matching: MatchRules) -> str | None:
    for own in bans:
        if all(found := [own.find(text, matching.whole_words) for text in demand.texts]):
            return f"the ban of {found[0]!r}"
    for rule in host.rules:
        counts = rule.counts
        if any(count.minimum or count.maximum >= DEAD - 1 for count in counts):
            continue
        # One sentence can hold a phrase many times, and an anchor may miss it in some places.
        times = 1 if str(rule.name).startswith("max_sentences") or not demand.whole else demand.times
        places = [place.format(text) for text in demand.texts for place in ("{}", "- {} -")]
        if isinstance(ban := counts[0], BanOutside):
            places += [both for text in demand.texts for allowed in ban.allowed for both in _overlaps(text, allowed)]
        inside = rule.name == "only_words" and not demand.whole
        if not inside and all(
            count.automaton.count(text) * times > count.maximum for count in counts for text in places
        ):
            return f"{rule.name}"
    if (source := host.shape.numbers_from) and demand.whole and all(_invents(text, source) for text in demand.texts):
        return "numbers_from, whose source lacks the number"
    if (source := host.shape.span_of) and not any(_may_hold(source, text) for text in demand.texts):
        return "span_of, whose source lacks it"
    if host.shape.regex and not any(map(nfa_of(host.shape.regex, True).can_hold, demand.texts)):
        return f"regex={host.shape.regex!r}"
    if host.json and not host.json.schema.has_free_strings:
        strings = json.dumps(host.json.schema.constants, ensure_ascii=False).lower()
        if not any(text.lower() in strings for text in demand.texts):
            return "json_schema, which has no string that could hold it"
    return None


def _overlaps(text: str, other: str) -> Iterator[str]:
    """Texts that have both, and in which they share characters. Those of ``other`` keep their case."""
    for start in range(1 - len(text), len(other)):
        before, after = text[: max(0, -start)], text[len(other) - start :]
        if text.lower() in (both := before + other + after).lower():
            yield both


def _invents(text: str, source: Source) -> bool:
    """A short number may be that of a list's item, and any may be part of a longer one, as 250 is of 1,250."""
    lacking = (number for number in NUMBER.findall(text) if len(number) > 2 and not source.numerals.has(number))
    return any(all(number.replace(",", "") not in value for value in source.numerals.values) for number in lacking)


def _may_hold(source: Source, text: str) -> bool:
    """Beyond ASCII, a phrase also matches in other forms."""
    runs = source.runs
    return (
        not (text.isascii() and runs.text.replace(TEXT_BREAK, "").isascii())
        or " ".join(text.lower().split()) in runs.folded
    )
