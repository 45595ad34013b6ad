"""Checks the compiled files that a wheel installed. Loading a damaged one can kill the process."""

import base64
import hashlib
import importlib.metadata
from pathlib import Path

from tilewright._runtime.backend import Unavailable
from tilewright._runtime.native_memo import Memo

REINSTALL = "run `pip install --force-reinstall --no-deps` on tilewright's wheel or source"


@Memo
def require_intact(path: Path) -> None:
    """Raises `Unavailable` if a file in a family's folder lacks the hash that pip has recorded."""
    site = path.parents[3]
    for distribution in importlib.metadata.distributions(name="tilewright", path=[str(site)]):
        for file in distribution.files or ():
            if site / file == path and file.hash and file.hash.value != _hash(path, file.hash.mode):
                raise Unavailable(f"{path} is damaged; {REINSTALL}")


def _hash(path: Path, algorithm: str) -> str:
    """As a wheel's RECORD spells it."""
    digest = hashlib.new(algorithm, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
