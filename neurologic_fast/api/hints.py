"""What "auto" may add to a prompt. docs/options.md quotes it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..constraints.formula import AtMost, Pattern, Regex, negated, required, text_of
from ..constraints.lazy.phrases import nfa_of
from ..constraints.program import Program

CONTEXT = "It is an ordinary day. "
_BARE = re.compile(r"[A-Z][A-Za-z']*( [A-Za-z']+){0,5}")  # the first words of a sentence, and nothing before them
_ENGLISH = re.compile(
    r"\b(the|and|of|to|is|are|that|what|how|why|who|with|for|about|you|your|my|this|please|write|describe|explain|tell|"
    r"give|make|list|summari[sz]e|suggest|name|hello|thanks)\b",
    re.IGNORECASE,
)
_CONTENT = re.compile(r'"(properties|description|title|examples|enum|const|format|pattern)": ')
_MAX_PHRASES, _MAX_LISTED = 32, 200
_LONGEST_REGEX = 64  # characters. A model cannot follow a longer one, and may recite it.


def context(start: str, program: Program) -> str | None:
    """A model is at its worst on a text's first words, so give a bare English ``start`` something to follow."""
    words = [text_of(phrases[0]) for clause in program.clauses if (phrases := required(clause))]
    return CONTEXT if _BARE.fullmatch(start) and words and all(map(str.isascii, words)) else None


def hint_for(messages: Any, program: Program) -> str:
    """Asks for what neither the last message of the user nor a system message has asked for."""
    last = _last_of_user(messages)
    if last is None:
        return ""
    asking = "\n".join(_text(one) for at, one in enumerate(messages) if at == last or one["role"] == "system")
    words, text = _words(program, asking), _text(messages[last])
    if 10 * len(_ENGLISH.findall(text)) < min(len(text.split()), 50):  # English words could turn the reply English
        parts = [f"({', '.join(words)})" * bool(words), _schema(program)]
    else:
        parts = [f"In your answer, use the word{'s' * (' ' in _listed(words))} {_listed(words)}." * bool(words)]
        parts += _rules(program, asking)
    return " ".join(filter(None, parts))


def _words(program: Program, asking: str) -> list[str]:
    asked = program.mentioned(asking)
    words = [_named(program, at) for at, clause in enumerate(program.clauses) if not asked[at] and not negated(clause)]
    for clause in program.spec.clauses if program.spec else ():
        if not isinstance(clause, AtMost) and not negated(clause):
            first = min(required(clause), key=lambda phrase: not isinstance(phrase, str))
            # A small model would copy an expression, so only its literal words are named.
            own = nfa_of(first.text).words if isinstance(first, Regex) else [first] * isinstance(first, str)
            words += [str(word) for word in own if str(word).lower() not in asking.lower()]
    return list(dict.fromkeys(filter(None, words)))[:_MAX_PHRASES]


def _rules(program: Program, asking: str) -> Iterator[str]:
    """What can be said simply of a spec, so that the mask seldom has to fight the model."""
    if not (spec := program.spec):
        return
    shape = spec.shape
    if lengths := [
        *_length(shape.min_sentences, shape.max_sentences, "sentence"),
        *_length(shape.min_words, shape.max_words, "word"),
    ]:
        yield f"Answer in {_listed(lengths)}."
    if program.case is str.lower:  # a model that is asked for capitals writes worse, and its text is recased anyway
        yield "Write it all in lower case."
    if shape.only_words and len(shape.only_words) <= _MAX_LISTED:
        yield f"Use only these words: {', '.join(shape.only_words.words)}."
    if spec.spans:
        yield f"Keep {_listed(list(dict.fromkeys(span.text for span in spec.spans))[:_MAX_PHRASES])} unchanged."
    if shape.ends_with and shape.ends_with not in asking and not (shape.min_words or shape.min_sentences):
        yield f'End with "{shape.ends_with}"'
    if shape.regex and len(shape.regex) <= _LONGEST_REGEX and shape.regex not in asking:
        yield f"Your answer must match this regular expression: {shape.regex}"
    if spec.is_json:
        bare = "a JSON array" if spec.format and _is_array(spec.format.schema) else "JSON"
        yield f"Answer as JSON with this schema: {schema}" if (schema := _schema(program)) else f"Answer as {bare}."


def _is_array(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "array"


def _length(minimum: int | None, maximum: int | None, unit: str) -> Iterator[str]:
    unit += "s" * ((maximum or minimum) != 1)
    if minimum and maximum:
        yield f"exactly {maximum} {unit}" if minimum == maximum else f"{minimum} to {maximum} {unit}"
    elif minimum or maximum:
        yield f"at least {minimum} {unit}" if minimum else f"at most {maximum} {unit}"


def _schema(program: Program) -> str:
    """Nothing for one that says nothing of the content. The mask sees to its shape, and a model would copy it."""
    text = json.dumps(program.spec and program.spec.format and program.spec.format.schema, ensure_ascii=False)
    return text if _CONTENT.search(text) else ""


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def with_hint(prompt: Any, hint: str) -> Any:
    """Before a string, or after the last message of the user."""
    if isinstance(prompt, str):
        return hint + " " * (not hint[-1].isspace()) + prompt
    if (last := _last_of_user(prompt)) is None:
        return [*prompt, {"role": "user", "content": hint}]
    content = prompt[last]["content"]
    content = f"{content} {hint}" if isinstance(content, str) else [*content, {"type": "text", "text": " " + hint}]
    return [*prompt[:last], {**prompt[last], "content": content}, *prompt[last + 1 :]]


def _named(program: Program, clause: int) -> str:
    """Its first phrase that is not banned. For a pattern, a word that matches, since a stem would be copied."""
    spelled = [program.vocabulary.decode(list(one.tokens)).strip() for one in program.spellings if one.clause == clause]
    phrase = required(program.clauses[clause])[0]
    if type(phrase) is Pattern:
        spelled = [text for text in spelled if text != phrase.text.replace("*", "")] or spelled
    return spelled[0] if spelled else ""


def _last_of_user(messages: Any) -> int | None:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)


def _text(message: Mapping[str, Any]) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
