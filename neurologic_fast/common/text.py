"""A file that is read once and kept, so that nothing which happens to it later can reach a result."""

import codecs
import hashlib
import io
import re
import tempfile
import unicodedata
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import chardet

from ..errors import InputError
from . import limits

# With more code pages to choose from, chardet misreads one in 15 short files in Windows-1252.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_OTHER_FORMATS = {b"\xd0\xcf\x11\xe0": "an .xls workbook", b"\x1f\x8b": "compressed", b"PAR1": "Parquet"}
_UNDECODED = re.compile("[\ufffd\0]")
_NOTES = 5  # of one kind


class Line(NamedTuple):
    number: int
    text: str  # composed (NFC), with "\n" for any line end
    fault: str | None = None


class FileChangedError(OSError):
    pass


class TextFile:
    """``workbook`` holds the bytes of an .xlsx file, which has no lines."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._noted = path, defaultdict[str, set[int]](set)
        try:
            self._stamp, data = self._status(), path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        self.digest = hashlib.sha256(data).hexdigest()
        self.workbook, self.encoding = (data if data.startswith(b"PK\x03\x04") else None), "utf-8"
        for kind in (kind for mark, kind in _OTHER_FORMATS.items() if data.startswith(mark)):
            raise InputError(f"{path} is {kind}, not text. Save it as CSV, .xlsx or JSON Lines")
        self._text = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._text.close)
        if not self.workbook:
            self._decode(data, encoding)
        if self.encoding == "cp1252" and not encoding:
            self._note_encoding()

    def _decode(self, data: bytes, encoding: str | None) -> None:
        encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding or self.encoding, "replace")
            self.encoding = codecs.lookup(text.encoding).name
            self._text.writelines(part.encode(errors="replace") for part in iter(lambda: text.read(1 << 16), ""))
        except LookupError as error:
            raise InputError(f"unknown text encoding {encoding!r}") from error
        except UnicodeError as error:
            raise InputError(f"{self.path} is not {encoding} text: {error}. Name another encoding, or none") from error

    def _note_encoding(self) -> None:
        """With the first word that the encoding decides, so that its author can see whether it is garbled."""
        if line := next((line for line in self.lines() if not line.text.isascii()), None):
            word = next(word for word in re.split(r'[ \t\n,;"]', line.text) if not word.isascii())
            self.note(
                line.number,
                f"the file is not Unicode, so it is read as Windows-1252, which gives {word[:40]!r}. If that is "
                "garbled, name the file's encoding, such as cp1251, cp1250 or shift_jis (--encoding, or encoding=)",
            )

    def lines(self) -> Iterator[Line]:
        if self.workbook:
            raise InputError(f"{self.path} is a workbook or an archive, not text")
        at = 0  # several readers may be under way
        for number in range(1, 1 << 62):
            self._text.seek(at)
            data = self._text.readline()
            if not data:
                return
            at, text, fault = at + len(data), data.decode(), None
            if len(text.removesuffix("\n")) > limits.LINE_CHARACTERS:
                text, fault = "\n", f"it is longer than the limit of {limits.LINE_CHARACTERS:,} characters"
            elif bad := _UNDECODED.search(text):
                cause = "a NUL" if bad[0] == "\0" else f"not {self.encoding} text"
                fault = f"character {bad.start() + 1} is {cause}. Remove it, or name the file's encoding"
            # Files that were joined end to end have a byte-order mark at the start of later lines too.
            yield Line(number, unicodedata.normalize("NFC", text.lstrip("\ufeff")), fault)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def note(self, line: int, text: str, kind: str | None = None) -> None:
        """Say once how a doubtful line was read. Notes of one ``kind`` end after a few; one without is said once."""
        lines, maximum = self._noted[kind or text], _NOTES if kind else 1
        if line not in lines and len(lines) < maximum:
            lines.add(line)
            more = " Later lines like it are read the same way." * (len(lines) == _NOTES)
            warnings.warn(f"{self.path}, line {line}: {text}.{more}", stacklevel=2)

    def check_unchanged(self) -> None:
        try:
            if not self._stamp or (stamp := self._status()) == self._stamp:
                return
            with self.path.open("rb") as file:
                same = hashlib.file_digest(file, "sha256").hexdigest() == self.digest
        except OSError:
            same = False
        if not same:
            raise FileChangedError(f"{self.path} was changed or removed while the job ran. Put it back as it was")
        self._stamp = stamp

    def _status(self) -> tuple[int, ...] | None:
        """None for a pipe."""
        status = self.path.stat()
        return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if self.path.is_file() else None
