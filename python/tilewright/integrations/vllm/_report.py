"""Tells vLLM's log what runs on our kernels, what stays with vLLM, and why."""

import functools
import logging
from collections.abc import Callable

from tilewright.integrations._compatibility import Incompatible

log = logging.getLogger("vllm.tilewright")  # vLLM shows only its own loggers

# For each part that a difference in this release keeps from us, that difference.
differences: dict[str, str] = {}
# The names of the linear layers that run with their LoRA as one op.
fused: set[str] = set()
# Those of the quantised layers whose products are ours.
quantised: set[str] = set()


@functools.cache
def say_once(message: str) -> None:
    log.info(message)


def warn_once(part: str, difference: str) -> None:
    if part not in differences:
        log.warning("tilewright leaves %s to vLLM: %s", part, difference)
    differences[part] = difference


def obstacle_to(part: str, trial: Callable[[], object]) -> str | None:
    """What went wrong in the trial, if anything did. Any error counts: vLLM's code runs in it."""
    try:
        trial()
    except Exception as error:
        log.debug("the trial of %s failed", part, exc_info=True)
        kind = "" if isinstance(error, Incompatible) else f"{type(error).__name__}: "
        warn_once(part, f"{kind}{error}".partition("\n")[0])
        return differences[part]
    return None
