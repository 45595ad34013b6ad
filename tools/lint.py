"""Checks the checkout with ruff, mypy and clang-format, and holds it to its layers."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tools import layers

_CPP_SUFFIXES = (".cc", ".cpp", ".cu", ".cuh", ".h")


def _commands(fix: bool) -> dict[str, list[str]]:
    paths = [*Path("csrc").rglob("*"), *Path("tests").rglob("*")]
    cpp = sorted(str(path) for path in paths if path.suffix in _CPP_SUFFIXES)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright")
    return {
        "ruff check": ["--no-cache", "--fix" if fix else "--no-fix"],
        "ruff format": ["--no-cache", *([] if fix else ["--check"])],
        "mypy": [f"--cache-dir={cache / 'mypy'}"],
        "clang-format": [*(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="rewrite what the tools can put right")
    arguments = parser.parse_args()
    os.chdir(os.environ.get("BUILD_WORKSPACE_DIRECTORY") or Path(__file__).parents[1])
    os.environ.pop("PYTHONPATH", None)  # mypy would take Bazel's runfiles for installed packages
    failed = []
    for tool, options in _commands(arguments.fix).items():
        print(f"== {tool}", flush=True)
        if subprocess.call([*tool.split(), *options]):
            failed.append(tool)
    print("== layers")
    if violations := layers.violations(Path()):
        print(*violations, sep="\n")
        failed.append("layers")
    if failed:
        sys.exit(f"{', '.join(failed)} found faults; --fix mends those of layout")


if __name__ == "__main__":
    main()
