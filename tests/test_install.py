"""Installed outside the checkout, the package runs the README's examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from neurologic_fast.search.options import Options
from support.judge import has

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow), "git, without a compiler"])
def test_the_readme_example_runs_from_an_installation(tmp_path, source):
    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"cwd": tmp_path} | options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "data", "runs")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m."],
        ):
            run("git", *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    compiler = {"CC": "false", "CXX": "false"} if source == "git, without a compiler" else {}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package, env=os.environ | compiler)
    shutil.rmtree(copy)

    # -S leaves out the editable installation, and the dependencies come in by path.
    python = sys.executable, "-S"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    if source == "wheel":
        text = run(*python, "-c", re.search(r"(?<!not run -->\n)```python\n(.*?)```", README, re.DOTALL)[1], env=env)
    else:
        flags = shlex.split(
            re.search(r"^scripts/run (generate .*?[^\\])$", README, re.DOTALL | re.MULTILINE)[1].replace("\\\n", "")
        )
        text = run(*python, site / "bin" / "neurologic-fast", *flags, env=env)
    assert has("frisbee", text) and not has("dog", text)
    fault = run(*python, "-c", "from neurologic_kernels import native; print(native.fault())", env=env)
    assert "were not built" in fault if compiler else fault == "None\n"


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text(encoding="utf-8")
    assert [name for name in Options.__dataclass_fields__ if f"`{name}`" not in page] == []
