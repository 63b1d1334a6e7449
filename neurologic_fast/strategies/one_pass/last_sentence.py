"""One more sentence, for the phrases that a text still lacks where the model would end it."""

import dataclasses

from ...engine.calls import Calls, Search
from ...search.task import Task
from ..unconstrained import Checker

BEAMS = 8
_SHORTEST, _LONGEST = 6, 36  # tokens beyond those of the phrases. A shorter sentence is seldom more than a list.
_SEARCH = {
    "tokens_per_beam": 6,
    "clause_reward": 5.5,
    "length_penalty": 0.2,
    "drop_trailing": True,
    "no_repeat_ngram_size": 4,
}


def last_sentence(task: Task, tokens: list[int], closing: list[int], met: bytes, end: int) -> Calls[list[int] | None]:
    """The whole text, with ``closing`` and the end id ``end``. None if no such sentence keeps the constraints."""
    stops = [".", "!", "?", "。"] + ["\n"] * bool(closing)  # after a line break, it would sign off again
    program, rest = task.program.lacking(met, stop=stops), task.after(tokens)
    maximum = min(rest.options.max_new_tokens - len(closing) - 1, _LONGEST + program.tokens_needed)
    if maximum < 1 or not program.clauses:
        return None
    minimum = min(_SHORTEST + program.tokens_needed, maximum // 2)
    options = dataclasses.replace(
        rest.options, num_beams=BEAMS, max_new_tokens=maximum, min_new_tokens=minimum, do_sample=False,
        num_return_sequences=1, eos_token_id=(), **_SEARCH,  # type: ignore[arg-type]
    )  # fmt: skip
    if task.unhinted:  # a model that has ended without a hinted phrase is apt to recite the hint
        rest = rest._replace(prompt=[*task.unhinted, *rest.prompt[len(rest.prompt) - rest.written :]])
    found = yield Search(rest._replace(program=program, options=options))
    whole = [*tokens, *next((one for one in found if one.finish_reason == "stop"), found[0]).tokens, *closing]
    steps = Checker(task).steps([*whole, end])
    if any(step.stopped for step in steps[:-2]) or len(steps) < len(whole) or not steps[len(whole) - 1].satisfied:
        return None
    return whole if steps[len(whole) - 1].stopped else [*whole, end]
