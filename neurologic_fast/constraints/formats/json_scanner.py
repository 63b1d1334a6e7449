"""Where in its structure JSON is that is being written. It takes the text to be valid so far, but for a last lexeme."""

import decimal
import json
import re
from typing import NamedTuple

from ..interface import BREAK

SPELLINGS = 5  # of a number: as it is written, without exponent and last zeros, and then with more and more zeros
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?(\d+))?")
_ESCAPE = re.compile(rb"\\(?:[^u]|u[dD][89abAB]\w\w\\u\w{4}|u(?![dD][89abAB])\w{4})", re.DOTALL)
_LONGEST_ESCAPE, _LONGEST_EXPONENT = 12, 3


class Scan(NamedTuple):
    place: "JsonPlace"
    text: bytes  # what has been finished, in the chosen spelling. The place holds a lexeme that has not.
    values: bytes  # what the values of strings have gained, with BREAK at the end of each
    keys: list[bytes]  # those that it has finished
    closed: tuple[int, bytes] | None  # where in ``text`` the last value has ended, and the brackets still to close


class JsonPlace(NamedTuple):
    frames: tuple[frozenset[bytes] | None, ...] = ()  # for each open array None, and for each open object its keys
    key: bool = False  # the string that is open, or that comes next, is a key
    inside: bool = False  # a string
    held: bytes = b""  # as much of an escape or a number as is written
    name: bytes = b""  # as much of a key as is written
    size: int = 0  # the bytes written of the string or number

    @property
    def in_value(self) -> bool:
        return self.inside and not self.key and not self.held

    @property
    def in_number(self) -> bool:
        return bool(self.held) and not self.inside

    def read(self, data: bytes, spelling: int = 0) -> Scan | None:
        """None if a lexeme is malformed, or a key comes twice."""
        frames, key, inside, held, name, size = self
        if self.in_value and b'"' not in data and b"\\" not in data:
            return Scan(JsonPlace(frames, key, inside, held, name, size + len(data)), data, data, [], None)
        text, values, keys, closed = b"", b"", [], None
        for byte in (data[at : at + 1] for at in range(len(data))):
            size += 1
            if held and not inside and byte not in b"0123456789+-.eE":
                if (number := spelled_number(held, spelling)) is None:
                    return None
                text, held = text + number, b""
                closed = len(text), frames
            if held or (byte == b"\\" if inside else byte in b"-0123456789"):
                size, held = size if held or inside else 1, held + byte
                if not inside or not (_ESCAPE.fullmatch(held) or len(held) >= _LONGEST_ESCAPE):
                    continue
                try:
                    char = json.loads(b'"%s"' % held)
                    content = char.encode()
                except ValueError:
                    return None
                text += json.dumps(char, ensure_ascii=False)[1:-1].encode() if spelling else held
                held = b""
            else:
                text, content = text + byte, byte if inside and byte != b'"' else b""
            if content:
                name, values = (name + content, values) if key else (name, values + content)
            elif byte == b'"' and not inside:
                inside, size = True, 0
            elif byte == b'"' and key:
                if frames[-1] is None or name in frames[-1]:
                    return None
                keys.append(name)
                frames, inside, name = (*frames[:-1], frames[-1] | {name}), False, b""
            elif byte == b'"':
                inside, values, closed = False, values + BREAK, (len(text), frames)
            elif byte in b"{[":
                frames, key = (*frames, frozenset() if byte == b"{" else None), byte == b"{"
            elif byte in b"}]":
                frames, key = frames[:-1], False
                closed = len(text), frames
            elif byte in b",:":
                closed = (len(text) - 1, frames) if byte == b"," else closed
                key = byte == b"," and bool(frames) and frames[-1] is not None
        place = JsonPlace(frames, key, inside, held, name, size)
        return Scan(place, text, values, keys, closed and (closed[0], brackets_of(closed[1])))


def spelled_number(number: bytes, spelling: int) -> bytes | None:
    """A grammar has only some of the ways to write a value: 7.20 and not 7.2, or 0.001 and not 1e-3."""
    if not (found := _NUMBER.fullmatch(number)):
        return None
    if not spelling or len(found[1] or b"") > _LONGEST_EXPONENT:
        return number
    whole, _, fraction = format(decimal.Decimal(number.decode()), "f").partition(".")
    fraction = fraction.rstrip("0") + "0" * (spelling - 1)
    return f"{whole}.{fraction}".rstrip(".").encode() if whole != "-0" or fraction.strip("0") else b"0"


def may_be_number(start: bytes) -> bool:
    return bool(_NUMBER.fullmatch(start) or _NUMBER.fullmatch(start + b"0"))


def brackets_of(frames: tuple[frozenset[bytes] | None, ...]) -> bytes:
    return b"".join(b"]" if frame is None else b"}" for frame in reversed(frames))


def escaped(data: bytes) -> bytes:
    """As a string of JSON holds it. It may end inside a character."""
    text = data.decode(errors="surrogateescape")
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogateescape")
