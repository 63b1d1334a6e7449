"""A request's rules that are matched on the host, and what they know of a text."""

import codecs
import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from neurologic_kernels.constants import REPEAT_BIAS

from ...errors import InputError
from ..banlist import Bans
from ..formula import AtMost, Clause, Phrase, Regex, negated, occurrences, required
from ..lazy.base import DEAD, LazyAutomaton, LazyState
from ..lazy.phrases import counter, nfa_of
from ..lazy.prose import EndsWith, Sentences, StartsWith, Words
from ..lazy.regex import RegexAutomaton
from ..lazy.wordlist import ListedWords
from ..phrases import MatchRules
from .formats import Format
from .json_values import JsonPlace
from .shape import Shape
from .spans import MASK, PLACEHOLDERS, Nesting, Span, bounded

_FILLERS = ("and", "OK", "I", "so")  # a completion's words where any will do
_REMEMBERED = 1024
_Value = TypeVar("_Value")
_OPENERS = "\"'([{“‘«„¿¡<>"


class Count(NamedTuple):
    """Bounds on the matches of an automaton."""

    automaton: LazyAutomaton
    minimum: int = 0
    maximum: int = DEAD - 1
    steered: bool = False  # a text is drawn towards its matches, as towards a phrase
    raw: bool = False  # it reads the text as it stands, even if that is JSON
    last: bool = False  # only the text's end can meet it
    weight: float = 0.0  # a bias


class Rule(NamedTuple):
    """It holds if any of its counts does."""

    name: Clause | str
    counts: range


class Reading(NamedTuple):
    nodes: tuple[LazyState, ...]
    sure: tuple[int, ...]  # each count's matches that no later text can undo
    carry: bytes  # of a character that is not yet whole
    format: Any
    place: JsonPlace | None
    opens: bool = True  # a word may follow without a space

    def total(self, at: int) -> int:
        """If the text ended here."""
        return self.sure[at] + self.nodes[at].at_end

    @property
    def in_prose(self) -> bool:
        """Whether phrases would see what is written next."""
        return not self.place or self.place.in_value


class Standing(NamedTuple):
    """If the text ended here. Its lists are shared, and must not be changed."""

    holds: bool  # every rule does
    exceeded: list[Rule]  # those that it would break. Others may be unmet.
    short: list[int]  # the counts that keep a rule from holding by having too few matches
    has: list[int]  # of the matches that each count needs


