"""Text files as people save them, read a line at a time."""

import codecs
import hashlib
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import limits
from .errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"), (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
_NOT_TEXT = {b"PK\x03\x04": "a workbook or an archive", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "compressed"}
_UNDECODED = re.compile("[\udc80-\udcff\ufffd\0]")
_BLOCK = 1 << 16


class Line(NamedTuple):
    number: int
    text: str  # composed (NFC), with "\n" for any line end
    fault: str | None = None


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            self._held = None if path.is_file() else path.read_bytes()  # a pipe can be read only once
            with self._open() as file:
                self.digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            self.encoding = codecs.lookup(encoding).name if encoding else self._detect()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except LookupError as error:
            raise InputError(f"unknown encoding {encoding!r}") from error

    def lines(self) -> Iterator[Line]:
        errors = "replace" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with io.TextIOWrapper(self._open(), self.encoding, errors) as file:
            for number, text in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
                if len(text.removesuffix("\n")) > limits.LINE_CHARACTERS:
                    while text and not text.endswith("\n"):
                        text = file.readline(_BLOCK)
                    yield Line(number, "\n", f"it is longer than the limit of {limits.LINE_CHARACTERS:,} characters")
                    continue
                fault = None
                if bad := _UNDECODED.search(text):
                    fault = f"character {bad.start() + 1} is not {self.encoding} text (see --encoding)"
                # Files that were joined end to end have a byte-order mark at the start of later lines too.
                yield Line(number, unicodedata.normalize("NFC", text.lstrip("\ufeff")), fault)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def _open(self) -> BinaryIO:
        return self.path.open("rb") if self._held is None else io.BytesIO(self._held)

    def _detect(self) -> str:
        with self._open() as file:
            start = file.read(4096)
            for mark, kind in _NOT_TEXT.items():
                if start.startswith(mark):
                    raise InputError(f"{self.path} is {kind}, not text. Save it as CSV or JSON Lines")
            for mark, encoding in _MARKS:
                if start.startswith(mark):
                    return encoding
            even, odd = start[::2].count(0), start[1::2].count(0)
            if max(even, odd) > len(start) // 16:  # the high bytes of delimiters and Latin letters
                return "utf-16-be" if even > odd else "utf-16-le"
            # Windows-1252 all but never forms a UTF-8 sequence, so one such sequence makes the file UTF-8.
            file.seek(0)
            decoder, invalid = codecs.getincrementaldecoder("utf-8")("surrogateescape"), False
            while block := file.read(_BLOCK):
                text = decoder.decode(block)
                if re.search("[^\0-\x7f\udc80-\udcff]", text):
                    return "utf-8"
                invalid = invalid or not text.isascii()
            return "cp1252" if invalid or decoder.getstate()[0] else "utf-8"
