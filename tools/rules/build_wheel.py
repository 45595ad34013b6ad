"""Builds the project in the current folder into a wheel that holds compiled extensions."""

import argparse
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder


class BinaryWheelBuilder(WheelBuilder):
    def __init__(self, extensions: dict[str, str]) -> None:
        super().__init__(str(Path.cwd()))
        self._extensions = extensions

    def get_default_build_data(self) -> dict[str, Any]:
        python = f"cp{sys.version_info.major}{sys.version_info.minor}"
        return super().get_default_build_data() | {
            "force_include": self._extensions,
            "pure_python": False,
            "tag": f"{python}-{python}-{sysconfig.get_platform().replace('-', '_')}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="receives the wheel")
    parser.add_argument(
        "--extension", nargs=2, action="append", default=[], metavar=("FILE", "PATH_IN_PROJECT")
    )
    arguments = parser.parse_args()
    builder = BinaryWheelBuilder(dict(arguments.extension))
    list(builder.build(directory=arguments.folder, versions=["standard"]))


if __name__ == "__main__":
    main()
