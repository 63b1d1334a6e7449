"""A reply that may call tools. The model chooses between words and calls, and a call keeps to its tool's schema."""

from collections.abc import Callable

from ...engine.calls import Calls, Strategy
from ...search.parts import CALL_ID, ToolUse
from ...search.task import Hypothesis, Task
from ..thinking import own_token
from .calls import CallWriter

_FENCES = ("", "```", "```json")  # a model without a form of its own may put its JSON in one
_MAX_BLANKS = 3  # tokens of white space before a reply


def words_or_calls(task: Task, strategy: Callable[[Task], Strategy]) -> Strategy:
    """``strategy`` writes the words. A hint is about those, so the choice is made without it."""
    use, unhinted = task.tools, task.without_hint()
    assert use
    if use.required or (yield from _begins_call(unhinted, use)):
        return [(yield from CallWriter(unhinted, use).write())]
    found = yield from strategy(task)
    if (start := _call_start(task, use, found[0])) is None:
        return [one for one in found if _call_start(task, use, one) is None]
    tokens = found[0].tokens[:start]
    words = task.aside(tokens, task.parts(task.whole_text(found[0].tokens).partition(use.mark or "")[0]))
    writer = CallWriter(words._replace(hint="", hint_wording=""), use)
    # The mark's first token may begin with the end of the words.
    calls = yield from writer.write(words.before.text[len(task.whole_text(tokens)) :], after_words=True)
    return [calls.after(tokens, found[0].token_logprobs[:start])]


def _begins_call(task: Task, use: ToolUse) -> Calls[bool]:
    """Whether the model's own text would. White space does not count."""
    vocabulary, form, tokens = task.program.vocabulary, use.form, list[int]()
    # A reply in a format may be JSON that begins as a call does, and then only the tool's name tells them apart.
    names = [name + form.middle[:1] for name in use.programs] if task.program.traits.structured else [""]
    openings = [form.opening.partition(CALL_ID)[0] + name for name in names]
    signs = [use.mark] if use.mark else [fence + opening for fence in _FENCES for opening in openings]
    signs, said = [_squeezed(sign).removesuffix('"') for sign in signs], ""
    while any(sign.startswith(said) for sign in signs) and len(tokens) <= len(said) + _MAX_BLANKS:
        tokens += (yield from own_token(task.aside(tokens))).tokens
        said = _squeezed(vocabulary.shown(tokens))
        if said.startswith(tuple(signs)):
            return True
    return False


def _call_start(task: Task, use: ToolUse, words: Hypothesis) -> int | None:
    """How many of their tokens lie wholly before the mark of a call, if they end in one."""
    vocabulary, tokens = task.program.vocabulary, words.tokens
    if not use.mark or task.program.traits.structured:
        return None
    starts = reversed(range(max(0, len(tokens) - len(use.mark)), len(tokens)))
    return next((at for at in starts if use.mark in vocabulary.shown(tokens[at:])), None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
