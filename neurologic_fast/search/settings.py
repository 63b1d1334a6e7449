"""A task's options, split in two: those that shape the step's tensors, and those that are values in them."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common import limits
from ..common.tensors import Widths, pad, padded
from ..constraints.banlist import Bans
from ..constraints.symbols import Normalization
from ..constraints.vocabulary import Vocabulary
from .objectives import NearBaseline, Objective
from .task import Processors, Task

_BIASED_TOKENS = 8  # so that a beam has others to choose, where its likeliest carry a negative bias
_DRAWN = 64  # of a very long list, so many winners of the draw become candidates


class Lookahead(NamedTuple):
    kind: str
    steps: int
    width: int
    temperature: float
    score: str

    @property
    def cached(self) -> bool:
        """Whether a candidate can follow its parent's rollout, and inherit the rest."""
        return self.kind == "greedy" and self.steps > 1


class Layout(NamedTuple):
    """Tasks that agree in this are rows of the same tensors. Others share only the model's forward pass."""

    num_beams: int
    tokens_per_beam: int
    drawn_from: int  # the likeliest tokens, among which a sample's are drawn
    places: int  # finished outputs that are kept
    do_sample: bool
    no_repeat_ngram_size: int
    max_candidates: int
    eos_token_id: tuple[int, ...]
    lookahead: Lookahead | None
    unconstrained: bool
    vocabulary: Vocabulary
    normalization: Normalization
    long_bans: tuple[Bans, ...]
    objective: type[Objective]
    penalizes_repeats: bool
    forced_end: int | None
    filtered: bool
    processors: Processors | None
    count_penalties: tuple[float, float] | None = None
    min_p: float = 0.0
    after_thought: bool = False


class Settings(NamedTuple):
    """[R, 1], a row for each task. The weights of the model's own terms have ``alpha`` multiplied in."""

    seed: Tensor
    max_new_tokens: Tensor
    min_new_tokens: Tensor
    max_clauses_behind: Tensor
    outputs_needed: Tensor
    length_penalty: Tensor
    temperature: Tensor
    top_p: Tensor
    alpha: Tensor
    lookahead_weight: Tensor
    partial_weight: Tensor
    clause_reward: Tensor
    scorer_margin: Tensor
    groups_started: Tensor  # candidates part of the way through a clause form groups of their own
    drop_trailing: Tensor
    stop_when_full: Tensor
    never_stop_early: Tensor
    scores_only_fall: Tensor  # no processor or scorer can raise one
    counted: Tensor
    repetition_penalty: Tensor
    expected_length: Tensor
    overrun: Tensor
    repeat_penalty: Tensor
    stray_penalty: Tensor
    brevity_penalty: Tensor
    baseline_length: Tensor
    baseline: Tensor  # [R, longest baseline], filled up with -1
    history: Tensor  # [R, longest prompt]: the prompt backwards, filled up with -1. Empty unless a rule reads it.


SETTINGS_PADDING = Settings(*[pad()] * len(Settings._fields))._replace(
    baseline=pad(-1, "baseline"), history=pad(-1, "history")
)


class SpecialTokens(NamedTuple):
    blocked: Tensor  # [vocab] bool: never generated
    eos_ids: Tensor


def layout_of(task: Task, vocab: int) -> Layout:
    options, program = task.options, task.program
    lookahead = None
    if options.lookahead:
        lookahead = Lookahead(
            options.lookahead, options.lookahead_steps, options.lookahead_width, options.lookahead_temperature,
            options.lookahead_score,
        )  # fmt: skip
    places = max(options.num_beams, 1 if program.unconstrained else outputs_needed(task))
    likeliest = min(_tokens_per_beam(task), vocab)
    narrowed = options.do_sample and likeliest > 16 * _DRAWN and not (lookahead or task.token_filter or task.rescorer)
    return Layout(
        options.num_beams, _DRAWN if narrowed else likeliest, likeliest, places, options.do_sample,
        options.no_repeat_ngram_size, options.max_candidates, options.eos_token_id, lookahead, program.unconstrained,
        program.vocabulary, program.normalization, program.long_bans, type(task.objective),
        options.repetition_penalty != 1, task.forced_end, bool(task.token_filter), task.processors,
        options.count_penalties, options.min_p * options.do_sample, bool(task.thinking and task.hidden),
    )  # fmt: skip


