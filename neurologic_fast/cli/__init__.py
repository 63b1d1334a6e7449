"""The neurologic-fast command."""

import sys
import warnings

from ..errors import InputError
from .arguments import parser
from .status import INTERRUPTED, REFUSED


def main(argv: list[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        from .generate import generate  # only now, since it imports torch

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return generate(arguments)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
