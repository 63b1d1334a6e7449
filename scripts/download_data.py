"""Download the CommonGen dev data that the benchmarks read, from its pinned public source.

CommonGen is by Lin et al. (2020). These files are from the repository of NeuroLogic decoding (Apache-2.0).
"""

import argparse
import hashlib
import urllib.request
from pathlib import Path

SOURCE = (
    "https://raw.githubusercontent.com/GXimingLu/neurologic_decoding/6694be96188e2abd8a712b5aa900a966024f206c/dataset"
)
FILES = {  # name here: path there, SHA-256
    "commongen.dev.src_alpha.txt": (
        "commongen/commongen.dev.src_alpha.txt",
        "d0a4faeced8af82ad6918ee5b6dc6235c87792403926af5a42b0cbf1fa41bc20",
    ),
    "commongen.dev.tgt.txt": (
        "commongen/commongen.dev.tgt.txt",
        "8e88da53f6ca3ce372ac33bae60c022617ee9a67d841420c330ae2f3fd0895bd",
    ),
    "dev.sets.txt": (
        "clean/commongen.dev.src_alpha.txt",
        "7e9950763e13b4d4fddae2cc1d96fc21d543351f3fe494a3c7adfd597539f365",
    ),
    "dev.constraint.json": (
        "clean/constraint/dev.constraint.json",
        "9e6eb68023f195f8fb639a3ce5f94c135468a4a3a880ba9779f491b5e0fef53c",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder / "commongen"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (path, checksum) in FILES.items():
        target = folder / name
        if target.exists() and hashlib.sha256(target.read_bytes()).hexdigest() == checksum:
            continue
        try:
            with urllib.request.urlopen(f"{SOURCE}/{path}", timeout=60) as response:
                data = response.read()
        except OSError as error:
            raise SystemExit(f"cannot download {SOURCE}/{path}: {error}") from error
        if hashlib.sha256(data).hexdigest() != checksum:
            raise SystemExit(f"{SOURCE}/{path} does not have the expected checksum")
        target.write_bytes(data)
    print(f"The data is in {folder}")


if __name__ == "__main__":
    main()
