"""Builds the project in the current folder into a wheel that holds compiled extensions."""

import argparse
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder


class BinaryWheelBuilder(WheelBuilder):
    def __init__(self, extensions: dict[str, str], tag: str) -> None:
        super().__init__(str(Path.cwd()))
        self._extensions = extensions
        self._tag = tag

    def get_default_build_data(self) -> dict[str, Any]:
        return super().get_default_build_data() | {
            "force_include": self._extensions,
            "pure_python": False,
            "tag": self._tag,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="receives the wheel")
    parser.add_argument("--python", default=sysconfig.get_python_version())
    parser.add_argument("--platform", default=sysconfig.get_platform().replace("-", "_"))
    parser.add_argument(
        "--extension", nargs=2, action="append", default=[], metavar=("FILE", "PATH_IN_PROJECT")
    )
    arguments = parser.parse_args()
    python = "cp" + arguments.python.replace(".", "")
    tag = f"{python}-{python}-{arguments.platform}"
    builder = BinaryWheelBuilder(dict(arguments.extension), tag)
    list(builder.build(directory=arguments.folder, versions=["standard"]))


if __name__ == "__main__":
    main()
