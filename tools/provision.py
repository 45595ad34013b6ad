"""Installs locked packages outside the checkout, once per set of locks, and prints their prefix.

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
from collections.abc import Callable
from pathlib import Path

_RATTLER_PIN = Path(__file__).parents[1] / "third_party/conda/requirements.txt"


def provision(packages: Path, requirements: Path | None) -> Path:
    def install(prefix: Path) -> None:
        _conda_install(packages, prefix)
        if requirements:
            _pip_install(prefix / "bin/python3", requirements)

    if requirements:
        return _once(requirements.parent.name, [packages, requirements], install)
    return _once(packages.stem, [packages], install)


def _once(name: str, locks: list[Path], install: Callable[[Path], None]) -> Path:
    """Conda prefixes cannot be moved, so a marker file says that one is complete."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright")
    digest = hashlib.sha256(b"".join(lock.read_bytes() for lock in locks)).hexdigest()
    prefix = cache / "envs" / f"{name}-{digest[:12]}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{prefix}.lock").open("w") as mutex:
        fcntl.flock(mutex, fcntl.LOCK_EX)
        complete = prefix / ".complete"
        if not complete.exists():
            print(f"Installing {prefix}", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)
            install(prefix)
            complete.touch()
    return prefix


def _conda_install(lock: Path, prefix: Path) -> None:
    """Solves nothing. rattler refuses a download whose hash is not the record's."""

    def install_rattler(site: Path) -> None:
        _pip_install(Path(sys.executable), _RATTLER_PIN, "--target", str(site))

    sys.path.insert(0, str(_once("rattler", [_RATTLER_PIN], install_rattler)))
    import rattler

    channel, records = rattler.Channel("conda-forge").base_url, []
    for path, sha256 in map(str.split, lock.read_text().splitlines()[1:]):
        subdir, file = path.split("/")
        name, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
        package = rattler.PackageRecord(
            name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        records.append(rattler.RepoDataRecord(package, file, channel + path, channel))
    asyncio.run(rattler.install(records, prefix, show_progress=False))


def _pip_install(python: Path, requirements: Path, *options: str) -> None:
    pinned = ["--require-hashes", "--no-deps", "--only-binary=:all:", "-r", str(requirements)]
    quiet = ["--quiet", "--no-cache-dir", "--no-warn-script-location"]
    command = [str(python), "-I", "-m", "pip", "install", *quiet, *pinned, *options]
    if subprocess.call(command, stdout=sys.stderr):
        sys.exit(f"provision: this failed: {' '.join(command)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="a lock in third_party/conda")
    parser.add_argument("requirements", type=Path, nargs="?", help="wheels to install on top")
    arguments = parser.parse_args()
    print(provision(arguments.packages, arguments.requirements), flush=True)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down


if __name__ == "__main__":
    main()
