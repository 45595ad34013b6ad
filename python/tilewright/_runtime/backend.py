"""What a back end is made of.

A back end is a module `ops/<family>/<name>/launch.py`, or `<name>.py`, with one function per op,
named like the op. That
function takes a validated call and returns its `Launch`, or raises `Declined`. It runs once per
signature, so it may decide by shapes, strides, dtypes, the device, 16-byte alignment, the modes and
every argument that is not a float. It must keep no tensor and no address: the launch gets those,
and the floats, afresh from each call.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

Call = TypeVar("Call")
Launch = Callable[[Call], None]


class Declined(Exception):
    """A back end cannot serve a call. The message says why."""


class Unavailable(Declined):
    """This machine has the hardware, but lacks something that the user can mend.

    The message gives the reason, and the command that mends it.
    """


class DoesNotFit(Declined):
    """The device, or its MIG slice, cannot hold a launch of this shape. A smaller one may do.

    An extension raises it when it prepares a kernel: see csrc/common/cuda/host/launch.h.
    """


class NotPreferred(Declined):
    """A back end leaves a call to the next one. If it is forced, `prepare` gives its launch."""

    def __init__(self, reason: str, prepare: Callable[[], Launch[Any]]) -> None:
        super().__init__(reason)
        self.prepare = prepare


def do_nothing(call: object) -> None:
    """The launch of a call that has nothing to write."""


def automatic(backends: Iterable[str], device: torch.device) -> list[str]:
    """Those to try when none is forced. Off an NPU, `ascend` could only mean its simulator."""
    return [name for name in backends if name != "ascend" or device.type == "npu"]


def require_hopper(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        raise Declined(f"it needs an NVIDIA GPU, and the tensors are on {device}")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        raise Declined(f"it needs a Hopper GPU (sm_90), and {device} is sm_{major}{minor}")


def in_vectors(tensors: Iterable[torch.Tensor], width: int) -> bool:
    """Whether every row is contiguous, and a whole number of aligned vectors of `width` values.

    The stride of an axis of one counts too, or a lone token could take another path than a batch.
    """

    def whole(tensor: torch.Tensor) -> bool:
        *outer, step = tensor.stride()
        sizes = (tensor.shape[-1], *outer)
        return tensor.data_ptr() % 16 == 0 and step == 1 and not any(size % width for size in sizes)

    return all(map(whole, tensors))


def tma_supports(tensor: torch.Tensor) -> bool:
    """Whether a tensor map can hold its strides."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return all(0 < step * tensor.element_size() < 1 << 40 for step in steps)
