"""Checks the C++ kernels: the compiler's warnings, and each op against its torch reference under AddressSanitizer.

It builds every instruction set, and runs those that this processor has. It needs Linux and GCC.
"""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from neurologic_kernels import native

ROOT = Path(__file__).resolve().parents[1]
_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warnings", action="store_true", help="only look for warnings, which takes seconds")
    arguments = parser.parse_args()
    build, usable = runpy.run_path(str(ROOT / "setup.py")), [] if arguments.warnings else native.instruction_sets()
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(ROOT / "kernels/neurologic_kernels", Path(folder) / "neurologic_kernels"))

        def compile_one(name: str) -> None:
            flags = [*build["FLAGS"], *build["OPENMP"], *build["INSTRUCTION_SETS"][name], *_WARNINGS]
            flags += ["-fsyntax-only"] if arguments.warnings else _SANITIZERS if name in usable else []
            flags += [f"-DINSTRUCTION_SET={name}", "-isystem", sysconfig.get_path("include"), "-shared", "-fPIC"]
            target = package / "native" / f"{name}.abi3.so"
            subprocess.run(["g++", *flags, ROOT / "kernels/native/module.cpp", "-o", target], check=True)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_one, build["INSTRUCTION_SETS"]))
        for name in usable:
            _run_sanitized(folder, name)


def _run_sanitized(folder: str, name: str) -> None:
    # Python is not built with the sanitizer, so its library comes first, and C++'s too for the exceptions.
    first = [
        subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()
        for library in ("libasan.so", "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(first), "ASAN_OPTIONS": "detect_leaks=0", "NEUROLOGIC_INSTRUCTION_SET": name}
    tests = [sys.executable, "-m", "pytest", "-q", "-s", "tests/test_native_ops.py", "tests/test_native_step.py"]
    print(f"{name}, under the sanitizers", flush=True)
    subprocess.run(
        [*tests, "-k", f"{name} or step"], cwd=ROOT, env=os.environ | env | {"PYTHONPATH": folder}, check=True
    )


if __name__ == "__main__":
    main()
