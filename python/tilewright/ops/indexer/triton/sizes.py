"""What the Triton launchers of both ops work out: sizes, alignment and the GPU's limits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined
from tilewright._runtime.triton_support import have_aligned_rows, require_triton
from tilewright.ops.indexer import layout

MAX_HEADS = 128
MAX_HEAD_DIM = 256


class Gpu(NamedTuple):
    num_sms: int
    shared_bytes: int  # that one program may have
    hopper: bool  # or later: launches can overlap, and MMAs keep operands out of registers


H100 = Gpu(num_sms=132, shared_bytes=227 << 10, hopper=True)


class Sizes(NamedTuple):
    """The heads and their size, each beside what tiles pad it to. Named as the kernels do."""

    HEADS: int
    HEAD_COLUMNS: int
    HEAD_DIM: int
    WIDTH: int

    @property
    def usual(self) -> bool:
        return self.HEADS <= 64 and self.HEAD_DIM <= 128


def served_sizes(device: torch.device, heads: int, head_dim: int) -> Sizes:
    require_triton(device)
    if device.type == "cuda" and torch.version.hip:
        raise Declined("it needs an NVIDIA GPU")
    # A Hadamard matrix past 128 takes 128 KiB of shared memory.
    widest = MAX_HEAD_DIM if gpu_of(device).shared_bytes >= 160 << 10 else 128
    if heads > MAX_HEADS or head_dim > widest:
        needed = f"up to {MAX_HEADS} heads of up to {widest} values"
        raise Declined(f"it needs {needed}, and got {heads} of {head_dim}")
    return Sizes(heads, layout.head_columns(heads), head_dim, layout.width(head_dim))


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter divides the work as an H100 would."""
    if device.type != "cuda":
        return H100
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs omit the opt-in limit
    return Gpu(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)


def are_aligned(tensors: Iterable[Tensor]) -> bool:
    return have_aligned_rows(*(x for x in tensors if x.numel()))
