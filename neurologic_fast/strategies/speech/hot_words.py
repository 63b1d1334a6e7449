"""Hot words: transcribe without them, then put each in place of the words that it was misheard as.

A rare word is unlikely for its spelling, whatever was said, so a bias large enough to bring it in also invents it.
Here the model is told of the word first, as text that came before the audio. The spelling then costs little, and what
remains is how well the word fits the sound. A word is never added where none was heard.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...constraints.lazy.prose import ends_sentence
from ...engine.calls import Calls, Score, Strategy
from ...search.task import Hypothesis, Task
from ..relay import unstreamed
from ..single import rescored
from ..unconstrained import Checker, wanted
from .common import SILENT, Marks
from .sounds import TokenSpan, likeness, spans

# Chosen on sentences in a synthetic voice. Costs are in nats.
_AFTER = 3  # tokens after the word that are scored too, which shows whether it ends in the right place
_WORST_FIT = 8.0  # a word that costs more even when the model is told of it was not said, whatever its bias
_TOLD, _UNTOLD = 2.0, 0.5  # weights of a word's cost over that of the heard words, with the hint and without
_TRIALS = 12  # and one more for every three tokens, and for every 24 words
_SPANS_A_PLACE = 4  # that one word is tried in
_DOUBT, _EXPECTED = 0.04, 0.03  # likeness for each nat of the model's doubt of a span, and of its hope for a word


class Edit(NamedTuple):
    misfit: float
    span: TokenSpan
    tokens: list[int]


def hot_words(task: Task, transcribe: Callable[[Task], Strategy], words: Mapping[str, float], marks: Marks) -> Strategy:
    """``transcribe`` keeps the constraints, and knows nothing of the ``words``."""
    found = yield from unstreamed(transcribe(task))
    ((no_speech,),) = yield Score(task._replace(prompt=task.prompt[:1]), [marks.no_speech])
    if math.exp(no_speech) > SILENT:
        return found
    edited = []
    for one in found[: task.outputs]:
        tokens = _applied(task, one.tokens, (yield from _edits(task, one, words, marks)))
        if tokens != one.tokens:
            (one,) = yield from rescored(task, [one._replace(tokens=tokens, regrets=None)])
            one = one.normalized(one.logprob, task.options.length_penalty)
        edited.append(one)
    return wanted(task, edited + found[task.outputs :])


def _edits(task: Task, heard: Hypothesis, words: Mapping[str, float], marks: Marks) -> Calls[list[Edit]]:
    """Those that the audio supports well enough for their word's bias."""
    vocabulary, tokens, logprobs, edits = task.program.vocabulary, heard.tokens, heard.token_logprobs, []
    for word, span in (yield from _trials(task, heard, list(words), marks)):
        before, after = tokens[: span.start], tokens[span.end : span.end + _AFTER]
        opens = (not (said := vocabulary.decode(before)).strip() or ends_sentence(said)) and word.islower()
        new = vocabulary.spell(" " * span.text[0].isspace() + (word[0].upper() + word[1:] if opens else word))
        hint = _hint(task, [word], marks, len(tokens) + len(new or ()))
        if not new or not hint:
            continue
        told = yield from _cost(task, hint, before, new + after)
        if told + sum(logprobs[span.end : span.end + _AFTER]) > _WORST_FIT:
            continue
        old = tokens[span.start : span.end] + after
        cost = _TOLD * (told - (yield from _cost(task, hint, before, old)))
        cost += _UNTOLD * ((yield from _cost(task, [], before, new + after)) + sum(logprobs[span.start :][: len(old)]))
        if cost < words[word]:
            edits.append(Edit(cost - words[word] + _TOLD * told, span, new))
    return edits


def _trials(task: Task, heard: Hypothesis, words: list[str], marks: Marks) -> Calls[list[tuple[str, TokenSpan]]]:
    """The likeliest pairs of a word and a span, since each takes a pass of the model."""
    vocabulary, runs = task.program.vocabulary, spans(task.program.vocabulary, heard.tokens)
    fold = str.casefold if task.program.normalization.ignore_case else str
    listed = set(map(fold, words))
    right = [one for one in runs if fold(one.text.strip()) in listed]
    runs = [one for one in runs if not any(_overlap(one, other) for other in right)]
    if not runs:
        return []
    rank = likeness(words, [one.text for one in runs])
    rank += _DOUBT * np.array([min(4.0, -sum(heard.token_logprobs[one.start : one.end])) for one in runs])

    # Letters say little in some scripts, so ask the model too where it would begin each word.
    near = np.argsort(-rank.max(1), kind="stable")[:32].tolist()
    if hint := _hint(task, [words[at] for at in near], marks, len(heard.tokens)):
        firsts = [(vocabulary.spell(space + words[at]) or [0])[0] for at in near for space in ("", " ")]
        rows = yield Score(task._replace(prompt=hint + task.prompt), heard.tokens, firsts)
        begins = np.array(rows)[:, 1:].reshape(len(rows), -1, 2).max(2)  # [tokens, near]
        rank[near] += _EXPECTED * (8 + begins[[one.start for one in runs]].T).clip(0)

    trials: list[tuple[str, TokenSpan]] = []
    for at in np.argsort(-rank, axis=None, kind="stable"):
        word, span = words[at // len(runs)], runs[at % len(runs)]
        if sum(word == other and _overlap(span, place) for other, place in trials) < _SPANS_A_PLACE:
            trials.append((word, span))
        if len(trials) == _TRIALS + len(heard.tokens) // 3 + len(words) // 24:
            break
    return trials


def _hint(task: Task, words: list[str], marks: Marks, written: int) -> list[int]:
    """As much of it as fits before so many tokens. Whisper was trained on hints of up to half its context."""
    room = min(marks.context // 2, marks.context - len(task.prompt) - written) - 1
    tokens = task.program.vocabulary.spell(f" {', '.join(words)}.")
    return [marks.previous, *tokens[:room]] if tokens and room > 0 else []


def _cost(task: Task, hint: list[int], before: list[int], tokens: list[int]) -> Calls[float]:
    rows = yield Score(task._replace(prompt=hint + task.prompt + before), tokens)
    return -sum(row[0] for row in rows)


def _applied(task: Task, tokens: list[int], edits: list[Edit]) -> list[int]:
    """The best edits that do not overlap, and that keep the constraints and the limits on length."""
    checker, options, best = Checker(task), task.options, tokens
    taken: list[Edit] = []

    def met(text: list[int]) -> int:
        statuses = list(map(checker.constraint.status, checker.states(text)))
        whole = len(statuses) == len(text) and statuses[-1].can_end and not any(one.stopped for one in statuses[:-1])
        return sum(statuses[-1].met) if whole else -1

    for edit in sorted(edits):
        if any(_overlap(edit.span, other.span) for other in taken):
            continue
        text = list(tokens)
        for one in sorted([*taken, edit], key=lambda one: -one.span.start):
            text[one.span.start : one.span.end] = one.tokens
        fits = min(options.min_new_tokens + 1, len(tokens)) <= len(text) <= options.max_new_tokens
        if fits and met(text) >= max(0, met(best)):
            best, taken = text, [*taken, edit]
    return best


def _overlap(first: TokenSpan, second: TokenSpan) -> bool:
    return first.start < second.end and second.start < first.end
