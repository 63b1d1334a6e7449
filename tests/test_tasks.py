"""The paper's tasks and the other benchmarks that read data, on tiny samples of our own."""

import hashlib
import io
import json
import math
import tarfile
from pathlib import Path

import pytest
from samples import traces
from transformers import AutoModelForCausalLM

from bench import download, finetune, forest, qa, tasks
from bench.judge import covered, rescore
from bench.paper import examples, metrics, rules
from bench.paper.settings import TASKS, methods
from bench.synthetic import tiny_model
from neurologic_fast.api.decoder import session_of
from neurologic_fast.constraints.matching import BatchMatcher
from scripts import train_verifier

HOTPOT = {
    "question_text": "Who sits on the wall?",
    "answers_objects": [{"spans": ["the cat"]}],
    "contexts": [{"paragraph_text": "The cat sits on the old wall.", "is_supporting": True}],
}
FILES = {
    "commongen/dev.sets.txt": "dog ball\ncat wall",
    "commongen/dev.constraint.json": '[["dog"], ["ball"]]\n[["cat", "cats"], ["wall"]]\n',
    "commongen/commongen.dev.src_alpha.txt": "ball dog\ncat wall\n",
    "commongen/commongen.dev.tgt.txt": "A dog catches a ball.\nThe cat sits on the wall.\n",
    "commongen/commongen.train.src_alpha.txt": "man wine\nriver park\n",
    "commongen/commongen.train.tgt.txt": "a man and red wine\nthe river in the park\n",
    "terminology/iate.414.terminology.tsv.en": "the street\nover the river\n",
    "terminology/iate.414.terminology.tsv.de": "die straße\nüber den Fluss\n",
    "terminology/iate.414.json": '[["straße"]]\n[["über"], ["Fluss"]]\n',
    "questions/constraints.jsonl": '[["dog"], ["ball"], ["park"], ["is", "do"]]\n[["cat"], ["wine"], ["is", "do"]]\n',
    "e2e/devset.csv": 'mr,ref\n"name[cat], near[river]",the cat near the river\n',
    "e2e/testset_w_refs.csv": 'mr,ref\n"name[dog], near[old wall]","the dog,\nnear the old wall"\n'
    "name[ha],ha\nname[ha],ho ha\n",
    "stories.csv": "\ufeffsentence1,sentence2,sentence3,sentence4,sentence5\na dog.,it runs.,it sits.,ha.,ho.\n",
    "qa/hotpotqa.dev_subsampled.jsonl": "\n".join(json.dumps(HOTPOT | {"question_id": f"h{n}"}) for n in range(4)),
    "qa/strategyqa.dev.json": json.dumps(
        [{"qid": f"s{n}", "question": "Is a dog a pet?", "facts": ["a dog"], "answer": True} for n in range(4)]
    ),
}


