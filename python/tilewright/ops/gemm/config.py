"""`GemmConfig`, and the tuple of ints in which it travels to the back ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from tilewright._runtime.checks import Checker

SCHEDULES = (None, "cooperative", "pingpong", "multistage", "simt")
ACCUMULATORS = (None, torch.float16, torch.float32, torch.float64, torch.int32)
SPLIT_K_MODES = ("serial", "parallel", "stream_k")
CODE_LENGTH = 10

_MAX_SIZE = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Pins the kernel of a `gemm` call. None leaves a choice to the library.

    Only the form of each field is checked here. Whether such a kernel can exist depends on the
    operands, so the call decides that.
    """

    tile: tuple[int, int, int] | None = None
    """The (M, N, K) that a thread block works on at a time."""

    stages: int | None = None
    """How many tiles along K shared memory holds at once."""

    cluster: tuple[int, int] | None = None
    """The thread blocks of a cluster, along M and N."""

    schedule: str | None = None
    """One of "cooperative", "pingpong" (both Hopper), "multistage" (sm80) and "simt"."""

    accumulator: torch.dtype | None = None
    """The accumulator's type: the operands' usual one, or torch.float16 for fp16 operands."""

    split_k: int = 1
    """Into how many runs K is cut. Their partial sums are added in a fixed order."""

    split_k_mode: str = "serial"
    """One of "serial", "parallel" (partial sums, then a reduction) and "stream_k"."""

    code: tuple[int, ...] = field(init=False, repr=False, compare=False)
    """All of the above as ints, with 0 for None: a registered op takes no objects."""

    def __post_init__(self) -> None:
        check = Checker("GemmConfig")
        tile = _sizes(check, "tile", self.tile, "MNK")
        cluster = _sizes(check, "cluster", self.cluster, "MN")
        if self.stages is not None:
            check.integer("stages", self.stages, min=1, max=_MAX_SIZE)
        check.integer("split_k", self.split_k, min=1, max=_MAX_SIZE)
        code = (
            *(tile or (0, 0, 0)),
            self.stages or 0,
            *(cluster or (0, 0)),
            _choice(check, "schedule", self.schedule, SCHEDULES),
            _choice(check, "accumulator", self.accumulator, ACCUMULATORS),
            self.split_k,
            _choice(check, "split_k_mode", self.split_k_mode, SPLIT_K_MODES),
        )
        object.__setattr__(self, "tile", tile)
        object.__setattr__(self, "cluster", cluster)
        object.__setattr__(self, "code", code)


def decode(code: Sequence[int]) -> GemmConfig:
    """The `GemmConfig` that has this `code`."""
    m, n, k, stages, cluster_m, cluster_n, schedule, accumulator, split_k, mode = code
    return GemmConfig(
        tile=(m, n, k) if m else None,
        stages=stages or None,
        cluster=(cluster_m, cluster_n) if cluster_m else None,
        schedule=SCHEDULES[schedule],
        accumulator=ACCUMULATORS[accumulator],
        split_k=split_k,
        split_k_mode=SPLIT_K_MODES[mode],
    )


def _sizes(check: Checker, name: str, value: object, axes: str) -> tuple[int, ...] | None:
    if value is None:
        return None
    expected = f"None or {len(axes)} ints, ({', '.join(axes)})"
    if not isinstance(value, tuple | list):
        check.wrong_type(name, expected, repr(value))
    if len(value) != len(axes):
        check.wrong_value(name, expected, repr(value))
    for axis, size in zip(axes, value, strict=True):
        check.integer(f"the {axis} of {name}", size, min=1, max=_MAX_SIZE)
    return tuple(value)


def _choice(check: Checker, name: str, value: object, choices: tuple[object, ...]) -> int:
    if value not in choices:
        check.wrong_value(name, f"one of {', '.join(map(repr, choices))}", repr(value))
    return choices.index(value)
