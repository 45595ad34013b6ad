"""What every integration checks before it patches anything."""

from collections.abc import Sequence


def require_release(caller: str, library: str, version: str, releases: Sequence[str]) -> None:
    """We stand in for private code, so a release is listed only once the tests pass on it."""
    if ".".join(version.split(".")[:2]) not in releases:
        known = " or ".join(f"{release}.x" for release in releases)
        raise RuntimeError(f"{caller}: {library} must be version {known}, got {version}")
