"""The C++ kernels of kernels/native. Installing the package builds them here, as a module for each instruction set."""

import functools
import importlib.util
import os
from typing import Any

_ADVICE = "Install a C++17 compiler with OpenMP and Python's headers, and then install neurologic-fast again"


def instruction_sets() -> list[str]:
    """Those that this processor runs, the best first."""
    return importlib.import_module(".portable", __name__).instruction_sets().split()


@functools.cache
def _loaded() -> tuple[Any, str | None]:
    try:
        usable = instruction_sets()
        built = (name for name in usable if importlib.util.find_spec(f".{name}", __name__))
        name = os.environ.get("NEUROLOGIC_INSTRUCTION_SET") or next(built, usable[0])
        if name not in usable:
            return None, f"NEUROLOGIC_INSTRUCTION_SET is {name!r}, but this processor runs only {', '.join(usable)}"
        return importlib.import_module(f".{name}", __name__), None
    except ModuleNotFoundError:
        return None, f"they were not built when the package was installed. {_ADVICE}"
    except (ImportError, AttributeError, ValueError) as error:
        return None, f"they do not load: {error}. {_ADVICE}"


def kernels() -> Any:
    """The best module, or None."""
    return _loaded()[0]


def fault() -> str | None:
    """Why there is none."""
    return _loaded()[1]
