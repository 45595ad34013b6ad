"""What a back end is made of.

A back end has one function per op, which the op's `backends` table names. That function takes a
validated call and returns its `Launch`, or raises `Declined`. It runs once per signature, so it may
decide by shapes, strides, dtypes, the device, 16-byte alignment, the modes and every argument that
is not a float. It must keep no tensor and no address: the launch gets those, and the floats, afresh
from each call.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

BACKENDS = ("cuda", "triton", "ascend", "torch")

Call = TypeVar("Call", bound=tuple[Any, ...])
Launch = Callable[[Call], None]
Backend = Callable[[Call], Launch[Call]]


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


class Deferred:
    """Stands for a back end's module, which is imported only when one of its functions is tried."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, function: str) -> Callable[[Any], Any]:
        def attempt(call: Any) -> Any:
            try:
                module = importlib.import_module(self._module)
            except ModuleNotFoundError as error:
                raise Declined(f"{error.name} is not installed") from error
            return getattr(module, function)(call)

        return attempt


def serves_every_call(run: Launch[Call]) -> Backend[Call]:
    """Makes a `torch` back end of a function in PyTorch. Like a kernel, it ignores autocast."""

    def launch(call: Call) -> None:
        # Outside inference mode, torch writes into such a tensor and only then refuses to.
        has_any = any(tensor.is_inference() for tensor in tensors_in(call))
        with torch.inference_mode() if has_any else nullcontext(), torch._C._DisableAutocast():
            run(call)

    return lambda call: launch


def do_nothing(call: object) -> None:
    """The launch of a call that has nothing to write."""


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is recording the current stream of its device."""
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()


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
