"""Bans that leave a text only one case."""

import string
from collections.abc import Callable, Sequence

from .banlist import Bans


def only_case(bans: Sequence[Bans]) -> Callable[[str], str] | None:
    """``str.lower`` if every capital is banned wherever it stands, and ``str.upper`` if every small letter is."""
    bans = [own for own in bans if own.on_host or not own.normalization.ignore_case]

    def all_banned(letters: str) -> bool:
        return all(any(own.find(f"0{c}0", False) or own.find_on_host(f"0{c}0", False) for own in bans) for c in letters)

    capitals, small = all_banned(string.ascii_uppercase), all_banned(string.ascii_lowercase)
    return None if capitals == small else str.lower if capitals else str.upper
