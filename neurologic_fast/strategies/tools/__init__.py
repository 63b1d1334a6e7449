"""A reply that may call tools. The model chooses between words and calls, and a call keeps to its tool's schema."""

import dataclasses
import functools
from collections.abc import Callable

from ...engine.calls import Calls, Compute, Strategy
from ...search.parts import CALL_ID, ToolUse
from ...search.task import Hypothesis, Task
from ..own_text import logprobs_of, own_text
from ..thinking import in_answer_channel, think
from .calls import CallWriter

_FENCES = ("", "```", "```json")  # a model without a form of its own may put its JSON in one
_MAX_BLANKS = 3  # tokens of white space before a reply


def words_or_calls(task: Task, strategy: Callable[[Task], Strategy]) -> Strategy:
    """``strategy`` writes the words. A hint is about those, so the choice is made without it."""
    use, unhinted = task.tools, task.without_hint()
    assert use
    if sign := use.required or (yield from _sign_of_call(unhinted, use)):
        if calls := (yield from CallWriter(unhinted, _as_begun(use, sign)).write()):
            return [calls]
        return (yield from in_answer_channel(task, functools.partial(_without_tools, use=use, strategy=strategy)))
    found = yield from in_answer_channel(task, strategy)
    if (start := _call_start(task, use, found[0])) is None:
        return [one for one in found if _call_start(task, use, one) is None]
    tokens, logprobs = found[0].tokens[:start], found[0].token_logprobs[:start]
    words = task.aside(tokens, task.parts(task.whole_text(found[0].tokens).partition(use.mark or "")[0]))
    writer = CallWriter(words._replace(hint="", hint_wording=""), use)
    # The mark's first token may begin with the end of the words.
    calls = yield from writer.write(words.before.text[len(task.whole_text(tokens)) :], after_words=True)
    return [calls.after(tokens, logprobs) if calls else found[0]._replace(parts=words.before)]


def _without_tools(task: Task, use: ToolUse, strategy: Callable[[Task], Strategy]) -> Strategy:
    """Words, from a model that has made up a tool. It is shown neither the tools nor its thought about them."""
    prompt, unhinted = yield Compute(lambda: (use.without_tools(task.hint), use.without_tools("")))
    bare = task._replace(prompt=prompt, unhinted=unhinted if task.hint else (), written=0, hidden=0)
    if bare.thinking and bare.program.vocabulary.last_thinking_mark(prompt) != bare.program.vocabulary.thinking[1]:
        bare = bare.aside((yield from think(bare._replace(thinking=bare.thinking._replace(limit=0)))).tokens)
    bare = bare._replace(options=dataclasses.replace(task.options, min_new_tokens=task.options.min_new_tokens or 1))
    outputs = []
    for one in (yield from strategy(bare)):
        logprobs = yield from logprobs_of(task, one.tokens)
        outputs.append(one._replace(token_logprobs=logprobs, parts=bare.parts(bare.text(one.tokens))))
    return outputs


def _sign_of_call(task: Task, use: ToolUse) -> Calls[str | None]:
    """The start of the model's own text, without white space, if that begins a call."""
    vocabulary, form, tokens = task.program.vocabulary, use.form, list[int]()
    # A reply in a format may be JSON that begins as a call does, and then only the tool's name tells them apart.
    names = [name + form.middle[:1] for name in use.programs] if task.program.traits.structured else [""]
    openings = [form.opening.partition(CALL_ID)[0] + name for name in names]
    signs = [use.mark] if use.mark else [*form.signs] or [fence + opening for fence in _FENCES for opening in openings]
    signs, said = [_squeezed(sign).removesuffix('"') for sign in signs], ""
    while any(sign.startswith(said) for sign in signs) and len(tokens) <= len(said) + _MAX_BLANKS:
        tokens += (yield from own_text(task.aside(tokens), 1)).tokens
        said = _squeezed(vocabulary.shown(tokens))
        if said.startswith(tuple(signs)):
            return said
    return None


def _as_begun(use: ToolUse, sign: str | bool) -> ToolUse:
    """With only the openings that the model has begun, if it has several and has begun one."""
    form = use.form
    frames = [(form.opening, form.middle), *form.variants]
    begun = [frame for frame in frames if isinstance(sign, str) and _squeezed(frame[0]).startswith(sign)]
    (opening, middle), *variants = begun or frames
    return use._replace(form=form._replace(opening=opening, middle=middle, variants=tuple(variants)))


def _call_start(task: Task, use: ToolUse, words: Hypothesis) -> int | None:
    """How many of their tokens lie wholly before the mark of a call, if they end in one."""
    vocabulary, tokens = task.program.vocabulary, words.tokens
    if not use.mark or task.program.traits.structured:
        return None
    starts = reversed(range(max(0, len(tokens) - len(use.mark)), len(tokens)))
    return next((at for at in starts if use.mark in vocabulary.shown(tokens[at:])), None)


def _squeezed(text: str) -> str:
    return "".join(text.split())
