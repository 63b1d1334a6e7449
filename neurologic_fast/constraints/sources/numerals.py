"""The numbers in digits that a source has, and the ways to write each."""

import bisect
import functools
import re
from collections.abc import Iterator, Sequence

NUMBER = re.compile(r"(?:(?<![^\s(\[$€£])\.)?\d+(?:[.,]\d+)*")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL = re.compile(r"\d+\.\d+")
_PLAIN = re.compile(r"(0|[1-9]\d*)(\.\d+)?")
_SUGGESTED = 12


class Numerals:
    def __init__(self, texts: Sequence[str]) -> None:
        found = {number for text in texts for number in NUMBER.findall(text)}
        self.values = {value for number in found for value in _values(number)}
        self.is_ascii = all(map(str.isascii, found))
        self._spellings = sorted({spelling for value in self.values for spelling in _spellings(value)})

    def has(self, number: str) -> bool:
        return value_of(number) in self.values

    @functools.cached_property
    def plain_numbers(self) -> list[str]:
        """Those that JSON can write, the shortest first."""
        return sorted(filter(_PLAIN.fullmatch, self.values), key=lambda value: (len(value), value))

    def rests(self, start: str) -> list[str]:
        """Some texts that make one of its numbers of ``start``, which has ASCII digits."""
        low = bisect.bisect_left(self._spellings, start)
        high = bisect.bisect_left(self._spellings, start + "~", low)
        some = self._spellings[low : high : max(1, (high - low) // _SUGGESTED)]
        return sorted((spelling[len(start) :] for spelling in some), key=len)


def value_of(number: str) -> str:
    """It is the same for 1,250 and 1250.0, for .5 and 0.50, and for 05 and 5."""
    number = number if number.isascii() else re.sub(r"\d", lambda digit: str(int(digit[0])), number)
    number = "0" + number if number.startswith(".") else number
    number = number.replace(",", "") if _GROUPED.fullmatch(number) else number
    number = number.rstrip("0").removesuffix(".") if _DECIMAL.fullmatch(number) else number
    return number.removeprefix("0") if len(number) == 2 and number.isdecimal() else number


def _values(number: str) -> Iterator[str]:
    """A source's 3,4,5 or 01.03.2024 is several numbers too."""
    yield (value := value_of(number))
    if "," in value or value.count(".") > 1:
        for part in value.split("," if "," in value else "."):
            yield from _values(part)


def _spellings(value: str) -> Iterator[str]:
    """But for those with more zeros after the point."""
    yield value
    whole, point, fraction = value.partition(".")
    if len(value) == 1:
        yield "0" + value
    if len(whole) > 3 and whole.isdecimal() and whole[0] != "0" and (fraction.isdecimal() or not point):
        first = len(whole) % 3 or 3
        yield ",".join([whole[:first], *re.findall("...", whole[first:])]) + point + fraction
