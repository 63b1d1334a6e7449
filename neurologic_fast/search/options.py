"""The options of a search, and the presets that supply those the caller left out."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..common import limits
from ..errors import InputError

Kind = Literal["unconstrained", "bans", "clauses", "forest"]  # "clauses": there is something to meet
PRESETS = ("auto", "fast", "paper")
LOOKAHEADS = ("greedy", "soft", "beam", "sample")
CHOICES: dict[str, tuple[Any, ...]] = {
    "lookahead": (*LOOKAHEADS, None),
    "lookahead_score": ("mean", "joint", "reward"),
    "early_stopping": (False, True, "never"),
}


@dataclass(frozen=True)
class Options:
    """Every option with a value. docs/options.md describes them; the defaults are the paper's for CommonGen."""

    max_new_tokens: int = 32
    min_new_tokens: int = 0
    num_beams: int = 20
    num_return_sequences: int = 1
    length_penalty: float = 0.2
    no_repeat_ngram_size: int = 3
    repetition_penalty: float = 1.0
    early_stopping: bool | str = False
    eos_token_id: tuple[int, ...] = ()
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    lookahead: str | None = "greedy"
    lookahead_steps: int = 5
    lookahead_weight: float = 0.175
    lookahead_width: int = 1
    lookahead_temperature: float = 1.0
    lookahead_score: str = "mean"
    partial_weight: float = 0.0
    clause_reward: float = 0.0
    max_clauses_behind: int = 2
    drop_trailing: bool = False
    tokens_per_beam: int = 0
    max_candidates: int = 0
    alpha: float = 1.0  # below 1 exactly where there is a scorer
    scorer_every: int = 1
    scorer_margin: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_p: float = 0.0

    def after(self, tokens: int) -> "Options":
        minimum, maximum = max(0, self.min_new_tokens - tokens), self.max_new_tokens - tokens
        return dataclasses.replace(self, min_new_tokens=minimum, max_new_tokens=maximum)

    def within(self, other: "Options") -> "Options":
        """With the other's limits on length."""
        return dataclasses.replace(self, min_new_tokens=other.min_new_tokens, max_new_tokens=other.max_new_tokens)

    @property
    def count_penalties(self) -> tuple[float, float] | None:
        """OpenAI's two, if there is either."""
        penalties = self.frequency_penalty, self.presence_penalty
        return penalties if any(penalties) else None


SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty")
_MIN = {"max_new_tokens": 1, "num_beams": 1, "num_return_sequences": 1, "lookahead_width": 1}
_POSITIVE = ("top_p", "lookahead_temperature", "repetition_penalty")
_AGAINST_REPEATS = ("no_repeat_ngram_size", "repetition_penalty", "frequency_penalty", "presence_penalty")
_TYPES = {field.name: field.type for field in dataclasses.fields(Options)}
_PAPER_TRANSLATION = {
    "num_beams": 5, "max_new_tokens": 128, "length_penalty": 0.6, "no_repeat_ngram_size": 0, "lookahead_steps": 35,
    "lookahead_weight": 0.05, "lookahead_score": "reward", "partial_weight": 0.25, "max_candidates": 200,
}  # fmt: skip
# The first two are transformers' defaults, so that a plain search is the same here and there.
_UNCONSTRAINED = {"length_penalty": 1.0, "no_repeat_ngram_size": 0, "lookahead_steps": 4, "lookahead_weight": 0.5}
# Like an n-gram model's ranking, it looks for the likeliest sentence.
_FOREST = {"num_beams": 20, "length_penalty": 0.0, "no_repeat_ngram_size": 0, "max_candidates": 0}
_SCORED: dict[str, Any] = {"alpha": 0.5, "drop_trailing": False}  # a beam that trails can still win by its verdict
_FAST = {"num_beams": 48, "tokens_per_beam": 8, "clause_reward": 5.5}
# At the paper's length penalty, a loop of near-certain tokens dilutes the cost of an unlikely term, and wins.
_FAST_TRANSLATION = {"num_beams": 8, "clause_reward": 5.5, "length_penalty": 0.2}


def check_names(given: Mapping[str, Any], known: Sequence[str], what: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(known)}"
            raise InputError(f"unknown {what} {name!r}. {hint}")


