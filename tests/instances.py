"""Seeded random formats and counts, each with a text that keeps it."""

import datetime
import json
import re
import string

from neurologic_fast import AtMost, Regex, WordList
from support import format_judge

WORDS = ["the", "man", "dog", "cat", "catapult", "red", "wine", "café", "Paris", "42", "don't", "東京", "a", "5%"]
CITED = ['"The man,"', "“red wine”", "'don't'", "1,250", "1250.0", "3.50", "\n1.", "Ann's", "Red Wine"]
KEYS = ["name", "age", "x", "tags", "größe", "the dog", "id"]


def prose(rng, longest=8):
    words = [
        word + rng.choice(["", "", "", ",", ".", "!", "..."]) for word in rng.choices(WORDS, k=rng.randint(1, longest))
    ]
    return " ".join(words * rng.choice([1, 1, 1, 4]))


def cited(rng):
    """Prose with quotes and numbers."""
    return " ".join(rng.choice([prose(rng, 2), rng.choice(CITED)]) for _ in range(rng.randint(1, 4)))


def source_of(rng, texts):
    """It has the texts, with other white space, and their quotes and numbers in other forms."""
    parts = [f"{prose(rng, 2)} {one.replace(' ', rng.choice([' ', '  ', chr(10)]))} {prose(rng, 2)}" for one in texts]
    return [*parts, "the man drinks 3.5 or 1250"]


def field_rules(rng, value):
    """x-constraints, most of which the string keeps."""
    offers = {
        "exclude": ["zebra", "ca"],
        "max_words": max(1, len(format_judge.words(value))),
        "min_chars": len(value) // 2,
        "max_chars": len(value) + 1,
        **dict.fromkeys(("span_of", "quotes_from", "numbers_from"), source_of(rng, [value])),
    }
    rules = {name: offers[name] for name in rng.sample(sorted(offers), 2)}
    return {"x-constraints": {} if format_judge.broken(rules, value) else rules}


def number(rng):
    value = rng.choice(
        [rng.randint(-99, 99), round(rng.uniform(-99, 99), rng.randint(1, 3)), 10.0 ** rng.randint(-9, 9)]
    )
    schema = {"type": "integer" if value == int(value) and rng.random() < 0.7 else "number"}
    for name, side in (("minimum", -1), ("maximum", 1)):
        if rng.random() < 0.6:
            margin = rng.choice([0, 0.05, 0.25, 1, 90])
            bound = round(value + side * margin, 9)
            schema["exclusive" + name.title() if margin and rng.random() < 0.4 else name] = bound
    if isinstance(value, int) and value and rng.random() < 0.2:
        schema["multipleOf"] = abs(value)
    return schema, value


def text(rng):
    value = rng.choice([prose(rng, 4), "", 'a "b"\\ \n/', "😀"])
    day = datetime.date(2024, 2, 29) + datetime.timedelta(rng.choice([0, rng.randrange(-9999, 9999)]))
    code = "".join(rng.choices(string.ascii_uppercase, k=3)) + f"-{rng.randrange(100):02}"
    schema, value = rng.choice(
        [
            ({}, value),
            (field_rules(rng, value), value),
            (field_rules(rng, other := cited(rng)), other),
            ({"minLength": max(0, len(value) - rng.randint(0, 2)), "maxLength": len(value) + rng.randint(0, 2)}, value),
            ({"enum": [value, value + " too", "other"]}, value),
            ({"format": "date"}, day.isoformat()),
            ({"format": "date-time"}, f"{day}T23:59:{rng.randrange(60):02}Z"),
            ({"format": "email"}, "ann.lee@example.com"),
            ({"pattern": rng.choice([r"^[A-Z]{3}-\d{2}$", r"^(?!-)[A-Z]+-\d+$"])}, code),
        ]
    )
    return {"type": "string"} | schema, value


