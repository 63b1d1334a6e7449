"""The manual's examples run, page by page.

A block with `title="NAME"` is saved as that file. A comment after a print or a command that begins with a quote or a
bracket is part of what it prints. A block is only parsed if it has `...` for code that is left out, talks to a server,
or follows `<!-- not run -->`.
"""

import ast
import re
import shlex
import textwrap
import wave
from pathlib import Path

import numpy as np
import pytest
from conftest import pretrained

import neurologic_fast
from neurologic_fast import Decoder, Result
from neurologic_fast.integrations.cli import main
from neurologic_fast.integrations.cli.arguments import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^ *```(\w+)(?: title=\"(.+?)\")?\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
CLIENT = re.compile(r"https?://|^(from|import) (openai|httpx|requests|urllib)|OpenAI\(|\bclient\.", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def readers_own(gpt2):
    """The names that an example may take as given."""
    with wave.open(str(ROOT / "tests" / "grafana.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    loaded = {"decoder": gpt2, "model": gpt2.model, "tokenizer": gpt2.tokenizer, "name": "openai-community/gpt2"}
    request = {"prompt": "The man", "include": ["kite"], "exclude": ["dog"], "options": {"max_new_tokens": 4}}
    inputs = {"inputs": gpt2.tokenizer("The man", return_tensors="pt"), "samples": samples}
    return {name: getattr(neurologic_fast, name) for name in neurologic_fast.__all__} | loaded | request | inputs


def promised(text):
    return [said.strip('"') for said in re.findall(r"^(?:print|neurologic-fast).*  # ([\"[{].*)$", text, re.MULTILINE)]


def run_python(code, names, runs):
    tree = ast.parse(code)
    partial = any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(tree))
    if not runs or partial or CLIENT.search(code):
        return False
    exec(code, names)
    assert all(value.satisfied for value in names.values() if isinstance(value, Result))
    return True


def run_shell(script, runs):
    """Only our own commands, and of those none that starts a server or a cluster."""
    for line in script.replace("\\\n", " ").splitlines():
        if re.match(r"(neurologic-fast|scripts/run) ", line):
            flags = [flag for flag in shlex.split(line, comments=True)[1:] if flag not in ("...", "&")]
            if runs and flags[0] in ("generate", "forest") and "..." not in line.split() and "--workers" not in flags:
                assert main(flags) == 0, line
            elif "..." not in line.split():
                parser().parse_args(flags)
    return runs


@each_page
def test_the_examples_run(page, gpt2, tmp_path, monkeypatch, capsys):
    def shared(name, **options):
        return pretrained(name, **{key: value for key, value in options.items() if value and value != "auto"})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Decoder, "from_pretrained", staticmethod(shared))
    names = readers_own(gpt2)
    for skipped, language, title, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        text = textwrap.dedent(text)
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language in ("python", "sh"):
            ran = run_python(text, names, not skipped) if language == "python" else run_shell(text, not skipped)
            printed = capsys.readouterr().out
            assert [said for said in promised(text) if ran and said not in printed] == [], printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [one for one in targets if not one[0].exists() or (one[1] and one[1] not in anchors(one[0]))] == []
