"""What our looks at a server's release, and our trials against its kernels, share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.integrations._compatibility import Incompatible

# Five times what two 16-bit kernels of the delta rule differ by.
_TOLERANCE = 3e-2
# Twice what nearly equal values may differ by, once each is rounded to e4m3.
_FP8_TOLERANCE = 0.1


def descendants(kind: type[object]) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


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
