"""IFEval's rules (Zhou et al. 2023) as constraints, made from each rule's given arguments."""

import re
from typing import Any

from neurologic_fast import AtLeast, AtMost, Regex

Request = dict[str, Any]
_ANSWERS = ("yes", "no", "maybe")


def _count(relation: str, n: int, wanted: Any, limited: Regex) -> Request:
    """``wanted`` matches less than the checker counts, and ``limited`` more."""
    return {"include": [AtLeast(n, [wanted]) if relation == "at least" else AtMost(n - 1, [limited])]}


def _exactly(n: int, wanted: str, limited: str) -> Request:
    return {"include": [AtLeast(n, [Regex(wanted)])] * (n > 0) + [AtMost(n, [Regex(limited)])]}


def _at_least(n: int, expression: str) -> Request:
    return {"include": [AtLeast(n, [Regex(expression)])]}


def _anywhere(text: str) -> Regex:
    return Regex(f"(?i:{re.escape(text)})")


def _paragraphs(n: int, nth: int, word: str) -> str:
    lines = r"\w[^\n]*(?:\n[^\s][^\n]*)*"
    first = f"(?:{re.escape(word.capitalize())}|{re.escape(word)})[ ,]"
    return '"?' + r"\n\n".join(f"{first} ?{lines}" if at == nth else lines for at in range(1, n + 1))


def rule(kind: str, given: dict[str, Any]) -> Request | None:
    """None for a language, which no constraint can ask for, and for a letter that the checker would replace."""
    match kind.partition(":")[2], given:
        case "existence", {"keywords": words}:
            return {"include": list(words)}
        case "frequency", {"relation": relation, "keyword": word, "frequency": n}:
            return _count(relation, n, word, _anywhere(word.strip()))
        case "forbidden_words", {"forbidden_words": words}:
            return {"exclude": list(words)}
        case "letter_frequency", {"let_relation": relation, "letter": letter, "let_frequency": n} if letter.isalpha():
            return _count(relation, n, _anywhere(letter), _anywhere(letter))
        case "number_sentences", {"relation": relation, "num_sentences": n}:
            return {"min_sentences": n} if relation == "at least" else {"max_sentences": n - 1}
        case "number_words", {"relation": "at least", "num_words": n}:
            return {"min_words": n}
        case "number_words", {"num_words": n}:  # to the checker, "don't" is two
            return {"max_words": n - 1, "include": [AtMost(n - 1, [Regex(r"\w+")])]}
        case "number_paragraphs", {"num_paragraphs": n}:
            return _exactly(n - 1, r"\n\*\*\*\n+\w", r"\*\*\*")
        case "nth_paragraph_first_word", {"num_paragraphs": n, "nth_paragraph": nth, "first_word": word}:
            return {"regex": _paragraphs(n, nth, word)}
        case "number_placeholders", {"num_placeholders": n}:
            return _at_least(n, r"\[\w[^\n\[\]]*\]")
        case "postscript", {"postscript_marker": marker}:
            return _at_least(1, rf"(?i:\n{re.escape(marker)})\.?:? \w")
        case "number_bullet_lists", {"num_bullets": n}:
            return _exactly(n, r"(?m:^[*-] \S)", r"(?m:^[ \t]*(?:\*[^*]|-))")
        case "constrained_response", _:
            return {"include": [Regex(rf"My answer is (?:{'|'.join(_ANSWERS)})\.")]}
        case "number_highlighted_sections", {"num_highlights": n}:
            return _at_least(n, r"\*\w[^\n*]*\*")
        case "multiple_sections", {"section_spliter": name, "num_sections": n}:
            return _at_least(n, rf"{re.escape(name)} \d")
        case "json_format", _:
            return {"json_schema": {"type": "object"}}
        case "title", _:
            return _at_least(1, r"<<\w[^\n<>]*>>")
        case "two_responses", _:
            return _exactly(1, r'(?<=[.!?"])\n+\*{6}\n+\w', r"\*{6}")
        case "repeat_prompt", {"prompt_to_repeat": text}:
            return {"starts_with": text.strip() + "\n\n"}
        case "end_checker", {"end_phrase": text}:
            return {"ends_with": text.strip()}
        case "quotation", _:
            return {"starts_with": '"', "ends_with": '"'}
        case "capital_word_frequency", {"capital_relation": relation, "capital_frequency": n}:
            return _count(relation, n, Regex(r"(?<!\S)[A-Z]{2,}(?=[\s,!?])"), Regex(r"\b[A-Z][A-Z\d]*\b"))
        case "english_capital", _:
            return {"exclude": [Regex("[a-z]")], "case": str.upper}
        case "english_lowercase", _:
            return {"exclude": [Regex("[A-Z]")], "case": str.lower}
        case "no_comma", _:
            return {"exclude": [","]}
    return None


def request(kinds: list[str], arguments: list[dict[str, Any]]) -> Request | None:
    """All the rules of a prompt. Quotation marks go outside another start or end."""
    whole: Request = {}
    for kind, given in sorted(zip(kinds, arguments, strict=True), key=lambda pair: "quotation" in pair[0]):
        if (own := rule(kind, given)) is None:
            return None
        for name, value in own.items():
            if name in whole and name in ("include", "exclude", "starts_with", "ends_with"):
                value = value + whole[name] if name == "starts_with" else whole[name] + value
            whole[name] = value
    case = whole.pop("case", str)
    return whole | {name: case(whole[name]) for name in ("starts_with", "ends_with") if name in whole}
