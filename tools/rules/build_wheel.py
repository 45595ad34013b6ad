"""Builds the project in the current folder into a wheel that holds compiled extensions."""

import argparse
import itertools
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder

_FOLDER = "tilewright/include"
# The second form is CUTLASS's way to name a header of libcu++.
_INCLUDE = re.compile(r'^\s*#\s*include\s*(?:[<"](.+?)[>"]|CUDA_STD_HEADER\((\w+)\))', re.MULTILINE)
_HIDDEN_FROM_NVRTC = re.compile(r"gemm/collective/.*sm1\d\d")


class BinaryWheelBuilder(WheelBuilder):
    def __init__(self, added: dict[str, str], tag: str) -> None:
        super().__init__(str(Path.cwd()))
        self._added = added
        self._tag = tag

    def get_default_build_data(self) -> dict[str, Any]:
        return super().get_default_build_data() | {
            "force_include": self._added,
            "pure_python": False,
            "tag": self._tag,
        }


def outside_headers(sources: Iterable[Path], libraries: dict[Path, str]) -> dict[str, str]:
    """The files that `sources` include from `libraries`, and their paths in the wheel."""
    found: dict[str, str] = {}
    unread = list(sources)
    while unread:
        source = unread.pop()
        includes = _INCLUDE.findall(source.read_text(errors="replace"))
        names = [name or f"cuda/std/{standard}" for name, standard in includes]
        for name, library in itertools.product(names, libraries):
            for start in (source.parent, library):
                path = Path(os.path.normpath(start / name))
                is_wanted = str(path) not in found and not _HIDDEN_FROM_NVRTC.search(str(path))
                if is_wanted and path.is_relative_to(library) and path.is_file():
                    found[str(path)] = f"{libraries[library]}/{path.relative_to(library)}"
                    unread.append(path)
    return found


def nvrtc_headers(cutlass: Path, cuda_home: Path) -> dict[str, str]:
    """What _runtime/native_nvrtc.py needs for the GEMM's kernels, and torch does not bring."""
    cutlass, include = cutlass.absolute(), cuda_home.absolute() / "include"
    libcudacxx = include / "cccl" if (include / "cccl").is_dir() else include  # before CUDA 13
    libraries = {cutlass: _FOLDER, libcudacxx: f"{_FOLDER}/cccl"}
    version = {str(cutlass / "cutlass/version.h"): f"{_FOLDER}/cutlass/version.h"}
    return outside_headers(Path("csrc/gemm/cuda").glob("*.cuh"), libraries) | version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="receives the wheel")
    parser.add_argument("--python", default=sysconfig.get_python_version())
    parser.add_argument("--platform", default=sysconfig.get_platform().replace("-", "_"))
    parser.add_argument(
        "--extension", nargs=2, action="append", default=[], metavar=("FILE", "PATH_IN_PROJECT")
    )
    parser.add_argument("--nvrtc-headers", nargs=2, type=Path, metavar=("CUTLASS", "CUDA_HOME"))
    arguments = parser.parse_args()
    python = "cp" + arguments.python.replace(".", "")
    tag = f"{python}-{python}-{arguments.platform}"
    headers = nvrtc_headers(*arguments.nvrtc_headers) if arguments.nvrtc_headers else {}
    builder = BinaryWheelBuilder(dict(arguments.extension) | headers, tag)
    list(builder.build(directory=arguments.folder, versions=["standard"]))


if __name__ == "__main__":
    main()
