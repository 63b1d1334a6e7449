"""What "auto" may add to a prompt. docs/options.md quotes it."""

import re
from collections.abc import Mapping
from typing import Any

from ..constraints import wording
from ..constraints.program import Program

_ENGLISH = re.compile(
    r"\b(the|and|of|to|is|are|that|what|how|why|who|with|for|about|you|your|my|this|please|write|describe|explain|tell|"
    r"give|make|list|summari[sz]e|suggest|name|hello|thanks)\b",
    re.IGNORECASE,
)


def hint_for(messages: Any, program: Program) -> str:
    """Asks for what neither the last message of the user nor a system message has asked for."""
    last = _last_of_user(messages)
    if last is None:
        return ""
    asking = "\n".join(_text(one) for at, one in enumerate(messages) if at == last or one["role"] == "system")
    words, text = wording.words_to_use(program, asking), _text(messages[last])
    if 10 * len(_ENGLISH.findall(text)) < min(len(text.split()), 50):  # English words could turn the reply English
        parts = [f"({', '.join(words)})" * bool(words), wording.schema_text(program)]
    else:
        parts = [
            f"In your answer, use the word{'s' * (' ' in wording.joined(words))} {wording.joined(words)}." * bool(words)
        ]
        parts += wording.instructions(program, asking)
    return " ".join(filter(None, parts))


def wording_of(hint: str, messages: Any, program: Program) -> str:
    """An expression for the words of a ``hint`` of ours, which the text must not recite."""
    return wording.recitals(program, hint, "\n".join(map(_text, messages)))


def with_hint(prompt: Any, hint: str) -> Any:
    """Before a string, or after the last message of the user."""
    if isinstance(prompt, str):
        return hint + " " * (not hint[-1].isspace()) + prompt
    if (last := _last_of_user(prompt)) is None:
        return [*prompt, {"role": "user", "content": hint}]
    content = prompt[last]["content"]
    content = f"{content} {hint}" if isinstance(content, str) else [*content, {"type": "text", "text": " " + hint}]
    return [*prompt[:last], {**prompt[last], "content": content}, *prompt[last + 1 :]]


def _last_of_user(messages: Any) -> int | None:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
