"""The benchmarks run, resume and count rightly. No time is asserted."""

import hashlib
import io
import json
import re
import tarfile
from unittest import mock

import pytest
import sacrebleu

from bench import run
from bench.common.data import Item, commongen
from bench.common.quality import Quality
from bench.tasks import download, replies
from bench.tasks.commongen import requests_for


@pytest.fixture
def data(tmp_path):
    files = {
        "dev.sets.txt": "dog ball\ncat wall",
        "dev.constraint.json": '[["dog"], ["ball"]]\n[["cat", "cats"], ["wall"]]\n',
        "commongen.dev.src_alpha.txt": "ball dog\ndog ball\ncat wall\n",
        "commongen.dev.tgt.txt": "The man throws a dog a ball.\nA dog has a ball.\nThe man sees a cat on the wall.\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_run_reports_profiles_and_resumes(tiny_folder, data, capsys):
    flags = ["--model", tiny_folder, "--data", data, "--num-beams", 2, "--resume", data / "log", "--json", data / "out"]
    run.main([*map(str, flags), "--sets", "1", "--profile", str(data / "trace")])
    first = (data / "log").read_text()
    (data / "log").write_text(first + '{"system": "half')
    run.main(list(map(str, flags)))
    assert (data / "log").read_text().startswith(first) and len((data / "log").read_text().splitlines()) == 4
    report = json.loads((data / "out").read_text())
    plain, ours = report["results"]
    assert (plain["x plain"], ours["coverage %"]) == (1, 100) and {"p95 s", "rows", "BLEU-4", "peak MiB"} <= set(ours)
    assert "torch" in report["setting"] and "neurologic/forward" in (data / "trace").read_text()
    assert "% of time" in capsys.readouterr().out


def test_bleu_is_sacrebleus_and_intervals_are_paired(data):
    items = commongen(data)
    records = [{"text": " throws a dog the ball.", "score": -1.0}, {"text": " sees a cat on a wall.", "score": -9.0}]
    references = [[item.references[0] for item in items], [items[0].references[1], None]]
    expected = sacrebleu.corpus_bleu(["The man" + record["text"] for record in records], references).score
    worse = [record | {"score": record["score"] - 1} for record in records]
    summary = Quality(items).summary(records, worse)
    assert summary["BLEU-4"] == pytest.approx(expected) and summary["score vs reference"] == "+1.0 [1.0, 1.0]"


def test_a_reply_is_timed_against_the_machines_peak(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.tasks.reply._chat", lambda item: item.name)
    monkeypatch.setattr("bench.peers.roofline._TURNS", 1)
    flags = ["--task", "reply", "--model", tiny_folder, "--device", "cpu", "--sets", "1", "--tokens", "5"]
    run.main([*flags, "--json", str(tmp_path / "out")])
    (ours,) = json.loads((tmp_path / "out").read_text())["results"]
    assert 0 < ours["tokens"] <= 5 and " of " in ours["GB/s"] and " of " in ours["GFLOP/s"]


def test_the_forest_benchmark_runs(tmp_path):
    flags = ["--task", "forest", "--clauses", "1", "6"]
    run.main([*flags, "--plot", str(tmp_path / "plot.png"), "--json", str(tmp_path / "out")])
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
    out, flags = tmp_path / "data", ["--task", "download", str(tmp_path / "data"), "--host", tmp_path.as_uri()]
    with pytest.raises(SystemExit, match="1"):
        run.main(flags)
    assert "checksum of 2" in capsys.readouterr().err
    assert [path.read_bytes() for path in out.glob("*/*")] == [b"one"]
    single.write_bytes(b"two")
    (tmp_path / "o/whole/archive/c.tar.gz").unlink()  # what is there is not fetched again
    run.main(flags)
    assert (out / "b/2").read_bytes() == b"two"
    (out / "a/1").write_bytes(b"edited")
    with pytest.raises(SystemExit, match="1"):
        run.main(flags)
    assert (out / "a/1").read_bytes() == b"edited"


@pytest.mark.parametrize("task", run.TASKS)
def test_each_task_lists_its_flags(task, capsys):
    with pytest.raises(SystemExit, match="0"):
        run.main(["--task", task, "--help"])
    assert capsys.readouterr().out.count("\n  -") > 2


def test_replies_resume_and_blind_verdicts_are_counted_for_the_right_writer(tmp_path, monkeypatch, capsys):
    def writer(text, forced):
        return lambda _, requests: [
            {"text": f"{text} {' '.join(one['include'])}", "forced": one["include"][:forced], "tries": 1}
            for one in requests
        ]

    def printed(*flags):
        run.main(["--task", "replies", flags[0], str(tmp_path), *flags[1:]])
        return capsys.readouterr().out

    monkeypatch.setattr("bench.tasks.replies._WRITERS", {"default": writer("good", 1), "retry": writer("bad", 0)})
    monkeypatch.setattr("bench.tasks.replies.Decoder", mock.MagicMock())
    replies.Decoder.from_pretrained().profile().__enter__().rows = 8
    assert printed("write", "--sets", "5", "--seconds", "0").startswith("6 replies")
    assert printed("write", "--sets", "5").startswith("0 replies")
    _, *texts = map(json.loads, printed("rate").splitlines())
    assert len(texts) == 10 and all(set(one) == {"id", "prompt", "include", "text"} for one in texts)
    verdicts = [{"id": one["id"], "fit": "good" in one["text"], "misplaced": one["include"][:1]} for one in texts]
    (tmp_path / "verdicts.jsonl").write_text("\n".join(map(json.dumps, verdicts)))
    report = " ".join(printed("report").split())
    assert "default | 5 | 100 | 100 | 100 |" in report and "retry | 5 | 100 | 0 | 100 |" in report
    assert "phrases | 5 of 5 | 0 of 11 |" in report


def test_a_concept_in_an_opener_counts_as_met():
    item = Item("", [["Owl", "owl", "owls"], ["boy"], ["fly"]], [])
    owl, plain, boy = requests_for(item, ["owl", "owls"])
    assert (owl["openers"], owl["include"]) == (["The owl", "An owl", "The owls"], [["boy"], ["fly"]])
    assert (boy["openers"], boy["include"]) == (["The boy", "A boy"], [["owl", "owls"], ["fly"]])
    assert len(plain["openers"]) == 13 and len(plain["include"]) == 3


def test_commongen_resumes_under_the_authors_banned_tokens(data, monkeypatch, capsys):
    monkeypatch.setattr("bench.tasks.commongen._BANNED", [" the", " a"])
    (data / "init_beam.py").write_text("character = ['dog']")
    flags = ["--task", "commongen", "--data", str(data), "--model", "distilbert/distilgpt2", "--option", "num_beams=2"]
    run.main([*flags, "--resume", str(data / "log"), "--sets", "1"])
    first = (data / "log").read_text()
    run.main([*flags, "--resume", str(data / "log"), "--against", str(data / "log")])
    texts = [json.loads(line)["text"] for line in (data / "log").read_text().splitlines()]
    assert (data / "log").read_text().startswith(first) and len(texts) == 2
    assert {"the", "a"}.isdisjoint(" ".join(texts).split())
    assert re.search(r"2, all .* 100\.0 .*\n. difference .* \+0\.0", capsys.readouterr().out)
