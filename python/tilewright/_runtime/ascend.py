"""Launches a family's Ascend kernels: on an NPU, or in the project's tests on a CPU simulator.

The NPU's side is written from the documentation of torch_npu, and has never run on one.
"""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import native_wheel
from tilewright._runtime.backend import Declined, Unavailable

# Few, so that small tests give each block several units of work.
_SIMULATED_BLOCKS = 3


class Kernels:
    """A family's kernels for one device. Raises `Declined` if there are none."""

    def __init__(self, family: str, device: torch.device) -> None:
        self._device = device
        if device.type == "npu":
            self.module = _for_npu(family, device)
            self.blocks: int = _npu().get_device_properties(device).cube_core_num
        else:
            self.module = _simulated(family, device)
            self.blocks = _SIMULATED_BLOCKS

    def launch(self, kernel: str, **arguments: Tensor | float) -> None:
        """On every cube core and its vector cores, with scratch for each, on the current stream."""
        size = self.blocks * self.module.SCRATCH_BYTES
        arguments["scratch"] = torch.empty(size, dtype=torch.uint8, device=self._device)
        values = {k: x.data_ptr() if isinstance(x, Tensor) else x for k, x in arguments.items()}
        run = getattr(self.module, kernel)
        if self._device.type != "npu":
            run(blocks=self.blocks, stream=0, **values)
            return
        with _npu().device(self._device):
            run(blocks=self.blocks, stream=_npu().current_stream().npu_stream, **values)


def padded(tensor: Tensor, *multiples: int) -> Tensor:
    """Contiguous, with zeros that bring each last axis to a multiple, and to at least one."""
    pairs = zip(reversed(tensor.shape), reversed(multiples), strict=False)
    pads = [pad for size, step in pairs for pad in (0, -size % step if size else step)]
    return (torch.nn.functional.pad(tensor, pads) if any(pads) else tensor).contiguous()


def _npu() -> Any:
    """`torch.npu`, which torch_npu has added if a tensor is on an NPU."""
    return torch.get_device_module("npu")


def _simulated(family: str, device: torch.device) -> ModuleType:
    """Only Bazel's test targets have the simulator build."""
    refusal = Declined(f"it needs an Ascend NPU with CANN, and the tensors are on {device}")
    if device.type != "cpu":
        raise refusal
    try:
        return importlib.import_module(f"tilewright.ops.{family}._{family}_ascend_sim")
    except ModuleNotFoundError:
        raise refusal from None


def _for_npu(family: str, device: torch.device) -> ModuleType:
    if not os.environ.get("ASCEND_HOME_PATH"):
        raise Unavailable("CANN was not found: source its set_env.sh, which sets ASCEND_HOME_PATH")
    if "910B" not in (name := _npu().get_device_name(device)):
        raise Declined(f"it needs an Ascend 910B, and {device} is {name}")
    for extension in (Path(__file__).parents[1] / "ops" / family).glob(f"_{family}_ascend.*"):
        native_wheel.require_intact(extension)
    try:
        return importlib.import_module(f"tilewright.ops.{family}._{family}_ascend")
    except ModuleNotFoundError as error:
        raise Unavailable(
            "its kernels were not built with CANN: install //:ascend_wheel"
        ) from error
    except ImportError as error:
        raise Unavailable(f"its kernels do not load: {error}; rebuild //:ascend_wheel") from error
