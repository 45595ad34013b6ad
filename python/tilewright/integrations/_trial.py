"""What our looks at a server's release, and our trials against its kernels, share."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._report import Report

# Five times what two 16-bit kernels of the delta rule differ by.
_TOLERANCE = 3e-2
# Twice what nearly equal values may differ by, once each is rounded to e4m3.
_FP8_TOLERANCE = 0.1


def descendants(kind: type[object]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


class Trials:
    """For each part, only the first layer of each kind is tried."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._obstacles: dict[object, str | None] = {}

    def obstacle(self, part: str, kind: object, trial: Callable[[], None]) -> str | None:
        if (part, kind) not in self._obstacles:
            with torch.no_grad():
                self._obstacles[part, kind] = self._report.obstacle_to(part, trial)
        return self._obstacles[part, kind]

    def clear(self) -> None:
        self._obstacles.clear()


def altered(original: Any, **attributes: Any) -> Any:
    """A shallow copy with these attributes, which only shadow a module's parameters."""
    stand_in = copy(original)
    vars(stand_in).update(attributes)
    return stand_in


class Normal:
    """Draws the same numbers each time that it is made, and none of the engine's."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device, self._dtype = device, dtype

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self._device, dtype or self._dtype)


def require_close(what: str, ours: Tensor, theirs: Tensor, *, rounded_to_fp8: bool = False) -> None:
    """Holds each slice along the first axis to the tolerance. Zeros must be exact."""
    tolerance = _FP8_TOLERANCE if rounded_to_fp8 else _TOLERANCE
    ours, theirs = (tensor.double().reshape(len(tensor), -1) for tensor in (ours, theirs))
    if not ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all():
        error = float((ours - theirs).norm() / theirs.norm())
        raise Incompatible(f"{what} differs from ours by {error:.0%}")
