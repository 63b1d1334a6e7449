"""The neurologic-fast command."""

import importlib
import io
import sys
import warnings

from ...constraints.formula import BAR_WARNING
from ...errors import InputError
from .arguments import parser
from .common import say
from .status import INTERRUPTED, REFUSED


def main(argv: list[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that cannot show a character should not lose the text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Only now, since torch takes seconds to import.
        command = getattr(importlib.import_module(f".{arguments.command}", __name__), arguments.command)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            warnings.filterwarnings("ignore", BAR_WARNING)  # here a bar is literal only where it was escaped
            return int(command(arguments))
    except InputError as error:
        say(f"error: {error}")
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
