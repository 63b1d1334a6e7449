"""Judge a text by the rules of docs/sources.md, with ``re`` and ``decimal``, and none of the decoder's code."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

_LETTER = r"(?:[^\W一-鿿ぁ-ヿ]|[\u0300-\u036f\u0900-\u0963])"
_UNIT = re.compile(
    rf"(?:(?<={_LETTER})['’](?=s(?!{_LETTER})))?{_LETTER}+"
    rf"(?:(?:(?<=\d)[.,](?=\d)|['’](?!s(?!{_LETTER}))){_LETTER}+)*|.",
    re.DOTALL,
)
_NESTED = r"""(?:“|(?<=[\s(])")[^"”]*+["”]"""
_QUOTE = re.compile(
    rf"""(?:“|(?<![0-9])["”])((?:{_NESTED}|(?!(?<=[\s(])")[^"”])*+)(["”]?)|„([^“”"]*)([“”"]?)|«([^»]*)(»?)|「([^」]*)(」?)"""
    r"""|(?<![^\s(\[{*_:—–])['‘](?=[^\W\d_])((?:[^'’]|['’](?=[^\W_]))*+)(['’]?)"""
)


def is_run(text: str, sources: list[str]) -> bool:
    text = " ".join(text.split())
    for source in (" ".join(source.split()) for source in sources if re.search(r"[^\W_]", text)):
        cuts = {0, *(unit.end() for unit in _UNIT.finditer(source))}
        if any(source.startswith(text, cut) and cut + len(text) in cuts for cut in cuts):
            return True
    return False


def invented_quotes(text: str, sources: list[str]) -> Iterator[str]:
    for found in _QUOTE.finditer(text):
        quote, closer = (group.strip() for group in found.groups() if group is not None)
        cases = {quote, quote[:1].upper() + quote[1:], quote[:1].lower() + quote[1:]}
        forms = cases | {re.sub(r"(?<=\S)[,.，。]\Z", "", form) for form in cases}
        if not closer or not any(is_run(form, sources) for form in forms):
            yield quote


def _numbers(text: str) -> list[Decimal | str]:
    """Those that are no plain decimal stay as they are written."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    found = re.findall(r"(?:(?<![^\s(\[$€£])\.)?\d+(?:[.,]\d+)*", text)
    plain = r"([1-9]\d{0,2}(,\d{3})+|[1-9]\d*|0?)(\.\d+)?|0\d"
    return [Decimal(one.replace(",", "")) if re.fullmatch(plain, one) else one for one in found]


def _known(text: str) -> Iterator[Decimal | str]:
    for number in _numbers(text):
        yield number
        if isinstance(number, str) and ("," in number or number.count(".") > 1):
            yield from _known(number.replace("," if "," in number else ".", " "))


def invented_numbers(text: str, sources: list[str], others: Iterable[Decimal] = ()) -> list[Decimal | str]:
    lines, highest = [], 0
    for line in text.split("\n"):
        item = re.match(r"[-#*>( \t]*([1-9]\d*)(\)|\.[ *])", line)
        counts = item and int(item[1]) <= highest + 1
        lines.append(item[2][-1] + line[item.end() :] if item and counts else line)
        highest = max(highest, int(item[1])) if item and counts else highest
    known = set(_known("\n".join(sources)))
    return [number for number in [*_numbers("\n".join(lines)), *others] if number not in known]


def outside(allowed: Iterable[str], text: str) -> list[str]:
    """The parts of ``text`` between the allowed phrases, in which a small letter may be a capital."""
    ways = [
        f"(?<!{_LETTER})" * one[0].isalnum()
        + "".join(r"\s" if c == " " else f"[{c}{c.upper()}]" if c.islower() else re.escape(c) for c in one)
        + f"(?!{_LETTER})" * one[-1].isalnum()
        for one in sorted(allowed, key=len, reverse=True)
    ]
    return re.split("|".join(ways), text) if ways else [text]


def fields(schema: Any, value: Any, rules: Iterable[dict[str, Any]] = ()) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each string and number with each x-constraints that is about it. Of a union, it takes the last branch."""
    if isinstance(schema, dict) and "anyOf" in schema:
        schema = schema | schema["anyOf"][-1]
    schema = schema if isinstance(schema, dict) else {}
    rules = [*rules, *([schema["x-constraints"]] if "x-constraints" in schema else [])]
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(schema.get("properties", {}).get(key, schema.get("additionalProperties")), inner, rules)
    for inner in value if isinstance(value, list) else ():
        yield from fields(schema.get("items"), inner, rules)
    yield from ((one, value) for one in rules if type(value) in (str, int, float))


def broken(request: Mapping[str, Any], whole: str, texts: list[str]) -> list[str]:
    """``texts`` has the ``whole`` text, or in JSON the values of its strings."""
    in_json, numbers, faults = request.get("json_schema") is not None, list[Decimal](), []

    def note(number: str) -> None:
        numbers.append(Decimal(number).copy_abs())

    if in_json:
        json.loads(whole, parse_int=note, parse_float=note)
    for name in ("span_of", "quotes_from", "numbers_from"):
        if (given := request.get(name)) is None:
            continue
        sources = [request["prompt"]] if given is True else [given] if isinstance(given, str) else given
        if name == "span_of":
            kept = all(is_run(text, sources) for text in texts if text or not in_json)
        elif name == "quotes_from":
            kept = not any(True for text in texts for _ in invented_quotes(text, sources))
        else:
            kept = not any(invented_numbers(text, sources, numbers) for text in ["", *texts])
        faults += [] if kept else [name]
    return faults
