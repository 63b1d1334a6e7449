"""A program in words, for a hint. docs/options.md quotes them."""

import json
import re
from collections.abc import Iterator

from .formats.field_rules import described
from .formula import AtMost, Pattern, Regex, negated, required, text_of
from .lazy.phrases import nfa_of
from .program import Program

_CONTENT = re.compile(r'"(properties|description|examples|enum|const|format|pattern)": ')
_MAX_PHRASES, _MAX_LISTED = 32, 200
_LONGEST_REGEX = 64  # characters. A model cannot follow a longer one, and may recite it.
_SPAN = "Give only the answer, copied word for word from the text."
# A word of a hint, and how a model recites it.
_RECITALS = {
    "your answer": r"\b(in )?your answer\b",
    "use the word": r"\b(us|includ|contain|incorporat)\w* the (following |key ?)?(word|phrase)",
    " word": r"\b\d+[- ]words?\b|\bword (count|limit)",
    " sentence": r"\b\d+[- ]sentences?\b",
    " character": r"\b\d+[- ]characters?\b|\bcharacter (count|limit)",
    "word for word": r"\bword[- ]for[- ]word\b",
    "not in the text": r"\bnot in the text\b",
    "lower case": r"\blower ?case",
    "only these words": r"\bonly these words",
    "unchanged": r"\bunchanged",
    "End with": r"\bend with \"",
    "regular expression": r"\bregular expression",
    "schema": r"\bschema\b",
    '"additionalProperties"': r'"additionalProperties',
    '"properties"': r'"properties"',
    '"type": "': r'"type": ?"(object|array|string|integer|number|boolean)"',
}


def words_to_use(program: Program, asking: str) -> list[str]:
    """Those that ``asking`` does not name already."""
    asked = program.mentioned(asking)
    words = [_named(program, at) for at, clause in enumerate(program.clauses) if not asked[at] and not negated(clause)]
    for clause in program.host.clauses if program.host else ():
        if not isinstance(clause, AtMost) and not negated(clause):
            first = min(required(clause), key=lambda phrase: not isinstance(phrase, str))
            # A small model would copy an expression, so only its literal words are named.
            own = nfa_of(first.text).words if isinstance(first, Regex) else [first] * isinstance(first, str)
            words += [str(word) for word in own if str(word).lower() not in asking.lower()]
    return list(dict.fromkeys(filter(None, words)))[:_MAX_PHRASES]


def instructions(program: Program, asking: str) -> Iterator[str]:
    """What can be said simply of the other rules, so that the mask seldom has to fight the model."""
    shape, host = program.shape, program.host
    sentences = _length(shape.min_sentences, shape.max_sentences, "sentence")
    characters = _length(shape.min_chars, shape.max_chars, "character")
    if lengths := [*sentences, *_length(shape.min_words, shape.max_words, "word"), *characters]:
        yield f"Answer in {joined(lengths)}."
    if shape.span_of:
        yield "Copy each value word for word from the text." if host and host.json else _SPAN
    if shape.quotes_from:
        yield "Any quote must be word for word."
    if shape.numbers_from:
        yield "Use no number that is not in the text."
    if program.case is str.lower:  # a model that is asked for capitals writes worse, and its text is recased anyway
        yield "Write it all in lower case."
    if shape.only_words and len(shape.only_words) <= _MAX_LISTED:
        yield f"Use only these words: {', '.join(shape.only_words.words)}."
    if host and host.spans:
        yield f"Keep {joined(list(dict.fromkeys(span.text for span in host.spans))[:_MAX_PHRASES])} unchanged."
    if shape.ends_with and shape.ends_with not in asking and not (shape.min_words or shape.min_sentences):
        yield f'End with "{shape.ends_with}"'
    if shape.regex and len(shape.regex) <= _LONGEST_REGEX and shape.regex not in asking:
        yield f"Your answer must match this regular expression: {shape.regex}"
    if schema := schema_text(program):
        yield f"Answer as JSON with this schema: {schema}"
    elif host and host.json:
        yield f"Answer as {'a JSON array' if host.json.schema.given.get('type') == 'array' else 'JSON'}."


def schema_text(program: Program) -> str:
    """Nothing for one that says nothing of the content. The mask sees to its shape, and a model would copy it."""
    text = json.dumps(
        described(program.host and program.host.json and program.host.json.schema.given), ensure_ascii=False
    )
    return text if _CONTENT.search(text) else ""


def recitals(program: Program, hint: str, prompt: str) -> str:
    """An expression for the wording of our ``hint``, but for what the caller's ``prompt`` or constraints have too."""
    own = [prompt, *(text_of(one) for clause in program.given for one in required(clause))]
    own += [program.shape.starts_with or "", program.shape.ends_with or ""]
    if schema := program.host and program.host.json and program.host.json.schema:
        own += [json.dumps(schema.constants), *(f'"{key.decode()}"' for key in schema.named_keys)]
        own += ['"type": "string"'] if b"type" in schema.named_keys else []
    text = "\n".join(own)
    return "|".join(one for word, one in _RECITALS.items() if word in hint and not re.search(one, text, re.IGNORECASE))


def joined(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _length(minimum: int | None, maximum: int | None, unit: str) -> Iterator[str]:
    unit += "s" * ((maximum or minimum) != 1)
    if minimum and maximum:
        yield f"exactly {maximum} {unit}" if minimum == maximum else f"{minimum} to {maximum} {unit}"
    elif minimum or maximum:
        yield f"at least {minimum} {unit}" if minimum else f"at most {maximum} {unit}"


def _named(program: Program, clause: int) -> str:
    """Its first phrase that is not banned. For a pattern, a word that matches, since a stem would be copied."""
    spelled = [program.vocabulary.decode(list(one.tokens)).strip() for one in program.spellings if one.clause == clause]
    phrase = required(program.clauses[clause])[0]
    if type(phrase) is Pattern:
        spelled = [text for text in spelled if text != phrase.text.replace("*", "")] or spelled
    return spelled[0] if spelled else ""
