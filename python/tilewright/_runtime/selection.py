"""Picks the back end that serves a call, and says so when that is a slow path."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from tilewright._runtime.backend import Declined, Unavailable

Result = TypeVar("Result")


def first_to_serve(
    op: str,
    backends: Iterable[str],
    forced: str | None,
    device: torch.device,
    attempt: Callable[[str], Result],
) -> tuple[str, Result]:
    """The first back end for which `attempt` does not raise `Declined`, and what it returned."""
    reasons, mendable = [], []
    # Off an NPU, `ascend` could only mean its simulator.
    automatic = [name for name in backends if name != "ascend" or device.type == "npu"]
    for name in [forced] if forced else automatic:
        try:
            result = attempt(name)
        except Declined as reason:
            reasons.append(f"the {name} back end cannot serve this call: {reason}")
            if isinstance(reason, Unavailable):
                mendable.append(f"its {name} back end is unavailable: {reason}")
            continue
        if name == "torch" and reasons and device.type != "cpu":
            warn_once(f"{op} falls back to torch: {'; '.join(reasons)}")
        elif mendable:
            warn_once(f"{op} runs on {name}, since {'; '.join(mendable)}")
        return name, result
    raise ValueError(f"{op}: {'; '.join(reasons)}")


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("tilewright").warning(message)
