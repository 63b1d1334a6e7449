"""Forests: the format, counting, and ranking by an n-gram model."""

import functools
import json
import pickle
import random
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import kenlm
import pytest
from forests import random_rules

from neurologic_fast import Forest, ForestError, InputError, LimitError, ModelError
from neurologic_fast.integrations.cli import main
from support.arpa import write_random_arpa

WORDS = ["a", "dog", "café", "runs", "."]


@pytest.fixture(scope="module")
def arpa(tmp_path_factory):
    return write_random_arpa(tmp_path_factory.mktemp("lm") / "lm.arpa", WORDS, 3)


def sentences(forest, arpa):
    return {sentence.text for sentence in forest.rank(arpa, 1000)}


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_nbest_and_counts_equal_brute_force(order, tmp_path):
    lm = kenlm.Model(str(write_random_arpa(tmp_path / "lm.arpa", WORDS, order, order)))
    ambiguous = 0
    for seed in range(150):
        rng = random.Random(seed)
        text, paths = random_rules(rng, [*WORDS, "unknown", "a dog"])
        forest, n = Forest.parse(text), rng.choice([1, 2, 7, 50])
        scores = {sentence: lm.score(sentence) for sentence in paths}
        found = forest.rank(lm, n)
        assert [one.score for one in found] == pytest.approx(sorted(scores.values(), reverse=True)[:n], abs=1e-4), text
        assert [scores[one.text] for one in found] == pytest.approx([one.score for one in found], abs=1e-4)
        assert len({one.text for one in found}) == len(found)
        assert (forest.count(), Forest.parse(str(forest)).count()) == (len(scores), len(scores))
        assert len(scores) <= forest.paths() <= len(paths)  # a rule that stands twice counts once
        ambiguous += forest.paths() > len(scores)
    assert ambiguous > 30


def test_the_format(arpa):
    rules = """\ufeff# a comment\r
        S->NP.1 VP + "."  # another\r

        NP.1 -> "a  dog" | "\\"#x|y\\\\" Adverb
        VP -> "runs"
        VP -> ""
        Adverb -> "" ""
        Unused -> S "runs"
    """
    forest = Forest.parse(rules)
    assert sentences(forest, arpa) == {"a dog runs.", "a dog.", '"#x|y\\ runs.', '"#x|y\\.'}
    assert sentences(pickle.loads(pickle.dumps(forest)), arpa) == sentences(forest, arpa)
    scores = dict(forest.rank(arpa, 4))  # an attached word is a word of its own to the n-gram model
    assert scores["a dog."] == pytest.approx(kenlm.Model(str(arpa)).score("a dog ."))


def test_the_builder(arpa):
    noun = Forest.either("dog", "café")
    forest = Forest("a", noun, Forest.either("", Forest("runs a", noun)), Forest.attached("."))
    assert (forest.count(), forest.paths()) == (6, 6)
    assert {"a dog.", "a café runs a dog."} < sentences(forest, arpa)
    assert sentences(Forest(), arpa) == {""}
    for bad in (lambda: Forest(3), lambda: Forest(["a"]), Forest.either, lambda: Forest.attached(noun)):
        with pytest.raises(ForestError):
            bad()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ('S -> A\n\nA -> "x" B\nB -> "y"\nB -> A', "line 5: .*cycle.*A -> B -> A"),
        ('S -> "x"\nT -> T', "line 2: .*cycle"),
        ('S -> Noun\nNoun -> "a"\nNoun -> Nuon', "line 3: the node Nuon has no rule. Did you mean Noun"),
        ("S -> dog", "line 1: the node dog .* double quotes"),
        ('S -> "a"\nS -> "b" "c', "line 2: the quote .* not closed"),
        ('S -> "a\\"', "line 1: the quote"),
        ("S -> “a”", "line 1: .*straight double quotes"),
        ("S -> 'a'", "line 1: .*straight double quotes"),
        ('S -> "a"\nS ->', 'line 2: .*empty one as ""'),
        ('S -> "a" |', "line 1: an alternative is missing"),
        ('S "a"', "line 1: a rule begins"),
        ('S T -> "a"', "line 1: a rule begins"),
        ('S -> "a" T -> "b"', "line 1: .*second ->"),
        ("S -> +S", "line 1: a \\+ goes before"),
        ('S -> "caf\ufffd"', "line 1: .*broken character"),
        ("# nothing", "no rule"),
    ],
)
def test_errors_name_the_line(rules, message):
    with pytest.raises(ForestError, match=message):
        Forest.parse(rules)


def test_a_lattice_becomes_its_paths(arpa):
    arcs = [
        (0, 1, "a"),
        (0, 1, ""),
        (1, 2, "dog"),
        (1, 9, "dead end"),
        (1, 3, "café runs"),
        (2, 3, "runs"),
        (3, 4, "x"),
    ]
    assert sentences(Forest.from_lattice(arcs, 0, 3), arpa) == {"a dog runs", "dog runs", "a café runs", "café runs"}
    for bad, message in [([*arcs, (2, 0, "a")], "cycle: 0 -> 1 -> 2 -> 0"), (arcs[:2], "no path"), ([(0, 1)], "arc 1")]:
        with pytest.raises(ForestError, match=message):
            Forest.from_lattice(bad, 0, 3)


