"""Download the benchmarks' data from the pinned commits in sources.json, and check every file's SHA-256."""

import argparse
import hashlib
import http.client
import json
import sys
import tarfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parents[1] / "common" / "sources.json"
_LARGEST = 1 << 24  # no wanted file comes near it, so larger members of an archive are passed over


def contents(source: dict[str, Any], host: str) -> Iterator[bytes]:
    """The one file that the source names; or else every file of the commit, since a checksum identifies ours."""
    tail = "raw/{commit}/{path}" if "path" in source else "archive/{commit}.tar.gz"
    with urllib.request.urlopen(f"{host}/{source['repository']}/{tail.format(**source)}", timeout=60) as response:
        if "path" in source:
            yield response.read()
            return
        with tarfile.open(fileobj=response, mode="r|gz") as archive:
            for member in archive:
                if member.isfile() and member.size <= _LARGEST and (file := archive.extractfile(member)):
                    yield file.read()


def fetch(source: dict[str, Any], folder: Path, host: str) -> None:
    missing = {}
    for name, digest in source["files"].items():
        if not (folder / name).exists():
            missing[digest] = folder / name
        elif hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
            raise ValueError(f"{folder / name} is there, but its checksum differs. Move it away to download it again")
    for content in contents(source, host) if missing else ():
        if path := missing.pop(hashlib.sha256(content).hexdigest(), None):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(path.name + ".part")
            partial.write_bytes(content)
            partial.replace(path)
        if not missing:
            break
    if missing:
        raise ValueError(
            f"nothing that it sent has the checksum of {', '.join(path.name for path in missing.values())}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="files that are there already are checked and kept")
    parser.add_argument("--host", default="https://github.com", help="or a mirror with the same paths")


def run(arguments: argparse.Namespace) -> None:
    failed = False
    for source in json.loads(SOURCES.read_text(encoding="utf-8")):
        try:
            fetch(source, arguments.folder, arguments.host.rstrip("/"))
            print(f"{', '.join(source['files'])}: {source['credit']}")
        except (OSError, ValueError, EOFError, tarfile.TarError, http.client.HTTPException) as error:
            print(f"error: {source['repository']}: {error}", file=sys.stderr)
            failed = True
    if failed:
        raise SystemExit(1)