@pytest.fixture
def data(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path


def saved(kind, bpe, folder):
    tiny_model(kind, len(bpe), max_position_embeddings=160).save_pretrained(folder)
    bpe.save_pretrained(folder)
    return str(folder)


def run(task, data, model, *more, source=None):
    flags = ["--data", source or data, "--model", model, "--num-beams", 2, "--lookahead-steps", 2, "--openers", 2]
    tasks.main(list(map(str, [task, *flags, "--device", "cpu", "--json", data / "out", *more])))
    return json.loads((data / "out").read_text())


@pytest.mark.parametrize(  # one task for each kind of model is enough for CI
    "task",
    [pytest.param(task, marks=[pytest.mark.slow] * (task not in ("commongen", "translation"))) for task in TASKS],
)
def test_each_task_runs_with_all_its_methods(task, data, bpe, tiny_folder):
    report = run(task, data, saved("marian", bpe, data / "model") if task == "translation" else tiny_folder)
    rows = {row["method"]: row for row in report["results"]}
    assert tuple(rows) == TASKS[task].methods and len(report["outputs"]) == 2
    assert rows["greedy"]["rows"] > rows[TASKS[task].baseline]["rows"] < rows["wide"]["rows"]
    assert ("BLEU" in rows["plain"]) == (task not in ("questions", "stories"))
    if task != "stories":
        coverage = {name: row[TASKS[task].coverage] for name, row in rows.items()}
        assert coverage.pop("plain") != "100.0" and set(coverage.values()) == {"100.0"}
    if task == "questions":
        assert {row["rule kept"] for name, row in rows.items() if name != "plain"} == {"100.0"}


@pytest.mark.slow
def test_a_task_resumes_on_workers_and_reads_rocstories(data, tiny_folder):
    flags = "--resume", data / "log", "--threads", 1, "--methods", "sample", "beam"
    first = run("commongen", data, tiny_folder, *flags, "--size", 1)
    kept = (data / "log").read_text()
    whole = run("commongen", data, tiny_folder, *flags, "--workers", 2)
    assert (data / "log").read_text().startswith(kept) and len((data / "log").read_text().splitlines()) == 4
    assert whole["outputs"][:1] == first["outputs"]
    run("commongen", data, tiny_folder, *flags, "--size", 1, "--num-beams", 3)  # other options are measured anew
    assert len((data / "log").read_text().splitlines()) == 6
    with pytest.raises(SystemExit, match="not a file of measurements"):
        run("commongen", data, tiny_folder, "--resume", data / "commongen/dev.sets.txt")
    assert (data / "commongen/dev.sets.txt").read_text() == FILES["commongen/dev.sets.txt"]
    assert "BLEU" in run("stories", data, tiny_folder, "--methods", "top-k", source=data / "stories.csv")["results"][0]
    with pytest.raises(SystemExit, match="no column sentence1"):
        examples.stories(data / "e2e/devset.csv")


@pytest.mark.parametrize("name", ["cbs", "gbs", "dba"])
def test_each_baseline_selects_by_its_rule(tiny, name):
    method = methods(TASKS["commongen"]._replace(beams=5 if name == "dba" else 2))[name]
    session_of(tiny).engine.stepper.search_class, steps = method.rule, []
    request = {"prompt": "the", "include": ["dog", "cat", "red wine"]}
    out, seen = traces(tiny, request, method.options | {"max_new_tokens": 9})
    for _, candidates, rank, _, columns in seen:
        match, banks = candidates.match, {}
        for column in rank[0].argsort(descending=True, stable=True).tolist():
            if candidates.valid[0, column] and not candidates.ends[0, column]:
                state = str((match.state.met[0, column], match.state.progress[0, column]))
                banks.setdefault(state if name == "cbs" else int(match.need[0, column]), []).append(column)
        steps.append((banks, {column for column in columns[0].tolist() if column >= 0}))

    assert out.satisfied and max(len(banks) for banks, _ in steps) > 3
    for banks, kept in steps:
        if name != "dba":
            assert kept == {column for bank in banks.values() for column in bank[:2]}
        elif len(banks) >= 3:
            sizes = [len(kept & set(banks[need])) for need in sorted(banks)]
            assert sum(sizes) <= 5 and min(sizes[:2]) >= 1 and max(sizes) <= 3


def test_the_auxiliary_comes_first_or_second(tiny):
    include, kept = [["on", "in"], ["dog"], ["cat"], ["red"]], {}
    for matcher in (BatchMatcher, rules.AuxiliaryEarly):
        session_of(tiny).engine.stepper.matcher_class = matcher
        outs = tiny.generate_batch(
            [{"prompt": p, "include": include} for p in ("a", "the", "old", "man", "ha")], num_beams=2
        )
        kept[matcher] = [metrics.auxiliary_early(include, out.text) for out in outs]
    assert all(kept[rules.AuxiliaryEarly]) and not all(kept[BatchMatcher])


def test_the_metrics(data):
    items = examples.e2e(data)
    assert items[0][1:] == ("name: dog | near: old wall =", [["dog"], ["old wall"]], ["the dog, near the old wall"])
    records = [{"text": t, "logprob": -3.0, "tokens": n} for t, n in [("The dog near old walls", 4), ("ha", 2)]]
    values = {name: value[0] for name, value in metrics.measure(TASKS["e2e"], items, records).items()}
    precision, recall = 4 / 5, 4 / 6
    first = (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision)
    assert (values["coverage"], values["perplexity"]) == pytest.approx((200 / 3, math.e))
    assert values["ROUGE-L"] == pytest.approx(50 * (first + 1)) and values["CIDEr"] > 0
    assert metrics.distinct(["a b a b", "A b!"], 2) == 50
    assert qa.exact_match(" The U.S.", "us") and not qa.exact_match("us two", "us")


@pytest.mark.parametrize("task", ["commongen", "e2e"])
def test_fine_tuning_learns_the_target(task, data, tiny, tiny_folder):
    flags = ["--data", data, "--model", tiny_folder, "--output", data / "tuned", "--steps", 30, "--device", "cpu"]
    finetune.main([task, *map(str, flags)])
    prompt, text = finetune.RECIPES[task][0](data)[0]
    ids = tiny.tokenizer([prompt, " " + text])["input_ids"]
    assert rescore(AutoModelForCausalLM.from_pretrained(data / "tuned"), *ids) > rescore(tiny.model, *ids) + 1


def test_the_qa_benchmark_keeps_its_training_questions_apart(data, bpe, tiny_folder):
    qa.main(["--data", str(data), "--write-triples", str(data / "triples")])
    bare = saved("gpt2", bpe, data / "bare")
    train_verifier.main([str(data / "triples"), "--model", bare, "--output", str(data / "verifier"), "--steps", "1"])
    flags = ["--data", data, "--model", tiny_folder, "--verifier", data / "verifier", "--resume", data / "log"]
    qa.main(list(map(str, [*flags, "--json", data / "out", "--every", 0, 8])))
    trained = {json.loads(line)["name"] for line in (data / "triples").read_text().splitlines()}
    tested = {json.loads(line)["item"] for line in (data / "log").read_text().splitlines()}
    assert len(trained) == len(tested) == 4 and not trained & tested
    rows = json.loads((data / "out").read_text())["results"]
    assert len(rows) == 8 and {"exact match", "vs beam", "added time %"} <= set(rows[-1])


def test_each_term_of_the_translation_dev_set_is_in_its_reference(data):
    items = examples.terminology(Path(tasks.__file__).with_name("translation_dev.tsv"))
    assert len(items) == 60 and all(all(covered(item.include, *item.references)) for item in items)
    with pytest.raises(SystemExit, match="line 1: expected a source"):
        examples.terminology(data / "stories.csv")


def test_the_forest_benchmark_runs(tmp_path):
    forest.main(["--clauses", "1", "6", "--plot", str(tmp_path / "plot.png"), "--json", str(tmp_path / "out")])
    rows = json.loads((tmp_path / "out").read_text())["results"]
    assert float(rows[-1]["sentences"]) > 1e15 and "lattice, exhaustive" in {row["search"] for row in rows}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_downloads_are_checked(tmp_path, monkeypatch, capsys):
    """The host is a folder."""
    (tmp_path / "o/whole/archive").mkdir(parents=True)
    with tarfile.open(tmp_path / "o/whole/archive/c.tar.gz", "w:gz") as archive:
        for name, content in {"x/other": b"other", "x/deep/any": b"one"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    single = tmp_path / "o/single/raw/c/file"
    single.parent.mkdir(parents=True)
    single.write_bytes(b"changed")
    one, two = (hashlib.sha256(content).hexdigest() for content in (b"one", b"two"))
    sources = [
        {"repository": "o/single", "path": "file", "files": {"b/2": two}},
        {"repository": "o/whole", "files": {"a/1": one}},
    ]
    (tmp_path / "sources").write_text(json.dumps([source | {"commit": "c", "credit": ""} for source in sources]))
    monkeypatch.setattr(download, "SOURCES", tmp_path / "sources")
    out, flags = tmp_path / "data", [str(tmp_path / "data"), "--host", tmp_path.as_uri()]
    assert download.main(flags) == 1 and "checksum of 2" in capsys.readouterr().err
    assert [path.read_bytes() for path in out.glob("*/*")] == [b"one"]
    single.write_bytes(b"two")
    (tmp_path / "o/whole/archive/c.tar.gz").unlink()  # what is there is not fetched again
    assert download.main(flags) == 0 and (out / "b/2").read_bytes() == b"two"
    (out / "a/1").write_bytes(b"edited")
    assert download.main(flags) == 1 and (out / "a/1").read_bytes() == b"edited"
