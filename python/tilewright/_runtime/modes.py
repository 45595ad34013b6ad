"""Process-wide switches. The environment sets them once, at import."""

import os


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


batch_invariant = is_set("TILEWRIGHT_BATCH_INVARIANT")
check_indices = is_set("TILEWRIGHT_CHECK")


def set_batch_invariant(enabled: bool) -> None:
    """Make a token's bits independent of the rest of its batch, at some cost in speed.

    A CUDA graph keeps the mode that it was captured in.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"set_batch_invariant: enabled must be a bool, got {enabled!r}")
    global batch_invariant
    batch_invariant = enabled
