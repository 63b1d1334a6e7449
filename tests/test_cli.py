"""The command line, and jobs that fail in every way without losing anything."""

import contextlib
import json
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from neurologic_fast import Decoder
from neurologic_fast.engine.stepper import Stepper
from neurologic_fast.integrations.cli import main
from neurologic_fast.integrations.jobs.output import Output
from support.judge import has
from support.synthetic import WORDS, tiny_model

RELEASED = Path(__file__).parent / "released"
SEARCH = ["--num-beams", "2", "--max-new-tokens", "10"]


@pytest.fixture
def run(tiny_folder, capsys):
    def run(*flags):
        status = main(["generate", "--model", tiny_folder, *SEARCH, *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def write_requests(path, n):
    rng = random.Random(0)
    requests = [
        {"id": f"r{i}", "prompt": " ".join(rng.choices(WORDS, k=rng.randint(1, 9))), "include": [rng.choice(WORDS)]}
        for i in range(n)
    ]
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return requests


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def job(tmp_path):
    write_requests(tmp_path / "in.jsonl", 70)
    return "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"


def command(tiny_folder, *flags):
    return [sys.executable, "-m", "neurologic_fast", "generate", "--model", tiny_folder, *SEARCH, *map(str, flags)]


def test_one_prompt(run, tiny):
    flags = (
        "--prompt",
        "the man",
        "--include",
        "dog|cat",
        "--exclude",
        "dog",
        "--lookahead",
        "none",
        "--preset",
        "paper",
    )
    expected = tiny.generate(
        "the man", [["dog", "cat"]], "dog", num_beams=2, max_new_tokens=10, preset="paper", lookahead=None
    )
    status, text, note = run(*flags)
    assert (status, text) == (0, expected.text + "\n") and "--max-new-tokens" in note
    assert json.loads(run(*flags, "--json")[1])["logprob"] == expected.logprob
    status, _, errors = run("--prompt", "a", "--include", "old stone wall", "--max-new-tokens", 1)
    assert status == 1 and "old stone wall" in errors


def test_explain_shows_candidates_rollouts_and_matches(run):
    flags = "--prompt", "a", "--include", "red wine", "--clause", "ho|!zebra", "--preset", "paper"
    _, text, report = run(*flags, "--explain")
    assert text == run(*flags)[1]
    at = text.index("red wine") + 1
    assert f"Clause 1: met by 'red wine' at character {at}" in report and "negated phrase is absent" in report
    assert "Step 10:" in report and "best of its group" in report and "the beam filled in round" in report
    assert re.search(r"^ +\.\.\.['\"]", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "a", "--include", "red wine", "--exclude", "wine"], "'red wine' holds the banned 'wine'"),
        (["--prompt", "a", "--model", "./no/such/folder"], "cannot load the model './no/such/folder'"),
        (["--prompt", "a", "--num-beams", "5000"], "the limit is 1,024"),
        (["--prompt", "a " * 200], "context of 128"),
        (["--prompt", "a", "--max-memory", "1K"], "max_memory"),
        (["--prompt", "a", "--device", "abacus"], "device 'abacus'"),
        (["--prompt", "a", "--chat"], "no chat template"),
        (["--prompt", "a", "--glossary", "nothing.csv"], "cannot read nothing.csv"),
        (["--prompt", "a", "--output", "x"], "--output needs --input"),
        (["--input", "x"], "--input needs --output"),
        ([], "give --prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_without_a_traceback(run, flags, message):
    status, out, errors = run(*flags)
    assert (status, out) == (2, "") and errors.startswith("error: ") and message in errors


def test_an_unknown_flag_is_named(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("--prompt", "a", "--num-beam", "3")
    assert "unrecognized arguments: --num-beam" in capsys.readouterr().err


def test_remote_code_runs_only_on_request(run, tiny_folder, tmp_path):
    config = json.loads(Path(tiny_folder, "config.json").read_text())
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    status, _, errors = run("--prompt", "a", "--model", tmp_path)
    assert status == 2 and "trust_remote_code" in errors and not (tmp_path / "ran").exists()
    run("--prompt", "a", "--model", tmp_path, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_a_job_with_a_glossary_a_ban_list_and_bad_lines(run, bpe, tmp_path):
    model = tiny_model("llama", len(bpe))
    model.get_input_embeddings().weight.data[bpe.convert_tokens_to_ids("~")] = torch.nan
    model.save_pretrained(tmp_path / "model")
    bpe.save_pretrained(tmp_path / "model")
    rows = ["id,prompt,include,exclude", "ok,the old cat,ho,", "clash,a,red wine,wine", "nan,a ~ a,,", "ban,a,pets,"]
    (tmp_path / "in.csv").write_text("\n".join([*rows, "long,a," + "ha " * 40 + ",", "last,a,dog,~"]))
    (tmp_path / "terms.csv").write_text("source,target\ncat,café\n", encoding="utf-8")
    (tmp_path / "bans.txt").write_text("pets\n")
    files = [
        "--glossary",
        tmp_path / "terms.csv",
        "--exclude-file",
        tmp_path / "bans.txt",
        "--model",
        tmp_path / "model",
    ]
    status, _, summary = run("--input", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl", *files)
    ok, clash, nan, ban, long, last = read(tmp_path / "out.jsonl")
    assert (
        " ".join(ok) == "id text logprob satisfied unmet finish_reason matches token_logprobs strategy forced terms"
        and ok["terms"] == [{"source": "cat", "targets": ["café"], "occurrences": 1}]
        and has("café", ok["text"])
        and has("ho", ok["text"])
    )
    assert list(clash) == ["id", "error"] and clash["error"].startswith("line 3: the constraints contradict")
    assert "NaN" in nan["error"] and "banned 'pets'" in ban["error"]
    assert (long["satisfied"], long["unmet"], last["satisfied"]) == (False, [[("ha " * 40).strip()]], True)
    assert status == 1 and "2 satisfied, 1 unsatisfied, 3 failed" in summary


@pytest.mark.parametrize("flags", [[], ["--do-sample"]], ids=str)
def test_a_job_resumes_after_a_half_written_line(run, job, flags):
    assert run(*job, *flags)[0] == 0
    whole = job[3].read_bytes()
    assert [record["id"] for record in read(job[3])] == [f"r{i}" for i in range(70)]
    for size in (5, len(whole) // 2, len(whole) - 1, len(whole)):
        job[3].write_bytes(whole[:size])
        assert run(*job, *flags)[0] == 0
        assert job[3].read_bytes() == whole


@pytest.mark.parametrize("name", ["plain", "sampled"])
def test_a_job_that_989ee05_left_half_done_resumes_under_its_settings(tmp_path, name):
    """tests/released/README.md says how that commit wrote these files."""
    shutil.copytree(RELEASED / "jobs", tmp_path, dirs_exist_ok=True)
    output, expected = tmp_path / f"{name}.jsonl", read(tmp_path / f"{name}.whole.jsonl")
    finished = output.read_bytes().rpartition(b"\n")[0]
    flags = ["--model", "distilbert/distilgpt2", "--input", str(tmp_path / "in.jsonl"), "--output", str(output)]
    assert main(["generate", *flags, "--max-new-tokens", "8", *["--do-sample"] * (name == "sampled")]) == 0
    assert output.read_bytes().startswith(finished) and 0 < finished.count(b"\n") < len(expected) - 2
    assert [(one["id"], one["text"]) for one in read(output)] == [(one["id"], one["text"]) for one in expected]


def test_a_job_that_43d1ff0_left_half_done_resumes_under_auto(tmp_path):
    shutil.copytree(RELEASED / "jobs", tmp_path, dirs_exist_ok=True)
    output = tmp_path / "auto.jsonl"
    finished = output.read_bytes().rpartition(b"\n")[0]
    flags = ["--model", "distilbert/distilgpt2", "--input", str(tmp_path / "in.jsonl"), "--output", str(output)]
    assert main(["generate", *flags, "--max-new-tokens", "8"]) == 0
    assert output.read_bytes().startswith(finished) and [one["id"] for one in read(output)] == list("abcdef")
    assert {one["strategy"] for one in read(output)[2:]} <= {"keywords", "one_pass", "plain"}


@pytest.mark.parametrize("change", ["overwrite", "truncate", "remove"])
def test_a_job_whose_input_changes_stops_and_resumes(run, job, monkeypatch, change):
    run(*job)
    whole, source, append = job[3].read_bytes(), job[1].read_bytes(), Output.append

    def then_change(self, records):
        append(self, records)
        job[1].write_bytes(source.replace(b"r6", b"x6") if change == "overwrite" else source[:99])
        if change == "remove":
            job[1].unlink()

    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", then_change)
        status, _, errors = run(*job, "--overwrite")
    assert status == 3 and "changed or removed" in errors and whole.startswith(job[3].read_bytes())
    job[1].write_bytes(source)
    assert run(*job)[0] == 0 and job[3].read_bytes() == whole


def test_a_lines_options_count_and_other_fields_are_named_without_their_escapes(run, job):
    line = {"prompt": "a", "include": ["dog", "cat"], "ordered": True, "stop": "cat", "language": "en"}
    job[1].write_text(json.dumps(line | {"include_words": "ho", "\x1b[2Jnote": 1}))
    status, _, errors = run(*job)
    text = read(job[3])[0]["text"]
    assert status == 0 and text.endswith("cat") and has("dog", text)
    assert all(name in errors for name in ("include_words", "language", "\\x1b[2Jnote")) and "\x1b" not in errors


def test_another_jobs_output_is_never_mixed_in_or_overwritten(run, job):
    def refused(*flags):
        before = job[3].read_bytes()
        status, _, errors = run(*job, *flags)
        assert status == 2 and job[3].read_bytes() == before
        return errors

    job[3].write_text("my notes")
    assert "no readable out.jsonl.job" in refused()
    assert "cannot load the model" in refused("--overwrite", "--model", "./no/such/folder")
    assert run(*job, "--overwrite")[0] == 0
    assert "another num_beams" in refused("--num-beams", 3)
    assert "another exclude" in refused("--exclude", "zebra")
    assert "would overwrite" in refused("--input", job[3], "--overwrite")
    with contextlib.closing(Output(job[3], {}, overwrite=True)):
        assert "another job is writing" in refused()
    job[3].write_bytes(job[3].read_bytes().replace(b'"r3"', b'"r4"'))
    assert "line 4: this is not the result of request 4" in refused()
    write_requests(job[1], 71)
    assert "another input" in refused()


@pytest.mark.slow
def test_a_full_disk_stops_the_job_and_it_resumes(run, job, tiny_folder):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    full = subprocess.run(command(tiny_folder, *job), preexec_fn=small_disk, capture_output=True, text=True)
    assert full.returncode == 3 and "File too large" in full.stderr and "Traceback" not in full.stderr
    assert job[3].stat().st_size == 3000 and run(*job)[0] == 0
    resumed = job[3].read_bytes()
    assert run(*job, "--overwrite")[0] == 0 and job[3].read_bytes() == resumed


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_shrinks_the_batch(run, job, monkeypatch, error):
    write_requests(job[1], 24)
    with job[1].open("a") as file:
        print(json.dumps({"prompt": "a " * 99, "include": "dog"}), file=file)
    run(*job)
    expected, step, sizes = read(job[3]), Stepper.step, []

    def cramped(self, tables, *others):
        tasks = [task for table in tables for task in table.tasks]
        sizes.append(len(tasks))
        if len(tasks) > 3 or any(len(task.prompt) > 90 for task in tasks):
            raise error
        return step(self, tables, *others)

    monkeypatch.setattr(Stepper, "step", cramped)
    assert run(*job, "--overwrite")[0] == 1
    *records, last = read(job[3])
    assert [record["text"] for record in records] == [record["text"] for record in expected[:-1]]
    assert "ran out of memory" in last["error"] and sizes[0] == 8 and 3 in sizes


def test_a_progress_bar_shows_on_a_terminal_only(run, job, monkeypatch):
    assert "%|" not in run(*job)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/70" in run(*job, "--overwrite")[2]


def wait_for_lines(process, path, n):
    deadline = time.monotonic() + 300
    while not path.exists() or path.read_bytes().count(b"\n") < n:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_a_job_killed_twice_ends_like_an_unbroken_one(run, job, tiny_folder):
    write_requests(job[1], 200)
    rng = random.Random(0)
    for lines in (1, 65):
        with subprocess.Popen(command(tiny_folder, *job)) as process:
            wait_for_lines(process, job[3], lines)
            time.sleep(rng.random() / 10)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert "came from an earlier run" in run(*job)[2]
    broken = [(record["id"], record["text"]) for record in read(job[3])]
    run(*job, "--overwrite")
    assert len(broken) == 200 and broken == [(record["id"], record["text"]) for record in read(job[3])]


def test_a_job_equals_solo_runs(run, job, tiny_folder):
    requests, decoder = write_requests(job[1], 12), Decoder.from_pretrained(tiny_folder)
    run(*job)
    solo = [decoder.generate(r["prompt"], r["include"], num_beams=2, max_new_tokens=10).text for r in requests]
    assert [record["text"] for record in read(job[3])] == solo


def test_text_appears_as_it_is_written_on_a_terminal(run, monkeypatch):
    flags = "--prompt", "the", "--opener", "old", "--exclude", "cat", "--num-beams", "1", "--min-new-tokens", "10"
    expected, shown = run(*flags), []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "flush", lambda: shown.append(True))
    assert run(*flags) == expected and len(shown) > 5


def test_sources_in_flags_and_in_a_request_file(run, tmp_path):
    source, requests, output = tmp_path / "source.txt", tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("red wine\nand 12 cats")
    status, out, _ = run("--prompt", "the man", "--span-of", source, "--min-chars", 8, "--json")
    (place,) = json.loads(out)["matches"]
    assert status == 0 and json.loads(out)["text"].split() == source.read_text()[slice(*place)].split()
    assert run("--prompt", "a", "--include", "red wine", "--exclude", "red", "--allow", "red wine")[0] == 0
    status, _, error = run("--prompt", "the man", "--quotes-from", tmp_path / "mistyped.txt")
    assert status == 2 and "cannot read" in error

    requests.write_text('prompt,span of\ndog,\ndog,[1] cat\ndog,"[""man""]"\npark,TRUE\n')
    assert run("--input", requests, "--output", output, "--span-of", "--prefix", "the old ")[0] == 0
    texts = [json.loads(line)["text"].strip() for line in output.read_text().splitlines()]
    assert all(text and text in own for text, own in zip(texts, ["dog", "[1] cat", "man", "park"], strict=True))