class Spec:
    """``rules`` begin with those of ``clauses``. The format is not among them."""

    def __init__(
        self,
        shape: Shape,
        clauses: Sequence[Clause],
        bans: Sequence[Bans],
        bias: dict[Phrase, float],
        spans: Sequence[Span],
        matching: MatchRules,
        inflect: bool,
    ) -> None:
        self.shape, self.clauses, self.spans = shape, clauses, spans
        self.counts, self.rules = list[Count](), list[Rule]()
        self.named = dict[str, int]()  # the counts of the options of ``shape``
        self._read, self._standings = (
            dict[Any, Any](),
            dict[Any, Standing](),
        )  # a search for a plan asks again and again
        self.format = Format(shape) if shape.format else None
        self.is_json, self.masked = shape.format == "json_schema", any(one.text != one.source for one in spans)
        for clause in clauses:
            self._add(clause, *_counts_of(clause, matching))
        for own in bans:
            regexes: list[list[Phrase]] = [[one] for one in own.on_host if isinstance(one, Regex)]
            others: list[Phrase] = [one for one in own.on_host if not isinstance(one, Regex)]
            for phrases in regexes + [others] * bool(others):
                self._add(
                    f"the ban of {', '.join(map(repr, phrases)):.80}", Count(counter(phrases, own.rules), maximum=0)
                )
        self._add_spans(spans)
        self._add_shape(shape, inflect)
        self.counts += [Count(counter([one], matching), steered=w > 0, weight=w) for one, w in bias.items()]
        self.biased = [at for at, count in enumerate(self.counts) if count.weight]
        self.steered = [at for at, count in enumerate(self.counts) if count.steered]
        # Those that can be broken for good. A count that has only a minimum can always be met later.
        self.limits = [rule for rule in self.rules if all(self.counts[at].maximum < DEAD - 1 for at in rule.counts)]

    @property
    def has_rules(self) -> bool:
        """One without is there only because the bans leave a single case."""
        return bool(self.counts or self.format)

    @property
    def reshapes(self) -> bool:
        """Whether a text that keeps it has little to do with the text that a model writes unasked."""
        return self.shape._replace(only_words=None) != Shape()

    @property
    def plans_end(self) -> bool:
        """Otherwise the limit on tokens may cut its text, as it does any other."""
        return self.shape._replace(starts_with=None, only_words=None) != Shape()

    @property
    def tokens_needed(self) -> int:
        """A generous guess, for a default limit."""
        lengths = (self.named.get(name) for name in ("min_words", "min_sentences"))
        words, sentences = (0 if at is None else self.counts[at].minimum for at in lengths)
        own = sum(
            count.minimum * (1 + count.automaton.root.distance) for count in self.counts if count.steered or count.raw
        )
        return (
            own
            + max(words, 16 * sentences)
            + len(self.shape.starts_with or "") // 3
            + len(self.shape.ends_with or "") // 3
        )

    def _add(self, name: Clause | str, *counts: Count) -> None:
        self.rules.append(Rule(name, range(len(self.counts), len(self.counts) + len(counts))))
        self.counts += counts

    def _add_option(self, name: str, count: Count) -> None:
        self.named[name] = len(self.counts)
        self._add(name if name in ("only_words", "regex") else f"{name}={getattr(self.shape, name)!r}", count)

    def _add_spans(self, spans: Sequence[Span]) -> None:
        for text in dict.fromkeys(span.text for span in spans):
            own = [span for span in spans if span.text == text]
            expression = min((bounded(text, span.before, span.after) for span in own), key=len)
            n = sum(len(re.findall(expression, span.text)) for span in spans)
            self._add(f"keep {own[0].source!r}", Count(RegexAutomaton(nfa_of(expression)), n, n, steered=True))
        if spans:
            kind = MASK if self.masked else PLACEHOLDERS
            maximum = sum(len(re.findall(kind, span.text)) for span in spans)
            self._add("keep: no other placeholder or tag", Count(RegexAutomaton(nfa_of(kind)), maximum=maximum))
            self._add("keep: the order of tags and placeholders", Count(Nesting(spans), maximum=0))

    def _add_shape(self, shape: Shape, inflect: bool) -> None:
        if shape.starts_with:
            self._add_option("starts_with", Count(StartsWith(shape.starts_with), 1, 1, raw=True))
        if shape.only_words:
            self._add_option("only_words", Count(ListedWords(shape.only_words, inflect), maximum=0))
        fillers = sorted(shape.only_words.words[:256], key=len)[:4] if shape.only_words else _FILLERS
        # A mask is one word, whatever it stands for.
        hidden = sum(max(0, Words(()).count(span.source) - 1) for span in self.spans) if self.masked else 0
        for unit, automaton in (("sentences", Sentences(fillers)), ("words", Words(fillers))):
            if minimum := getattr(shape, f"min_{unit}"):
                self._add_option(f"min_{unit}", Count(automaton, minimum))
            if maximum := getattr(shape, f"max_{unit}"):
                self._add_option(f"max_{unit}", Count(automaton, maximum=max(0, maximum - hidden * (unit == "words"))))
        if shape.ends_with:
            self._add_option("ends_with", Count(EndsWith([shape.ends_with]), 1, raw=True, last=True))
        if shape.regex:
            # llguidance cannot tell how far its end is. Without this guide, a completion is sought by trial.
            with contextlib.suppress(InputError):
                self._add_option("regex", Count(RegexAutomaton(nfa_of(shape.regex, True)), 1, raw=True, last=True))

    def start(self, before: str) -> Reading:
        """``before`` is the prompt's last character."""
        nodes = tuple(count.automaton.start("" if self.is_json else before) for count in self.counts)
        place = JsonPlace() if self.is_json else None
        return Reading(nodes, (0,) * len(nodes), b"", self.format and self.format.start(), place)

    def read(self, reading: Reading, data: bytes, trusted: bool = False) -> tuple[Reading, str] | None:
        """Also the text that phrases see of ``data``. None if it breaks a rule for good.

        If it is ``trusted`` to keep the format, the format's state is left behind.
        """
        state = reading.format
        if self.format and not trusted and (state := self.format.read(state, data)) is None:
            return None
        key = reading.nodes, reading.sure, reading.carry, reading.place, reading.opens, data
        if (read := self._read.get(key, False)) is False:
            read = _remember(self._read, key, self._counted(reading, data))
        if read is None:
            return None
        nodes, sure, carry, place, opens, seen = read
        return Reading(nodes, sure, carry, state, place, opens), seen

    def _counted(self, reading: Reading, data: bytes) -> Any:
        """The fields of the next reading but for the format's, and the text that phrases see."""
        try:
            text, used = codecs.utf_8_decode(data := reading.carry + data, "strict", False)
        except UnicodeDecodeError:
            return None
        place, seen = reading.place.read(text) if reading.place else (None, text)
        opens = text[-1].isspace() or text[-1] in _OPENERS if text else reading.opens
        nodes, sure, broken = [], [], False
        for count, node, before in zip(self.counts, reading.nodes, reading.sure, strict=True):
            node, matches = count.automaton.walk(node, text if count.raw else seen)
            nodes.append(node)
            sure.append(before + matches)
            broken = broken or before + matches > count.maximum
        if broken and any(all(sure[at] > self.counts[at].maximum for at in rule.counts) for rule in self.limits):
            return None
        return tuple(nodes), tuple(sure), data[used:], place, opens, seen

    def standing(self, reading: Reading) -> Standing:
        if standing := self._standings.get(key := (reading.nodes, reading.sure)):
            return standing
        counts, total = self.counts, reading.total
        unmet = [rule.counts[0] for rule in self.rules if not self.holds(rule, reading)]
        exceeded = [rule for rule in self.limits if all(total(at) > counts[at].maximum for at in rule.counts)]
        short = [at for at in unmet if total(at) < counts[at].minimum]
        has = [min(total(at), count.minimum) for at, count in enumerate(counts) if count.minimum]
        return _remember(self._standings, key, Standing(not unmet, exceeded, short, has))

    def holds(self, rule: Rule, reading: Reading) -> bool:
        return any(self.counts[at].minimum <= reading.total(at) <= self.counts[at].maximum for at in rule.counts)

    def ends_in_ban(self, reading: Reading) -> bool:
        """Whether a space would break a rule, as well as an end. Like a banned phrase, that is refused at once."""
        return any(
            all(reading.sure[at] + self.pending(at, reading.nodes[at]) > self.counts[at].maximum for at in rule.counts)
            for rule in self.standing(reading).exceeded
        )

    def pending(self, at: int, node: LazyState) -> int:
        """The matches of a count that only more letters could undo."""
        after, matches = self.counts[at].automaton.walk(node, " ")
        return min(node.at_end, matches + after.at_end) * self.counts[at].automaton.bans_early

    def closed(self, reading: Reading) -> bool:
        return not self.format or reading.format.whole

    def earned(self, reading: Reading) -> float:
        weights = ((self.counts[at].weight, reading.total(at)) for at in self.biased)
        return sum(weight + min(weight, REPEAT_BIAS) * (n - 1) for weight, n in weights if n)

    def verdict(self, text: str, before: str) -> list[bool]:
        """Which rules ``text`` keeps, and last whether it is whole in its format."""
        read = self.read(self.start(before), text.encode())
        return [bool(read and self.holds(rule, read[0])) for rule in self.rules] + [bool(read and self.closed(read[0]))]


def _remember(known: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = value
    return value


def _counts_of(clause: Clause, matching: MatchRules) -> list[Count]:
    if isinstance(clause, AtMost):
        return [Count(counter(required(clause), matching._replace(ban=True)), maximum=clause.n)]
    counts = [Count(counter([phrase], matching), maximum=0) for phrase in negated(clause)]
    if wanted := required(clause):
        counts.insert(0, Count(counter(wanted, matching), occurrences(clause), steered=not counts))
    return counts
