"""Rules that no text can keep together, refused by name before the model runs."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from ...errors import ConstraintError
from ..banlist import Bans
from ..formula import AtMost, Clause, negated, occurrences, required
from ..lazy.phrases import nfa_of
from ..lazy.prose import Words
from ..phrases import MatchRules
from ..vocabulary import Vocabulary
from . import schema as schemas
from .spec import Spec


class _Demand(NamedTuple):
    """The output holds one of ``texts``, so many times."""

    name: str
    texts: list[str]
    times: int = 1
    whole: bool = True  # else it may be part of a word


def check_consistent(spec: Spec, clauses: Sequence[Clause], bans: Sequence[Bans], matching: MatchRules) -> None:
    """``clauses`` are all of the request's. It finds what one demand and one rule cannot both have."""
    shape, demands = spec.shape, list(_demands(spec, clauses, matching))
    for minimum, maximum in (
        ("min_words", "max_words"),
        ("min_sentences", "max_sentences"),
        ("min_sentences", "max_words"),
    ):
        if (getattr(shape, minimum) or 0) > (getattr(shape, maximum) or math.inf):
            _refuse(f"{minimum}={getattr(shape, minimum)}", f"{maximum}={getattr(shape, maximum)}")
    _check_counts(clauses, bans)
    for demand in demands:
        if reason := _obstacle(spec, demand, bans, matching):
            _refuse(demand.name, reason)
    # A span can be glued to any word, and so can either end of the text.
    own = (one for one in demands if one.whole and not one.name.startswith("keep"))
    certain = [one.texts[0].lower() for one in own if len(set(map(str.lower, one.texts))) == 1]
    words = {word.strip(".,;:!?") for text in certain for word in text.split()}
    ends = " ".join(filter(None, (shape.starts_with, shape.ends_with))).lower()
    words -= {word for word in words if any(word in other != word for other in words if other in ends or word in ends)}
    if (needed := Words(()).count(" ".join(words))) > (shape.max_words or math.inf):
        _refuse(f"max_words={shape.max_words}", f"the {needed} words that are required")
    if spec.format and shape.starts_with and not spec.format.read(spec.format.start(), shape.starts_with.encode()):
        _refuse(f"starts_with={shape.starts_with!r}", spec.format.name)


def check_spelling(spec: Spec, vocabulary: Vocabulary) -> None:
    texts = list(_fixed(spec))
    if spec.format and (forced := spec.format.start().parser.compute_ff_bytes().decode(errors="ignore")):
        texts.append((f"{forced!r:.40}, which {spec.format.name} begins with", forced))
    for name, text in texts:
        if vocabulary.spell(text) is None and vocabulary.spell(" " + text) is None:
            raise ConstraintError(f"the tokenizer cannot spell {name:.120}")


def _refuse(one: str, other: str) -> NoReturn:
    raise ConstraintError(f"the constraints contradict each other: {one:.120}; {other:.120}")


def _fixed(spec: Spec) -> Iterator[tuple[str, str]]:
    for name in ("starts_with", "ends_with"):
        if text := getattr(spec.shape, name):
            yield f"{name}={text!r}", text
    yield from ((f"keep {span.source!r}", span.text) for span in spec.spans)


def _demands(spec: Spec, clauses: Sequence[Clause], matching: MatchRules) -> Iterator[_Demand]:
    sources = {span.text: span.source for span in spec.spans}
    for name, text in _fixed(spec):
        if not spec.is_json or text in sources:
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


def _obstacle(spec: Spec, demand: _Demand, bans: Sequence[Bans], matching: MatchRules) -> str | None:
    for own in bans:
        if all(found := [own.find(text, matching.whole_words) for text in demand.texts]):
            return f"the ban of {found[0]!r}"
    for rule in spec.limits:
        counts = [spec.counts[at] for at in rule.counts]
        if any(count.raw or count.minimum for count in counts) or str(rule.name).startswith("keep"):
            continue
        # One sentence can hold a phrase many times, and an anchor may miss it in some places.
        times = 1 if rule.counts[0] == spec.named.get("max_sentences") or not demand.whole else demand.times
        places = [place.format(text) for text in demand.texts for place in ("{}", "- {} -")]
        inside = rule.name == "only_words" and not demand.whole
        if not inside and all(
            count.automaton.count(text) * times > count.maximum for count in counts for text in places
        ):
            return f"{rule.name}"
    if "regex" in spec.named and not any(map(nfa_of(spec.shape.regex, True).can_hold, demand.texts)):
        return f"regex={spec.shape.regex!r}"
    if spec.format and spec.is_json and not schemas.has_free_strings(spec.format.narrowed):
        strings = json.dumps(schemas.constants(spec.format.narrowed), ensure_ascii=False).lower()
        if not any(text.lower() in strings for text in demand.texts):
            return "json_schema, which has no string that could hold it"
    return None