def instance(rng, depth=2):
    """A schema, and a value that it allows."""
    kind = rng.choice(
        ["number", "number", "text", "text", "other", *["object", "array", "map", "either"] * bool(depth)]
    )
    if kind in ("number", "text"):
        return number(rng) if kind == "number" else text(rng)
    if kind == "other":
        return rng.choice(
            [
                ({"type": "boolean"}, False),
                ({"type": ["null", "string"]}, None),
                ({"const": [1, "a"]}, [1, "a"]),
                ({}, {"k": [1.5]}),
            ]
        )
    parts = {key: instance(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 3))}
    schema, value = next(iter(parts.values()))
    if kind == "object":
        written = {key: value for key, (_, value) in parts.items() if rng.random() < 0.8}
        required = [key for key in written if rng.random() < 0.7]
        return {
            "type": "object",
            "properties": {key: part[0] for key, part in parts.items()},
            "required": required,
        }, written
    if kind == "map":
        return {"type": "object", "additionalProperties": schema, "minProperties": len(parts)}, dict.fromkeys(
            parts, value
        )
    if kind == "either":
        return {"anyOf": [{"type": "null"}, schema]}, value
    if rng.random() < 0.3:
        values = rng.sample([*WORDS, *range(9)], rng.randint(0, 5))
        return {"type": "array", "uniqueItems": True, "minItems": len(values) // 2}, values
    n = rng.choice([0, 1, 2, 12])
    return {"type": "array", "items": schema, "minItems": rng.randint(0, n), "maxItems": n + rng.randint(0, 1)}, [
        value
    ] * n


def regex(rng):
    parts = [
        (r"-?\d+(\.\d{1,3})?", str(round(rng.uniform(-99, 99), 2))),
        (r"\w+\b", rng.choice(["dog", "café", "कम", "x_1"])),
        (r"(?i:red|wine){,2}", rng.choice(["", "Red", "wineRED"])),
        (r"[^\n]{2,}", prose(rng, 4) + "."),
        (r"a{2}+(?!a)", "aa"),
    ]
    some, glue = rng.choices(parts, k=rng.randint(1, 3)), rng.choice([" ", "\n", ", "])
    return glue.join(expression for expression, _ in some) + r"\Z", glue.join(text for _, text in some)


GRAMMAR = """start: term (/ ?[-+] ?/ term)*
term: /-?[0-9]+(\\.[0-9]+)?/ | "(" start ")" | "say[" /[^\\]]+/ "]"
"""


def expression(rng, depth=2):
    terms = [lambda: str(round(rng.uniform(-50, 50), 1)), lambda: f"say[{prose(rng, 3)}]"]
    terms += [lambda: f"({expression(rng, depth - 1)})"] * bool(depth)
    return rng.choice([" + ", "+"]).join(rng.choice(terms)() for _ in range(rng.randint(1, 3)))


def case(rng):
    """A request without required phrases, and a text that keeps it."""
    kind, request = rng.choice(["json", "json", "json", "regex", "grammar", "prose", "prose"]), {}
    if kind == "json":
        request["json_schema"], value = instance(rng)
        separators = rng.choice([(", ", ": "), (",", ":")])
        whole = json.dumps(value, ensure_ascii=rng.random() < 0.3, separators=separators)
    elif kind == "regex":
        request["regex"], whole = regex(rng)
    elif kind == "grammar":
        request["grammar"], whole = GRAMMAR, expression(rng)
    else:
        whole = rng.choice([prose, cited])(rng)
    texts = (
        list(format_judge.strings(json.loads(whole, object_pairs_hook=lambda pairs: [v for _, v in pairs])))
        if kind == "json"
        else [whole]
    )
    words, sentences = (sum(len(unit(one)) for one in texts) for unit in (format_judge.words, format_judge.sentences))
    offers = [
        {"exclude": ["cat", "ca", "red wine"]},
        {"exclude": [Regex(r"t\b"), "do"]},
        {"include": [AtMost(sum(len(re.findall(r"(?i)\bdog\b", one)) for one in texts), ["dog"])]},
        {"min_words": words, "max_words": max(1, words)},
        {"min_sentences": sentences, "max_sentences": max(1, sentences)},
        {"only_words": WordList([word for one in texts for word in one.split()] + ["a"])},
        {"starts_with": whole.split(" ")[0] or None, "ends_with": whole.split(" ")[-1] or None},
    ]
    offers += [{name: source_of(rng, texts)} for name in ("span_of", "quotes_from")]
    offers += [
        {"numbers_from": source_of(rng, [*texts, re.sub(r"[,\[\]]", " ", whole)]) if "e-" not in whole else None},
        {"min_chars": sum(map(len, texts)), "max_chars": max(1, sum(map(len, texts)))},
        {"exclude": ["wine", "42", "t"], "allow": ["red wine", "don't", "42!"]},
    ]
    for offer in rng.sample(offers, rng.randint(kind == "prose", 2)):
        both = {name: value for name, value in (request | offer).items() if value is not None}
        if not format_judge.broken(both, whole):
            request |= offer
    request = {name: value for name, value in request.items() if value is not None}
    return request or {"exclude": ["zebra"]}, whole
