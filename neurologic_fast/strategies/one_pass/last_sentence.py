"""One more sentence, for the phrases that a text still lacks where the model would end it."""

import dataclasses

from ...constraints.lazy.prose import SENTENCE_MARKS
from ...constraints.tracker import Tracker
from ...engine.calls import Calls, Search
from ...search.task import Hypothesis, Task
from ..finish import finished
from .text import Text

BEAMS = 8
_SHORTEST, _LONGEST = 6, 36  # tokens beyond those of the phrases. A shorter sentence is seldom more than a list.
_SEARCH = {
    "tokens_per_beam": 6,
    "clause_reward": 5.5,
    "length_penalty": 0.2,
    "drop_trailing": True,
    "no_repeat_ngram_size": 4,
}


def could_help(task: Task, tracker: Tracker, main: Text) -> bool:
    """Whether the text is prose that lacks only plain phrases, and has room for a sentence."""
    status, traits = main.status, task.program.traits
    if traits.structured or traits.masked or traits.sparse or tracker.respell:
        return False
    only_phrases = 0 < status.missing == status.met[: len(task.program.goals)].count(0)
    roomy = traits.dense or tracker.constraint.advance(main.position.state, b" It" + b" is" * _SHORTEST) is not None
    return only_phrases and roomy and len(main.tokens) >= task.options.min_new_tokens


def last_sentence(
    task: Task, tracker: Tracker, tokens: list[int], closing: list[int], met: bytes
) -> Calls[Hypothesis | None]:
    """The whole text, with ``closing``. None if no such sentence keeps the constraints."""
    stops = [*SENTENCE_MARKS, *(["\n"] if closing else [])]  # after a line break, it would sign off again
    program, rest = task.program.lacking(met, stop=stops), task.after(tokens).without_hint()
    maximum = min(rest.options.max_new_tokens - len(closing) - 1, _LONGEST + program.tokens_needed)
    if maximum < 1 or not program.clauses:
        return None
    minimum = min(_SHORTEST + program.tokens_needed, maximum // 2)
    options = dataclasses.replace(
        rest.options, num_beams=BEAMS, max_new_tokens=maximum, min_new_tokens=minimum, do_sample=False,
        num_return_sequences=1, eos_token_id=(), **_SEARCH,  # type: ignore[arg-type]
    )  # fmt: skip
    found = yield Search(rest._replace(program=program, options=options))
    best = next((one for one in found if one.finish_reason == "stop"), found[0])
    positions = tracker.replay(whole := [*tokens, *best.tokens, *closing])
    if len(positions) <= len(whole) or positions[-1].status.missing or not tracker.completion(positions[-1]):
        return None
    return finished(task, tracker, whole, positions[-1], cut=best.finish_reason == "length")
