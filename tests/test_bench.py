"""The benchmarks run, resume and count rightly. No time is asserted."""

import json

import pytest
import sacrebleu

from bench import frontier, replies, run, sweep
from bench.data import commongen
from bench.quality import Quality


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


@pytest.mark.slow
def test_the_frontier_runs(tiny_folder, data):
    flags = ["--model", tiny_folder, "--data", data, "--sets", 1, "--plot", data / "plot.png", "--json", data / "out"]
    frontier.main(list(map(str, flags)))
    assert all(row["coverage %"] == 100 for row in json.loads((data / "out").read_text())["results"][1:])
    assert (data / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_runs(tiny_folder, tmp_path):
    sweep.main(["--model", tiny_folder, "--sets", "1", "--json", str(tmp_path / "out"), "beam", "bans"])
    rows = json.loads((tmp_path / "out").read_text())["results"]
    beams = [row["rows"] for row in rows if row["setting"].startswith("beam")]
    assert beams[0] < beams[-1] and rows[-1]["compile s"] > 0


def test_a_reply_is_timed_against_the_machines_peak(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.long_text._chat", lambda item: item.name)
    monkeypatch.setattr("bench.roofline._TURNS", 1)
    flags = ["--task", "reply", "--model", tiny_folder, "--device", "cpu", "--sets", "1", "--tokens", "5"]
    run.main([*flags, "--json", str(tmp_path / "out")])
    (ours,) = json.loads((tmp_path / "out").read_text())["results"]
    assert 0 < ours["tokens"] <= 5 and " of " in ours["GB/s"] and " of " in ours["GFLOP/s"]


def test_verdicts_on_shuffled_pairs_are_counted_for_the_right_system(tmp_path, capsys):
    for system in ("default", "release", "retry"):
        line = {"prompt": "p", "include": ["default"], "text": system, "finish_reason": "stop", "tokens": 2, "rows": 4}
        (tmp_path / f"{system}.jsonl").write_text((json.dumps(line) + "\n") * 6)
    replies.main(["pairs", str(tmp_path)])
    pairs, order = list(map(json.loads, capsys.readouterr().out.splitlines())), ["retry", "default", "release"]
    assert {pair["A"] for pair in pairs} == set(order)
    with (tmp_path / "verdicts.jsonl").open("w") as file:
        for pair in pairs:
            faults = {side: ["loop"] * (pair[side] == "release") for side in "AB"}
            better = min("AB", key=lambda side: order.index(pair[side]))
            print(json.dumps({"pair": pair["pair"], "better": better, **faults}), file=file)
    replies.main(["report", str(tmp_path)])
    names, _, *rows = ([cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines())
    table = [dict(zip(names, row, strict=True)) for row in rows]
    counts = [(row["our wins"], row["our losses"], row["loop"]) for row in table]
    assert counts == [("", "", "0"), ("6", "0", "6"), ("0", "6", "0")]
