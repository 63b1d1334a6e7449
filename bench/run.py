"""The benchmarks. With --task NAME, --help lists that task's flags."""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # so that it runs as `python bench/run.py`, and finds tests/support
TASKS = [module.name for module in pkgutil.iter_modules([str(ROOT / "bench" / "tasks")])]


def main(argv: list[str] | None = None) -> None:
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--task", default="keywords", choices=TASKS)
    task = importlib.import_module(f"bench.tasks.{first.parse_known_args(argv)[0].task}")
    parser = argparse.ArgumentParser(description=task.__doc__, epilog=__doc__, parents=[first])
    task.add_arguments(parser)
    task.run(parser.parse_args(argv))


if __name__ == "__main__":
    main()
