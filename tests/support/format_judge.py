"""Judge a text by the rules of docs/formats.md, with ``re`` and ``jsonschema``, and none of the decoder's code."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema

from . import judge, source_judge

_ABBREVIATIONS = r"(?<![^\W_])(?<!\.)(?:mr|mrs|ms|dr|prof|st|vs|e\.g|i\.e|u\.[sk]|p\.(?:p\.)?s|[ap]\.m|[b-hj-z])\."
_SPANS = re.compile(r"\{\{\w+\}\}|\{\w*\}|%(?:\d\$)?[sd]|</?\w+(?: [^<>]*)?>|https?://\S*[\w/]")


def words(text: str) -> list[str]:
    return [run for run in text.split() if any(map(str.isalnum, run))]


def sentences(text: str) -> list[str]:
    text = re.sub(_ABBREVIATIONS, "x", text, flags=re.IGNORECASE)
    return [part for part in re.split(r"[.!?…][\"'”’»)\]*_]*\s|[。！？]", text) if words(part)]


def keeps_spans(source: str, text: str) -> bool:
    """Each once, with tags nested, and with the unnumbered placeholders in their order."""
    found, wanted, open_ = _SPANS.findall(text), _SPANS.findall(source), list[str]()
    for tag in (span for span in found if span[0] == "<"):
        name = re.split("[ >]", tag.lstrip("</"))[0]
        if tag[1] == "/" and open_[-1:] != [name]:
            return False
        open_ = open_[:-1] if tag[1] == "/" else open_ + [name] * (f"</{name}>" in wanted)
    orders = [[span for span in spans if span in ("%s", "%d", "{}")] for spans in (found, wanted)]
    return Counter(found) == Counter(wanted) and orders[0] == orders[1]


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for part in value if isinstance(value, list) else ():
        yield from strings(part)


def occurrences(phrase: Any, texts: list[str], before: str, ban: bool = False) -> int:
    if type(phrase).__name__ == "Regex":
        return sum(len(re.findall(f"(?:{phrase.text})()", text)) for text in texts)
    return sum(judge.count([phrase], text, before, ban=ban) for text in texts)


def _caseless(word: str) -> str:
    return re.sub("[‘’‚‛ʼ´‹›]", "'", word.casefold().replace("ı", "i"))


def _is_listed(word: str, listed: set[str]) -> bool:
    """Beside a Han character, another word may begin without a space. U+02BC is an apostrophe, and no letter."""

    def whole(part: str) -> bool:
        return _caseless(re.sub(r"^[\W_]+|[\W_]+$", "", part.replace("\u02bc", "'"))) in listed

    cuts, starts = [one.start() for one in re.finditer("(?<=[一-鿿])|(?=[一-鿿])", word)], [0]
    for end in [*cuts, len(word)]:
        starts += [end] * any(whole(word[start:end]) for start in starts)
    return starts[-1] == len(word)


def _keeps_field(request: Mapping[str, Any], rules: dict[str, Any], value: Any) -> bool:
    own = {"prompt": request.get("prompt"), "allow": request.get("allow", ())} | rules
    if isinstance(value, str):
        return not broken(own, value)
    return "numbers_from" not in source_judge.broken(own | {"json_schema": {}}, json.dumps(value), [])


def broken(request: Mapping[str, Any], text: str, before: str = "") -> list[str]:
    """The names of the fields of ``request`` that ``text`` does not keep."""
    texts, keys, faults = [text], list[str](), []
    if (schema := request.get("json_schema")) is not None:
        try:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        except (ValueError, jsonschema.ValidationError):
            return ["json_schema"]
        objects: list[list[str]] = []
        json.loads(text, object_pairs_hook=lambda pairs: objects.append([key for key, _ in pairs]))
        if any(len(set(one)) < len(one) for one in objects):
            return ["json_schema"]
        if not all(_keeps_field(request, *pair) for pair in source_judge.fields(schema, json.loads(text))):
            return ["json_schema"]
        keys = [key for one in objects for key in one if json.dumps(key) not in json.dumps(schema)]  # the model's own
        texts, before = list(strings(json.loads(text, object_pairs_hook=lambda pairs: [v for _, v in pairs]))), ""

    def holds(clause: Any) -> bool:
        kind = type(clause).__name__
        if kind == "Not":
            return not occurrences(clause.phrase, texts, before)
        if kind in ("AtLeast", "AtMost"):
            n = sum(occurrences(phrase, texts, before, ban=kind == "AtMost") for phrase in clause)
            return n >= clause.n if kind == "AtLeast" else n <= clause.n
        return any(map(holds, clause)) if isinstance(clause, list) else occurrences(clause, texts, before) > 0

    counts = {unit.__name__: sum(len(unit(one)) for one in texts) for unit in (words, sentences)}
    counts["chars"] = sum(map(len, texts))
    outside = [part for one in texts for part in source_judge.outside(request.get("allow", ()), one)]
    listed = {_caseless(word) for word in getattr(request.get("only_words"), "words", ())}

    def is_written(ban: Any) -> bool:
        lifted = occurrences(ban, list(request.get("allow", ())), "", ban=True)
        return bool(occurrences(ban, (outside if lifted else texts) + keys, before, ban=True))

    tests = {
        "include": lambda clauses: all(map(holds, clauses)),
        "clauses": lambda clauses: all(map(holds, clauses)),
        "exclude": lambda bans: not any(map(is_written, bans)),
        "regex": lambda expression: re.fullmatch(expression, text),
        "starts_with": text.startswith,
        "ends_with": text.endswith,
        "only_words": lambda _: all(
            _is_listed(word, listed) for one in texts for word in words(unicodedata.normalize("NFC", one))
        ),
        "keep": lambda _: keeps_spans(request["prompt"], " ".join(texts)),
    }
    faults += source_judge.broken(request, text, texts)
    for name, value in request.items():
        bound, _, unit = name.partition("_")
        if unit in counts and bound in ("min", "max"):
            faults += [name] * (counts[unit] < value if bound == "min" else counts[unit] > value)
        elif name in tests and not tests[name](value):
            faults.append(name)
    return faults
