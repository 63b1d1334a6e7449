"""``max_thinking_tokens`` and ``reasoning_effort``, and how a thought and its answer share the tokens."""

from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..constraints.program import Program
from ..constraints.vocabulary import Vocabulary
from ..errors import InputError
from ..search.options import whole_number
from ..search.parts import Thinking
from ..search.task import Task

THINKING_FIELDS = ("max_thinking_tokens", "reasoning_effort")
EFFORTS = {
    "none": 0,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
    "high": 8192,
    "xhigh": limits.NEW_TOKENS,
    "max": limits.NEW_TOKENS,
}
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows only the other three
_DEFAULT = 4096  # tokens, where the caller has set no limit at all
_SPARE, _CALL = 8, 64  # tokens that an answer needs beyond those of its rules, and for a call


def thinking_limit(given: Mapping[str, Any]) -> int | None:
    tokens, effort = map(given.get, THINKING_FIELDS)
    if effort is not None and (not isinstance(effort, str) or effort not in EFFORTS):
        raise InputError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}")
    return EFFORTS.get(effort or "") if tokens is None else whole_number("max_thinking_tokens", tokens, 0)


def template_variables(given: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """What a chat template is told about thinking. It may open the thought itself, and some think only if asked."""
    if not (marks := vocabulary.thought_marks):
        return {}
    limit, effort, total = thinking_limit(given), given.get("reasoning_effort"), given.get("max_new_tokens")
    # The text of an opener or a forest would stand inside a thought that the template has opened.
    if given.get("openers") or given.get("forest") is not None or (type(total) is int and total < _least(vocabulary)):
        limit = 0
    variables: dict[str, Any] = {} if limit is None else {"enable_thinking": limit > 0}
    return variables | ({"reasoning_effort": _LEVELS.get(effort, effort)} if effort and marks.message_start else {})


def _least(vocabulary: Vocabulary) -> int:
    """Tokens for an empty thought, white space, and an answer of one."""
    marks = vocabulary.thought_marks
    return len(vocabulary.encode(marks.opening + marks.closing + marks.answer_header)) + 2 if marks else 0


def thinking_of(task: Task, bans: Program, limit: int | None = None, room: int | None = None) -> Thinking | None:
    """None if the model will not think. With ``room`` for both, a thought takes nothing from ``max_new_tokens``."""
    vocabulary, answer = task.program.vocabulary, task.options.max_new_tokens
    if not (marks := vocabulary.thought_marks) or task.source or task.token_filter or task.processors:
        return None
    total = answer if room is None else max(answer, min(room, limits.NEW_TOKENS))
    if vocabulary.last_thinking_mark(task.prompt) == vocabulary.thinking[1] or total < _least(vocabulary):
        return None
    needed = (
        task.program.tokens_needed + _SPARE + _CALL * bool(task.tools) + len(vocabulary.encode(marks.answer_header))
    )
    kept = min(answer, needed if limit is not None and room is None else max(total // 4, needed))
    wanted = limit if limit is not None else total if room is None else _DEFAULT
    return Thinking(min(wanted, total - kept), total, bans)
