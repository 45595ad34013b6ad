"""Installs pinned programs outside the checkout, once per set of pins, and prints their prefix.

This runs before Bazel and the pinned Python exist, so it needs only Python 3.10 with pip.
"""

import argparse
import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_CHANNEL = "conda-forge"
_RATTLER_PIN = Path(__file__).parents[1] / "third_party/conda/requirements.txt"


def provision(name: str, specs: list[str], requirements: Path | None) -> Path:
    """Conda prefixes cannot be moved, so a marker file says that one is complete."""
    pins = "\n".join([*specs, requirements.read_text() if requirements else ""])
    prefix = _cache() / "envs" / f"{name}-{hashlib.sha256(pins.encode()).hexdigest()[:12]}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        complete = prefix / ".complete"
        if not complete.exists():
            print(f"Installing {', '.join(specs)} into {prefix}", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)
            _conda_install(specs, prefix)
            if requirements:
                _pip_install(prefix / "bin/python3", requirements)
            complete.touch()
    return prefix


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright")


def _conda_install(specs: list[str], prefix: Path) -> None:
    if shutil.which("micromamba"):
        channel = ["--override-channels", "--channel", _CHANNEL]
        _run("micromamba", "create", "--quiet", "--yes", *channel, "--prefix", prefix, *specs)
        return
    with tempfile.TemporaryDirectory() as site:
        _pip_install(Path(sys.executable), _RATTLER_PIN, "--target", site)
        sys.path.insert(0, site)
        asyncio.run(_rattler_install(specs, prefix))


async def _rattler_install(specs: list[str], prefix: Path) -> None:
    import rattler

    host = rattler.VirtualPackage.detect()
    records = await rattler.solve([_CHANNEL], specs, virtual_packages=host)
    await rattler.install(records, prefix, show_progress=False)


def _pip_install(python: Path, requirements: Path, *options: str) -> None:
    pinned = ["--require-hashes", "--no-deps", "--only-binary=:all:", "-r", str(requirements)]
    quiet = ["--quiet", "--no-cache-dir", "--no-warn-script-location"]
    _run(python, "-I", "-m", "pip", "install", *quiet, *pinned, *options)


def _run(*command: str | Path) -> None:
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"provision: this failed: {' '.join(map(str, command))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="begins the name of the prefix")
    parser.add_argument("specs", nargs="+", help="conda-forge packages")
    parser.add_argument("--requirements", type=Path, help="hash-pinned wheels to install on top")
    arguments = parser.parse_args()
    print(provision(arguments.name, arguments.specs, arguments.requirements))


if __name__ == "__main__":
    main()