def resolve(given: dict[str, Any], preset: str, *, kind: Kind, encoder_decoder: bool, scored: bool = False) -> Options:
    """The caller's options, checked, over those of "fast" or "paper"."""
    values = _preset(given, preset, kind, encoder_decoder)
    if scored and given.get("alpha") != 1:
        options = Options(**values | _SCORED | given)
    else:
        options = dataclasses.replace(Options(**values | given), alpha=1.0, scorer_every=1, scorer_margin=0.0)
    if not options.temperature:
        options = dataclasses.replace(options, temperature=1.0, do_sample=False)
    if options.scorer_margin and (options.scorer_every or not options.alpha):
        raise InputError("scorer_margin needs scorer_every=0 and an alpha above 0")
    for name in _AGAINST_REPEATS if kind == "forest" else ():
        if getattr(options, name) != (name == "repetition_penalty"):
            raise InputError(f"{name} does not go with a forest, whose sentences stand as they are written")
    if not options.lookahead_steps or kind in ("bans", "forest"):  # no phrase to look for
        options = dataclasses.replace(options, lookahead=None)
    if options.lookahead not in ("beam", "sample"):
        options = dataclasses.replace(options, lookahead_width=1)
    if not options.do_sample:  # samples are drawn by a search each; an n-best list comes from one
        options = dataclasses.replace(options, num_beams=max(options.num_beams, options.num_return_sequences))
    if options.min_new_tokens > options.max_new_tokens:
        raise InputError(f"min_new_tokens={options.min_new_tokens} is above max_new_tokens={options.max_new_tokens}")
    limits.check("max_new_tokens", options.max_new_tokens, limits.NEW_TOKENS)
    limits.check("num_return_sequences", options.num_return_sequences, limits.BEAMS)
    limits.check("num_beams", options.num_beams, limits.BEAMS)
    if options.lookahead:
        size = options.num_beams * options.lookahead_steps * options.lookahead_width
        limits.check("num_beams x lookahead_steps x lookahead_width", size, limits.LOOKAHEAD_SIZE)
    return options


def _preset(given: Mapping[str, Any], preset: str, kind: Kind, encoder_decoder: bool) -> dict[str, Any]:
    values: dict[str, Any] = dict(_PAPER_TRANSLATION) if encoder_decoder else {}
    lookahead = given.get("lookahead", "greedy" if preset == "paper" else None)
    values["lookahead"] = lookahead
    values["lookahead_width"] = 5 if lookahead == "sample" else 2 if encoder_decoder else 4
    values["lookahead_temperature"] = 0.5 if lookahead == "soft" else 1.0
    if kind == "unconstrained":
        values |= _UNCONSTRAINED
    if preset == "fast":
        values["num_beams"] = 5
        if kind == "clauses" and not lookahead:
            values |= _FAST_TRANSLATION if encoder_decoder else _FAST
            # Under a strong length penalty, a beam that trails now can still win by growing longer.
            values["drop_trailing"] = (values | dict(given)).get("length_penalty", Options.length_penalty) <= 0.5
    if kind == "forest":
        values |= _FOREST
    if given.get("temperature") == 0:
        values |= {} if kind in ("clauses", "forest") else {"num_beams": 1}
    elif given.get("do_sample"):
        values |= {"num_beams": 4 if kind == "clauses" else 1, "tokens_per_beam": 0, "drop_trailing": False}
    if "min_new_tokens" in given:
        values["max_new_tokens"] = max(values.get("max_new_tokens", Options.max_new_tokens), given["min_new_tokens"])
    return values


def checked(name: str, value: Any) -> Any:
    kind = _TYPES[name]
    if name in CHOICES:
        if not isinstance(value, str | bool | None) or value not in CHOICES[name]:
            raise InputError(f"{name} must be one of {CHOICES[name]}, not {value!r}")
        return value
    if name == "eos_token_id":
        ids = value if isinstance(value, list | tuple) else [value]
        return tuple(whole_number("each eos_token_id", index, 0) for index in ids)
    if kind is bool:
        return flag(name, value)
    if kind is int:
        return whole_number(name, value, _MIN.get(name, 0))
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    value = float(value)
    if name == "length_penalty":
        if abs(value) > 8:  # a length to such a power overflows float32
            raise InputError(f"length_penalty must lie between -8 and 8, not {value}")
    elif name in ("frequency_penalty", "presence_penalty"):
        if abs(value) > 2:
            raise InputError(f"{name} must lie between -2 and 2, not {value}")
    elif name in ("alpha", "min_p"):
        if not 0 <= value <= 1:
            raise InputError(f"{name} must lie between 0 and 1, not {value}")
    elif value < 0 or (value == 0 and name in _POSITIVE) or (name == "top_p" and value > 1):
        bounds = "above 0 and at most 1" if name == "top_p" else "above 0" if name in _POSITIVE else "0 or more"
        raise InputError(f"{name} must be {bounds}, not {value}")
    return value


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of {minimum} or more, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value
