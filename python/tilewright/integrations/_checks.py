"""What every integration checks before it patches anything."""

from collections.abc import Sequence

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import BACKENDS


def require_release(caller: str, library: str, version: str, releases: Sequence[str]) -> None:
    """We stand in for private code, so a release is listed only once the tests pass on it."""
    if ".".join(version.split(".")[:2]) not in releases:
        known = " or ".join(f"{release}.x" for release in releases)
        raise RuntimeError(f"{caller}: {library} must be version {known}, got {version}")


def require_backend(check: Checker, backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        check.wrong_value("backend", f"None or one of {', '.join(BACKENDS)}", repr(backend))
