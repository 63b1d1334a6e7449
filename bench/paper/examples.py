"""Each task's data, as requests and references."""

import csv
import json
import random
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from neurologic_fast import Glossary

from ..data import commongen, folder, lines

FEW_SHOT = 42  # 0.1% of E2E's training set
TRANSLATE = "translate English to German: "
# Values that no sentence would hold as they stand in the table.
_WORDINGS = {
    ("familyFriendly", "yes"): ["family friendly", "family-friendly", "kid friendly"],
    ("familyFriendly", "no"): ["not family friendly", "not family-friendly", "not kid friendly"],
    ("priceRange", "moderate"): ["moderate", "moderately"],
    ("food", "Fast food"): ["fast food"],
}


class Example(NamedTuple):
    name: str
    prompt: str
    include: list[list[str]]
    references: list[str]


def concept_prompt(concepts: str) -> str:
    return f"{concepts} ="


def commongen_zero_shot(data: Path) -> list[Example]:
    return [Example(item.name, "", item.include, item.references) for item in commongen(data)]


def commongen_tuned(data: Path) -> list[Example]:
    sets = lines(folder(data, "commongen") / "dev.sets.txt")
    return [e._replace(prompt=concept_prompt(s)) for e, s in zip(commongen_zero_shot(data), sets, strict=True)]


def commongen_training(data: Path) -> list[tuple[str, str]]:
    root = folder(data, "commongen")
    prompts = map(concept_prompt, lines(root / "commongen.train.src_alpha.txt"))
    return list(zip(prompts, lines(root / "commongen.train.tgt.txt"), strict=True))


def terminology(data: Path) -> list[Example]:
    """From a folder, the 414 sentences. A file has a source, terms parted by ";" and a reference, between tabs."""
    if data.is_file():
        rows = [line.split("\t") for line in lines(data)]
        if bad := [number for number, row in enumerate(rows, 1) if len(row) != 3]:
            raise SystemExit(f"{data}, line {bad[0]}: expected a source, terms and a reference, parted by tabs")
        return [
            Example(f"line-{number}", source, [[term] for term in terms.split(";")], [target])
            for number, (source, terms, target) in enumerate(rows, 1)
        ]
    root = folder(data, "terminology")
    files = (lines(root / f"iate.414.{end}") for end in ("terminology.tsv.en", "json", "terminology.tsv.de"))
    return [
        Example(f"wmt-{index}", source, json.loads(terms), [target])
        for index, (source, terms, target) in enumerate(zip(*files, strict=True))
    ]


def e2e(data: Path, file: str = "testset_w_refs.csv") -> list[Example]:
    references = defaultdict(list)
    for row in csv.DictReader(line + "\n" for line in lines(folder(data, "e2e") / file)):
        references[row["mr"]].append(" ".join(row["ref"].split()))
    examples = []
    for index, (table, texts) in enumerate(references.items()):
        cells = re.findall(r"(\w[\w ]*)\[(.*?)\]", table)
        clauses = dict.fromkeys(tuple(_WORDINGS.get(cell, [cell[1]])) for cell in cells)  # "high" can stand twice
        prompt = " | ".join(f"{name}: {value}" for name, value in cells) + " ="
        examples.append(Example(f"table-{index}", prompt, list(map(list, clauses)), texts))
    return examples


def e2e_training(data: Path, seed: int = 0) -> list[tuple[str, str]]:
    """Drawn from the dev set, so that the test set stays unseen."""
    pairs = [(example.prompt, text) for example in e2e(data, "devset.csv") for text in example.references]
    return random.Random(seed).sample(pairs, min(FEW_SHOT, len(pairs)))


def questions(data: Path) -> list[Example]:
    """The clause of auxiliaries, which is last in the file, comes first here."""
    sets = map(json.loads, lines(folder(data, "questions") / "constraints.jsonl"))
    return [Example(f"question-{index}", "", [*clauses[-1:], *clauses[:-1]], []) for index, clauses in enumerate(sets)]


def stories(data: Path) -> list[Example]:
    """From a ROCStories CSV file; from a folder, CommonGen's references stand in, and nothing follows them."""
    if data.is_dir():
        return [Example(item.name, item.references[0], [], []) for item in commongen(data)]
    rows = csv.DictReader((line.removeprefix("\ufeff") for line in lines(data)), restval="")
    names = [f"sentence{n}" for n in range(1, 6)]
    if missing := [name for name in names if name not in (rows.fieldnames or ())]:
        raise SystemExit(f"{data} is not a ROCStories file: it has no column {missing[0]}")
    return [
        Example(f"story-{index}", row[names[0]], [], [" ".join(row[name] for name in names[1:])])
        for index, row in enumerate(rows)
    ]


def with_endings(example: Example) -> Example:
    """Its phrases, as the targets of a glossary under ``inflect=True``."""
    targets = [Glossary({"term": clause}).terms("term", inflect=True)[0].targets for clause in example.include]
    return example._replace(include=targets)  # type: ignore[arg-type]
