"""What the commands share, and what needs no torch."""

import argparse
import sys
from pathlib import Path

from ..textfile import TextFile


def open_text(path: Path, arguments: argparse.Namespace) -> TextFile:
    file = TextFile(path, arguments.encoding)
    if file.encoding == "cp1252" and not arguments.encoding:
        say(f"note: {path} is not Unicode, so it is read as Windows-1252. --encoding names another")
    return file


def say(text: str) -> None:
    print(text, file=sys.stderr)
