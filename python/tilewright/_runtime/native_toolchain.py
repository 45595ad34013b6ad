"""Finds the programs and headers that compile an extension on this machine."""

import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tilewright._runtime.backend import Unavailable

BUILD = "`python -m tilewright build`"
PIP_NVCC = "`pip install 'tilewright[nvcc]'`"

_CUTLASS_VERSION = "cutlass/version.h"

# nvcc reads these itself, so they change what it writes.
_NVCC_VARIABLES = ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    ninja: Path
    binding_includes: tuple[Path, ...]
    fingerprint: str
    """Differs between toolchains that may compile the same sources differently."""

    @property
    def libraries(self) -> Path:
        """PyPI's toolkit keeps cudart here, where its nvcc does not look."""
        return self.nvcc.parents[1] / "lib"


@dataclass(frozen=True)
class Headers:
    """A header-only library."""

    folder: Path
    fingerprint: str


def cutlass() -> Headers:
    """Raises `Unavailable`, with the remedy, if it is missing."""
    if checkout := os.environ.get("CUTLASS_PATH"):
        folders = [Path(checkout, "include")]
    else:
        folders = [Path(entry, "cutlass_library/source/include") for entry in sys.path]
    for folder in folders:
        if (folder / _CUTLASS_VERSION).exists():
            return cutlass_in(folder)
    if checkout:
        raise _missing(f"no CUTLASS was found in CUTLASS_PATH={checkout}", "correct or unset it")
    raise _missing("no CUTLASS was found", f"run {PIP_NVCC} or set CUTLASS_PATH")


def cutlass_in(folder: Path) -> Headers:
    return Headers(folder.absolute(), (folder / _CUTLASS_VERSION).read_text())


def find() -> Toolchain:
    """Raises `Unavailable`, with the remedy, if a part is missing."""
    nvcc = _nvcc()
    compiler = os.environ.get("NVCC_CCBIN") or shutil.which("g++")
    if not compiler:
        raise _missing(
            "nvcc needs g++, which is not on PATH",
            "install it (`apt install g++`) or set NVCC_CCBIN",
        )
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise _missing(
            f"Python.h is not in {python_headers}",
            "install Python's development files (`apt install python3-dev`)",
        )
    try:
        pybind11 = importlib.import_module("pybind11")
    except ImportError as error:
        raise _missing("pybind11 is not installed", "run `pip install pybind11`") from error
    versions = [_version(nvcc), _version(Path(compiler)), pybind11.__version__]
    settings = [os.environ.get(variable, "") for variable in _NVCC_VARIABLES]
    return Toolchain(
        nvcc=nvcc,
        ninja=_ninja(),
        binding_includes=(python_headers, Path(pybind11.get_include())),
        fingerprint="\n".join(versions + settings),
    )


def _nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        if nvcc := shutil.which("nvcc", path=Path(home, "bin")):
            return Path(nvcc).absolute()
        raise _missing(
            f"no nvcc was found in CUDA_HOME={home}", f"correct it, or unset it and run {PIP_NVCC}"
        )
    if nvcc := shutil.which("nvcc", path=os.pathsep.join(_nvcc_folders())):
        return Path(nvcc).resolve()
    raise _missing("no nvcc was found", f"run {PIP_NVCC} or set CUDA_HOME")


def _nvcc_folders() -> Iterator[str]:
    """PyPI's nvcc comes first: whoever installed it into this environment means it to be used."""
    for entry in sys.path:
        yield from map(str, Path(entry).glob("nvidia/cu[0-9]*/bin"))
    yield from os.get_exec_path()
    yield "/usr/local/cuda/bin"


def _ninja() -> Path:
    """Looks beside Python too, as an environment that was never activated is not on PATH."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if ninja := shutil.which("ninja", path=os.pathsep.join(folders)):
        return Path(ninja).absolute()
    raise _missing("ninja was not found", "run `pip install ninja`")


def _version(program: Path) -> str:
    try:
        return subprocess.check_output([program, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise _missing(f"{program} does not run: {error}", "reinstall it") from error


def _missing(reason: str, remedy: str) -> Unavailable:
    return Unavailable(f"{reason}; {remedy}, then run {BUILD}")
