"""Show the cache of compiled kernels, or clear it."""

import sys
from collections import defaultdict
from pathlib import Path

from tilewright._runtime import native_cache


def show() -> int:
    sizes = defaultdict(list)
    for entry in native_cache.entries():
        if size := _size(entry):
            sizes[entry.name.rpartition("-")[0]].append(size)
    print(f"{native_cache.directory()} holds{'' if sizes else ' no compiled kernels'}")
    for family, own in sizes.items():
        print(f"  {family:18}{_describe(own)}")
    return 0


def clear() -> int:
    removed, status = [], 0
    for entry in native_cache.entries():
        try:
            size = _size(entry)
            native_cache.remove(entry)
        except OSError as error:
            print(f"cannot remove {entry}: {error.strerror}", file=sys.stderr)
            status = 1
        else:
            removed += [size] if size else []
    print(f"Removed {_describe(removed)}, from {native_cache.directory()}")
    return status


def _size(entry: Path) -> int:
    """Of what is published. A build that failed or still runs has none."""
    return sum(file.stat().st_size for file in entry.iterdir() if file.is_file())


def _describe(sizes: list[int]) -> str:
    return f"{len(sizes)} build{'s' * (len(sizes) != 1)}, {sum(sizes) / 2**20:.1f} MiB"
