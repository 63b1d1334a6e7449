"""What the commands share, and what needs no torch."""

import argparse
import re
import sys
from pathlib import Path

from ...common.text import TextFile


def open_text(path: Path, arguments: argparse.Namespace) -> TextFile:
    return TextFile(path, arguments.encoding)


def bars_only_on_a_terminal() -> None:
    """Those for downloading and loading a model."""
    if not sys.stderr.isatty():
        import transformers

        transformers.logging.disable_progress_bar()


def say(text: str) -> None:
    """Files and models can hold a terminal's control codes."""
    print(re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text), file=sys.stderr)
