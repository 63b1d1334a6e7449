"""A bar for work that may take seconds."""

from typing import Any

from tqdm import tqdm


def progress_bar(what: str, total: int, unit: str) -> Any:
    """Only on a terminal, and only once the work has taken half a second."""
    return tqdm(desc=what, total=total, unit=unit, unit_scale=True, delay=0.5, leave=False, disable=None)
