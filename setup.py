"""Builds the native kernels, once for each instruction set. pyproject.toml has everything else."""

import copy
import platform
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("kernels/native")
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {"portable": []}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS |= {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]}
elif platform.machine() in ("aarch64", "arm64"):
    INSTRUCTION_SETS |= {"dotprod": ["-march=armv8.2-a+dotprod"]}
FLAGS = [
    "-std=c++17", "-O2", "-g0", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing",
    "-fvisibility=hidden",
]  # fmt: skip
# One wheel serves every Python from 3.11 on, but for the free-threaded builds, which have no limited API.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")
FLAGS += ["-DPy_LIMITED_API=0x030B0000"] if LIMITED else []
# Apple's compiler brings no OpenMP library, so there the module takes the one that torch has loaded.
OPENMP = ["-Xpreprocessor", "-fopenmp"] if sys.platform == "darwin" else ["-fopenmp"]


class BuildApart(build_ext):
    """The modules have one source file, so each needs a folder of its own for the object file."""

    def build_extensions(self):
        self.parallel = True
        super().build_extensions()

    def build_extension(self, ext):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp) / ext.name)
        build_ext.build_extension(own, ext)


def extension(name, flags):
    return Extension(
        f"neurologic_kernels.native.{name}",
        [(SOURCES / "module.cpp").as_posix()],
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        extra_compile_args=[*FLAGS, *OPENMP, *flags, f"-DINSTRUCTION_SET={name}"],
        extra_link_args=[] if sys.platform == "darwin" else OPENMP,
        py_limited_api=LIMITED,
        optional=True,  # without a compiler the install goes on, and the package runs on torch
    )


if __name__ == "__main__":
    setup(
        ext_modules=[extension(*pair) for pair in INSTRUCTION_SETS.items()],
        cmdclass={"build_ext": BuildApart},
        options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED else {},
    )
