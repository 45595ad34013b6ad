"""Lets the `cuda` back ends prepare calls on CPU tensors, as if those were on a Hopper."""

import importlib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import tilewright
from tilewright._runtime import triton_support
from tilewright.ops.gemm.cuda.gpu import Gpu

H100 = SimpleNamespace(
    name="NVIDIA H100",
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
H200 = Gpu("NVIDIA H200", 132, 4470)
_FIRST_CPU = torch.device("cpu", 0)  # an extension takes a device by its index


@contextmanager
def pretend():
    """What they decline goes to `torch`, which is faster than Triton's interpreter."""
    with ExitStack() as stack:
        for module in _cuda_modules():
            if hasattr(module, "require_hopper"):
                stack.enter_context(mock.patch.object(module, "require_hopper"))
        stack.enter_context(mock.patch("tilewright._cli.samples.gemm.require_hopper"))
        stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=H100))
        stack.enter_context(mock.patch.object(triton_support, "INTERPRETING", False))
        stack.enter_context(mock.patch.object(torch.Tensor, "device", _FIRST_CPU))
        yield


def _cuda_modules():
    ops = Path(tilewright.__path__[0], "ops")
    for path in (*ops.glob("**/cuda/[a-z]*.py"), *ops.glob("**/cuda.py")):
        parts = path.relative_to(ops).with_suffix("").parts
        yield importlib.import_module(".".join(["tilewright.ops", *parts]))
