"""What the CUDA kernels of experts and quantising ask of a call."""

from torch import Tensor

from tilewright._runtime.backend import Declined, in_vectors

_MAX_COUNT = 2**31 - 2**16  # kernels round counts up in 32 bits


def require_32_bits(*counts: int) -> None:
    if max(counts) > _MAX_COUNT:
        raise Declined(f"it counts in 32 bits, and needs {max(counts)}")


def require_vectors(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not in_vectors([x], 16 // x.itemsize):
            raise Declined(f"it needs contiguous rows of {name} that start and end on 16 bytes")
