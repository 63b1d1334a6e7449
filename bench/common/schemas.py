"""Twenty varied JSON schemas, each with a request, a phrase and a ban. A language model wrote them for this project."""

from typing import Any

TEXT, WHOLE, YES = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(*optional: str, **properties: Any) -> dict[str, Any]:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def several(items: Any, minimum: int = 0, maximum: int = 4) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": minimum, "maxItems": maximum}


def text(**keywords: Any) -> dict[str, Any]:
    return TEXT | keywords


_NODE = record("children", title=TEXT, children=several({"$ref": "#/$defs/node"}, maximum=2))
_PAYMENTS = [record(kind={"const": "card"}, note=TEXT), record(kind={"const": "cash"}, change=WHOLE, note=TEXT)]

SCHEMAS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("Describe a steel water bottle for a shop.", "insulated", "great", record(name=TEXT, description=TEXT)),
    ("Invent a person.", "gardening", "John", record(name=TEXT, age=WHOLE | {"minimum": 18, "maximum": 99}, bio=TEXT)),
    ("Review a quiet hotel.", "breakfast", "very", record(stars={"enum": [1, 2, 3, 4, 5]}, review=TEXT, again=YES)),
    ("List things to pack for a hike.", "compass", "water", several(TEXT, 3, 6)),
    ("Give a recipe for soup.", "lentils", "salt", record(title=TEXT, steps=several(TEXT, 2))),
    ("Write a slogan for a bakery.", "sourdough", "best", text(maxLength=80)),
    ("Plan a team meeting.", "budget", "meeting", record(day=text(format="date"), agenda=TEXT)),
    ("Report a login bug.", "password", "error", record(id=text(pattern=r"^[A-Z]{3}-\d{2}$"), summary=TEXT)),
    ("Outline a book on bees.", "honey", "introduction", {"$defs": {"node": _NODE}, "$ref": "#/$defs/node"}),
    ("Record a payment at a café.", "espresso", "coffee", {"anyOf": _PAYMENTS}),
    ("Describe a city.", "harbour", "big", record(city=TEXT, place=record(country=TEXT, known_for=TEXT))),
    ("Order some fruit.", "mango", "apple", several(record(item=TEXT, count=WHOLE | {"minimum": 1}), 1, 3)),
    ("Forecast tomorrow's weather.", "drizzle", "sunny", record(celsius={"type": "number"}, outlook=TEXT)),
    ("Describe a pet.", "whiskers", "dog", record("nickname", name=TEXT, nickname=TEXT, about=TEXT)),
    ("Write a contact card.", "plumber", "Doe", record(job=TEXT, email=text(format="email"))),
    ("Define two words from chess.", "bishop", "game", {"type": "object", "additionalProperties": TEXT}),
    ("Write a to-do item.", "invoice", "task", record(todo=text(minLength=20), due={"type": ["string", "null"]})),
    ("Give a film and its year.", "space", "movie", {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False}),
    ("Write a quiz question.", "Jupiter", "Earth", record(question=TEXT, options=several(TEXT, 3, 3), answer=WHOLE)),
    ("Beschreibe ein Fahrrad.", "Größe", "sehr", record(größe={"enum": ["S", "M", "L"]}, beschreibung=TEXT)),
]
