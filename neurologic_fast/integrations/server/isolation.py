"""What keeps clients apart: whose prompts a request may reuse, and how many beams it may run."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from ...api.prompts import is_chat, without_parts
from ...engine.calls import Search, Strategy
from ...engine.request import Request
from ...runtime.sharing import Sharing
from ...search.task import Task
from ...strategies.relay import relayed
from .bodies import Body

_BLOCK = 64  # tokens


def sharing_of(body: Body, key: int, prompt: Any, task: Task) -> Sharing:
    """``key`` is the number of the client's API key."""
    names = [body.cache_salt, body.prompt_cache_key, body.user]
    scope = hashlib.blake2b(json.dumps([key, *names, body.safety_identifier]).encode()).digest()
    if any(names):
        return Sharing(scope)
    if not is_chat(prompt):
        return Sharing(scope, block=_BLOCK)
    return Sharing(scope, cuts=_message_bounds([message["content"] for message in without_parts(prompt)], task))


def _message_bounds(contents: Sequence[str], task: Task) -> tuple[int, ...]:
    """Each piece begins a token before its content, as a reply does in the cache, so that the next turn finds it."""
    tokens, pieces = list(task.unhinted or task.prompt), task.program.vocabulary.pieces
    data = [pieces[token] if token < len(pieces) else b"" for token in tokens]
    text, ends = b"".join(data), list(itertools.accumulate(map(len, data)))
    cuts, position = [len(tokens) - 1], 0
    for content in filter(None, (one.strip().encode() for one in contents)):
        if (start := text.find(content, position)) < 0:
            break  # the template has changed it, and a later message might be found in its middle
        position = start + len(content)
        cuts += [bisect.bisect_right(ends, start) - 1, bisect.bisect_left(ends, position) + 1]
    same = len(os.path.commonprefix([tokens, task.prompt]))  # noqa: RUF071
    return tuple(cut for cut in cuts if 0 < cut <= same)


def narrowed(request: Request, beams: int) -> Request:
    """With at most so many beams for each task, whatever width its strategy would choose."""
    return request._replace(strategies=[functools.partial(_narrow, one, beams) for one in request.strategies])


def _narrow(strategy: Callable[[Task], Strategy], beams: int, task: Task) -> Strategy:
    def within(call: Any, limit: int = beams) -> Any:
        if isinstance(call, list):
            return [within(one, max(task.outputs, limit // len(call))) for one in call]
        if isinstance(call, Search) and call.task.openings:  # it stands for a task of each
            limit *= len(call.task.openings)
        if not isinstance(call, Search) or call.task.options.num_beams <= limit:
            return call
        outputs = min(limit, call.task.options.num_return_sequences)
        options = dataclasses.replace(call.task.options, num_beams=limit, num_return_sequences=outputs)
        return call._replace(task=call.task._replace(options=options))

    return relayed(strategy(task), within)
