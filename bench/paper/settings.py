"""The tasks and the methods, with the settings behind the paper's tables."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from neurologic_fast.common import limits
from neurologic_fast.constraints.matching import BatchMatcher
from neurologic_fast.search.step import SearchStep

from . import examples, rules

Options = dict[str, Any]
SMALL = "distilbert/distilgpt2"
BANKED_BEAMS = 48  # CBS and GBS hold no more hypotheses than the default preset. CBS would need 2^clauses beams.
OPENERS = (
    "The man", "A woman", "The", "A", "A man", "The woman", "The boy", "A girl", "People", "He", "She", "They",
    "A boy", "The girl", "Someone",
)  # fmt: skip
WH_WORDS = ("What", "How", "Why", "When", "Where", "Which", "Who", "Whose", "Whom")
CONSTRAINED = ("plain", "cbs", "gbs", "dba", "neurologic", "greedy", "wide", "fast")
FREE = ("plain", "greedy", "wide", "top-k", "top-k-greedy")


class Task(NamedTuple):
    read: Callable[[Path], list[examples.Example]]
    model: str | None  # None: one that bench/finetune.py has made
    output: Options  # what every method shares
    beams: int
    steps: int
    lookaheads: dict[str, tuple[float, int]]  # weight and width
    search: Options = {}  # of NeuroLogic, with lookahead or without  # noqa: RUF012
    openers: tuple[str, ...] = ()
    methods: tuple[str, ...] = CONSTRAINED
    prefix: str = ""  # for T5, which is told its task
    matcher: type[BatchMatcher] = BatchMatcher
    coverage: str = "coverage"
    fast: Options = {}  # in place of the default preset's  # noqa: RUF012

    @property
    def length_penalty(self) -> float:
        """Translation leaves its 0.6 to the preset, so that the method fast runs with no option at all."""
        return self.output.get("length_penalty", 0.6)

    @property
    def baseline(self) -> str:
        """The method that differs from the lookaheads only by having none."""
        return "neurologic" if "neurologic" in self.methods else "plain"


def _lookaheads(greedy: float, sample: float, beam: float, widths: tuple[int, int]) -> dict[str, tuple[float, int]]:
    return {"greedy": (greedy, 1), "sample": (sample, widths[0]), "beam": (beam, widths[1])}


_SENTENCE = {"length_penalty": 0.2, "no_repeat_ngram_size": 3, "max_new_tokens": 32}
_TUNED = _lookaheads(0.25, 0.3, 0.45, (5, 4))
_ZERO_SHOT = _lookaheads(0.175, 0.175, 0.175, (2, 2))
TASKS = {
    "commongen": Task(
        examples.commongen_zero_shot, SMALL, _SENTENCE | {"stop": "."}, 20, 5, _ZERO_SHOT, openers=OPENERS
    ),
    "commongen-tuned": Task(
        examples.commongen_tuned, None, _SENTENCE | {"max_new_tokens": 48}, 20, 5, _TUNED, {"max_candidates": 50}
    ),
    "translation": Task(
        examples.terminology, "google-t5/t5-small", {}, 5, 35, _lookaheads(0.05, 0.05, 0.05, (5, 2)),
        prefix=examples.TRANSLATE, coverage="term rate",
    ),
    # We do not have the paper's settings for E2E or stories. E2E takes those of fine-tuned CommonGen, and
    # translation's reward for a partial match, since its values are long phrases.
    "e2e": Task(
        examples.e2e, None, _SENTENCE | {"max_new_tokens": 64}, 20, 5, _TUNED,
        {"max_candidates": 50, "partial_weight": 0.25},
    ),
    "questions": Task(
        examples.questions, SMALL, _SENTENCE | {"stop": "?"}, 20, 5, _ZERO_SHOT, openers=WH_WORDS,
        matcher=rules.AuxiliaryEarly,
    ),
    "stories": Task(
        examples.stories, SMALL, {"length_penalty": 1.0, "no_repeat_ngram_size": 3, "max_new_tokens": 32}, 4, 4,
        _lookaheads(0.5, 0.5, 0.5, (2, 2)), methods=FREE,
    ),
}  # fmt: skip


class Method(NamedTuple):
    options: Options
    rule: type[SearchStep] = SearchStep
    constrained: bool = True
    endings: bool = False  # each word of a term may take one, as under a glossary with inflect


def methods(task: Task, wide: int = 0) -> dict[str, Method]:
    """All that can run on ``task``. ``wide`` is the beam that costs as much as the greedy lookahead."""
    bare = task.output | {"preset": "paper", "lookahead": None, "num_beams": task.beams}
    logic = bare | task.search
    ahead = {
        name: {"lookahead": name, "lookahead_steps": task.steps, "lookahead_weight": weight, "lookahead_width": width}
        for name, (weight, width) in task.lookaheads.items()
    }
    # What only NeuroLogic has is off. The length penalty is stated, since it would be 1 without clauses.
    bare = bare | {"length_penalty": task.length_penalty, "partial_weight": 0.0, "max_candidates": 0}
    bare["max_clauses_behind"] = limits.CLAUSES
    found = {"plain": Method(bare, constrained=False)}
    found |= {name: Method(logic | options) for name, options in ahead.items()}
    found["wide"] = Method(logic | {"num_beams": wide, "tokens_per_beam": min(wide, 20), "max_candidates": 0})
    if task.baseline == "plain":
        sampled = logic | {"do_sample": True, "num_beams": 1, "top_k": 5}
        found["top-k"] = Method(sampled)
        return found | {f"top-k-{name}": Method(sampled | options) for name, options in ahead.items()}
    banked = bare | {"num_beams": max(BANKED_BEAMS, task.beams), "tokens_per_beam": task.beams}
    return found | {
        "cbs": Method(banked, rules.ConstrainedBeamSearch),
        "gbs": Method(banked, rules.GridBeamSearch),
        "dba": Method(bare, rules.DynamicBeamAllocation),
        "neurologic": Method(logic),
        "fast": Method(task.output | {"preset": "fast"} | task.fast),
        "auto": Method(task.output),
        "inflect": Method(task.output, endings=True),
    }
