"""Lets the `cuda` back ends prepare calls on CPU tensors, as if those were on a Hopper."""

import importlib
import pkgutil
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import tilewright
from tilewright._runtime import native, triton_support

H100 = SimpleNamespace(name="NVIDIA H100", multi_processor_count=132)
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
    for family in native.families():
        for module in pkgutil.iter_modules([f"{tilewright.__path__[0]}/ops/{family}/cuda"]):
            yield importlib.import_module(f"tilewright.ops.{family}.cuda.{module.name}")
