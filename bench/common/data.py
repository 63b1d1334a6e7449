"""The requests that the benchmarks run."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

PROMPT = "The man"
REQUESTS = Path(__file__).parents[1] / "requests"


class Item(NamedTuple):
    name: str
    include: list[list[str]]
    references: list[str]


BUILT_IN = [
    Item("kite", [["kite", "kites"], ["fly", "flies", "flew", "flying"], ["beach"]], []),
    Item("bread", [["bread"], ["bake", "bakes", "baked", "baking"], ["oven"], ["morning"]], []),
    Item("ferry", [["ferry"], ["miss", "missed"], ["rain", "raining"]], []),
    Item("violin", [["violin"], ["repair", "repairs", "repaired"], ["old workshop"]], []),
]


def folder(data: Path, name: str) -> Path:
    """``data`` may be the folder of all data sets, or this one's."""
    return data / name if (data / name).is_dir() else data


def lines(path: Path) -> list[str]:
    if not path.is_file():
        raise SystemExit(f"{path} is missing. docs/benchmarks.md says where to get the data")
    return path.read_text(encoding="utf-8").splitlines()


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines(path)]


def commongen(data: Path, split: str = "dev") -> list[Item]:
    """The sets of a split, each with its concepts' inflections and all its references."""
    root = folder(data, "commongen")
    references = defaultdict(list)
    for concepts, sentence in zip(
        lines(root / f"commongen.{split}.src_alpha.txt"), lines(root / f"commongen.{split}.tgt.txt"), strict=True
    ):
        references[frozenset(concepts.split())].append(sentence)
    sets = zip(lines(root / f"{split}.sets.txt"), lines(root / f"{split}.constraint.json"), strict=True)
    return [
        Item(f"{split}-{index}", json.loads(forms), references[frozenset(concepts.split())])
        for index, (concepts, forms) in enumerate(sets)
    ]