def widths_of(task: Task) -> dict[str, int]:
    """The sizes that the task needs of the padded dimensions."""
    history = len(task.prompt) if task.options.no_repeat_ngram_size or task.options.repetition_penalty != 1 else 0
    return task.program.widths | {
        "tokens": task.options.max_new_tokens,
        "history": history,
        "baseline": max(1, len(task.baseline)),
    }


def outputs_needed(task: Task) -> int:
    """Two outputs can be the same text in other tokens, so an n-best list under constraints needs spares."""
    n = task.outputs
    return n if task.program.unconstrained or n == 1 else 2 * n


def build_settings(tasks: Sequence[Task], layout: Layout, widths: Widths) -> Settings:
    """On the host."""
    rows = []
    for task in tasks:
        o = task.options
        raised = (task.processors and task.processors.changes_scores) or (o.alpha < 1 and not o.scorer_margin)
        raised = raised or bool(task.program.bias) or min(o.count_penalties or [0]) < 0
        near = vars(NearBaseline()) | vars(task.objective)
        rows.append((
            task.seed, o.max_new_tokens, o.min_new_tokens, min(o.max_clauses_behind, limits.CLAUSES),
            outputs_needed(task), float(o.length_penalty), float(o.temperature),
            float(o.top_p) if o.top_p < 1 else torch.inf,  # a sum of shares can round to 1 before its last term
            o.alpha, o.alpha * o.lookahead_weight, o.alpha * o.partial_weight, o.alpha * o.clause_reward,
            o.alpha * o.scorer_margin, o.clause_reward > 0, o.drop_trailing,
            o.early_stopping is True or layout.places == 1,  # one beam is greedy search or plain sampling
            o.early_stopping == "never", not raised and o.repetition_penalty >= 1, task.counted,
            float(o.repetition_penalty), *near.values(),
        ))  # fmt: skip
    columns = [
        torch.tensor(column, dtype=torch.float32 if isinstance(column[0], float) else None)[:, None]
        for column in zip(*rows, strict=True)
    ]
    history = [task.prompt[::-1][: widths["history"]] for task in tasks]
    return Settings(
        *columns,
        padded([task.baseline for task in tasks], widths["baseline"], -1),
        padded(history, widths["history"], -1),
    )  # type: ignore[call-arg]


def unusable_tokens(layout: Layout, suppressed: Sequence[int]) -> set[int]:
    vocabulary = layout.vocabulary
    # A special token has no text, so it could stand in for an end that is not allowed yet.
    never = {
        *vocabulary.missing,
        *suppressed,
        *(() if layout.unconstrained else (*vocabulary.special, *vocabulary.thinking[:1])),
        *(vocabulary.thinking if layout.after_thought else ()),
    }
    return never - set(layout.eos_token_id)


def special_tokens(layout: Layout, vocab: int, suppressed: Sequence[int]) -> SpecialTokens:
    """On the host."""
    blocked = torch.arange(vocab) >= len(layout.vocabulary)
    blocked[[token for token in unusable_tokens(layout, suppressed) if token < vocab]] = True
    return SpecialTokens(blocked, torch.tensor(layout.eos_token_id, dtype=torch.int64))


def _tokens_per_beam(task: Task) -> int:
    options = task.options
    if options.tokens_per_beam:
        return options.tokens_per_beam
    if options.do_sample:
        return options.top_k or sys.maxsize
    if task.program.bias:
        return max(options.num_beams, _BIASED_TOKENS)
    # Plain beam search looks at enough tokens to fill the beam even if every end id is among them.
    plain = task.program.unconstrained and not options.lookahead
    return options.num_beams * (max(2, 1 + len(options.eos_token_id)) if plain else 1)
