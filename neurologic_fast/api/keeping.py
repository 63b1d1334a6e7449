"""``keep``: find the spans of a prompt, and mask them where the model could not copy them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..constraints.shape import FORMATS
from ..constraints.spans import Span, find_spans, spans_of
from ..constraints.vocabulary import Vocabulary
from ..engine.calls import Strategy
from ..engine.request import Request
from ..errors import InputError
from ..runtime.families import Family
from ..search.task import Task
from ..strategies.single import rescored
from .prompts import Start

_UNMASKED = (
    *FORMATS,
    "starts_with",
    "ends_with",
    "only_words",
    "span_of",
)  # these are about the text as the caller gets it


class Kept(NamedTuple):
    prompt: Any
    spans: Sequence[Span] = ()


def kept(given: Mapping[str, Any], prefixes: Sequence[str], model: Family, vocabulary: Vocabulary) -> Kept:
    """The source is a string without its task's prefix, or the user's last message.

    An encoder-decoder model would translate a span, so it always gets masks. Another does if it cannot spell one.
    """
    prompt, keep = given["prompt"], given.get("keep")
    if keep is None or keep is False:
        return Kept(prompt)
    if model.is_speech_model:
        raise InputError("keep needs a source text. For audio, give the spans as include")
    messages = prompt if isinstance(prompt, list | tuple) else ()
    users = [at for at, one in enumerate(messages) if isinstance(one, Mapping) and one.get("role") == "user"]
    text = prompt[users[-1]].get("content") if users else prompt
    if not isinstance(text, str):
        return Kept(prompt)
    start = max((len(prefix) for prefix in prefixes if text.startswith(prefix)), default=0)
    source = text[start:]
    spans = spans_of(source, find_spans(source, keep, masks=False), masks=False)
    copies = not model.encoder_decoder and all(vocabulary.spell(span.text) for span in spans)
    if not spans or copies or any(given.get(name) is not None for name in _UNMASKED):
        return Kept(prompt, spans)
    places = find_spans(source, keep, masks=True)
    spans = spans_of(source, places, masks=True)
    for span, (begin, end) in reversed(list(zip(spans, places, strict=True))):
        text = text[: start + begin] + span.text + text[start + end :]
    if not users:
        return Kept(text, spans)
    return Kept(
        [one | {"content": text} if at == users[-1] else one for at, one in enumerate(map(dict, prompt))], spans
    )


def unmasking(request: Request, spans: Sequence[Span], starts: Sequence[Start]) -> Request:
    """Its texts get their spans back, and their log-probabilities after the caller's own ``starts``."""
    tasks = [task._replace(masks=spans) for task in request.tasks]
    strategies = [
        functools.partial(_after_own_prompt, strategy, starts[at % len(starts)])
        for at, strategy in enumerate(request.strategies)
    ]
    return request._replace(tasks=tasks, strategies=strategies)


def _after_own_prompt(strategy: Callable[[Task], Strategy], start: Start, task: Task) -> Strategy:
    found = yield from strategy(task)
    return (yield from rescored(task._replace(prompt=start[0], source=start[1]), found))