def test_deep_and_huge_forests_need_no_recursion_or_listing(arpa):
    deep = Forest.from_lattice([(at, at + 1, word) for at in range(2000) for word in WORDS[:2]], 0, 2000)
    left = Forest()
    for _ in range(60):
        left = Forest.either(Forest(left, "a"), Forest(left, "dog"))
    assert (deep.count(), left.count(), pickle.loads(pickle.dumps(deep)).paths()) == (2**2000, 2**60, 2**2000)
    best = deep.rank(arpa)[0]
    assert best.score == pytest.approx(kenlm.Model(str(arpa)).score(best.text), rel=1e-4)
    with pytest.raises(LimitError, match="longest sentence"):
        Forest.parse("".join(f"N{n} -> N{n + 1} N{n + 1}\n" for n in range(80)) + 'N80 -> "a"')


def test_wide_forests_are_built_up_from_an_end_of_the_sentence(tmp_path, monkeypatch):
    words = [f"w{n}" for n in range(10)]
    lm = write_random_arpa(tmp_path / "lm.arpa", words, 3)
    monkeypatch.setattr("neurologic_fast.common.limits.FOREST_STATES", 100)  # both edges together would take 10,000
    arcs = [(-1, 0, words[0]), *((at, at + 1, word) for at in range(16) for word in words), (16, 17, words[1])]
    lattice, middle = Forest.from_lattice(arcs, -1, 17), Forest(*[Forest.either(*words)] * 16)
    assert lattice.rank(lm)[0].score == pytest.approx(Forest(words[0], middle, words[1]).rank(lm)[0].score)


def test_bad_models_and_sizes(arpa, tmp_path):
    (tmp_path / "junk").write_bytes(b"\xff\xfejunk")
    for lm in (tmp_path / "none", tmp_path, tmp_path / "junk", 3):
        with pytest.raises(ModelError, match="n-gram model"):
            Forest("a").rank(lm)
    with pytest.raises(InputError, match="nbest"):
        Forest("a").rank(arpa, 0)


def test_the_command(arpa, tmp_path, capsys, monkeypatch):
    path = tmp_path / "rules"
    path.write_text('S -> "a" N\r\nN -> "dog" | "café" | M\r\nM -> "dog"\r\n', encoding="utf-16")
    code = "import sys; from neurologic_fast.integrations.cli import main;"
    code += "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "forest", path, "--arpa", arpa, "--nbest", "5"], capture_output=True
    )
    lm = kenlm.Model(str(arpa))
    expected = [{"text": t, "score": pytest.approx(lm.score(t))} for t in sorted(["a dog", "a café"], key=lm.score)]
    assert (done.returncode, done.stderr) == (0, b"") and list(map(json.loads, done.stdout.splitlines())) == expected[
        ::-1
    ]

    assert main(["forest", str(path), "--count"]) == 0
    assert json.loads(capsys.readouterr().out) == {"sentences": 2, "paths": 3}
    assert main(["forest", str(path), "--arpa", str(arpa), "--exclude", "dog"]) == 2
    assert "--exclude needs --model" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "kenlm", None)
    assert main(["forest", str(path), "--arpa", str(arpa)]) == 2 and "[ngram]" in capsys.readouterr().err
    path.write_text('S -> "a"\nS -> N')
    assert main(["forest", str(path), "--count"]) == 2 and f"{path}, line 2" in capsys.readouterr().err


def test_a_forest_file_of_989ee05_opens_whole():
    folder = Path(__file__).parent / "released"
    forest, stored = Forest.load(folder / "forest.txt"), json.loads((folder / "forest.counts").read_text())
    assert [forest.count(), forest.paths()] == stored and str(forest) == (folder / "forest.txt").read_text("utf-8")


def test_a_count_of_any_length_is_printed(tmp_path, capsys):
    rules = [f"N{n} -> N{n + 1} N{n + 1}" for n in range(11)] + ["N11 -> " + " | ".join(f'"w{n}"' for n in range(200))]
    (tmp_path / "rules.txt").write_text("\n".join(rules))
    assert main(["forest", str(tmp_path / "rules.txt"), "--count"]) == 0
    assert re.fullmatch(r'{"sentences": ([1-9]\d{4712}), "paths": \1}\n', capsys.readouterr().out)


def test_an_escape_in_a_node_name_is_not_written_raw(tmp_path, capsys):
    (tmp_path / "rules.txt").write_text("S -> \x1b[2Jgone")
    assert main(["forest", str(tmp_path / "rules.txt"), "--count"]) == 2
    errors = capsys.readouterr().err
    assert "gone" in errors and "\x1b" not in errors


@pytest.mark.parametrize("join", [Forest.either, Forest])
def test_memory_keeps_step_with_a_forest_built_by_reduce(join):
    def peak(words):
        tracemalloc.start()
        assert functools.reduce(join, [f"w{n}" for n in range(words)]).paths() in (1, words)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(4000) < 15 * peak(400)
