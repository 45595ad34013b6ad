"""How the Ascend back end finds and launches its kernels, against a stand-in for torch_npu.

This shows what we ask of torch_npu, and not that a real one answers so.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tilewright
from tilewright._runtime import ascend
from tilewright._runtime.backend import Declined
from tilewright._runtime.selection import first_to_serve

NPU = SimpleNamespace(type="npu")
EXTENSION = "tilewright.ops.gated_delta_rule._gated_delta_rule_ascend"


@pytest.fixture
def npu(monkeypatch):
    stand_in = SimpleNamespace(
        get_device_name=lambda device: "Ascend910B2",
        get_device_properties=lambda device: SimpleNamespace(cube_core_num=24),
        device=mock.Mock(return_value=nullcontext()),
        current_stream=lambda: SimpleNamespace(npu_stream=77),
    )
    monkeypatch.setattr(ascend, "_npu", lambda: stand_in)
    monkeypatch.setenv("ASCEND_HOME_PATH", "cann")
    return stand_in


def test_only_an_npu_picks_it():
    for device, first in (NPU, "ascend"), (torch.device("cpu"), "torch"):
        assert first_to_serve("op", ["ascend", "torch"], None, device, str)[0] == first


def test_it_declines_other_devices(device):
    q, gates = torch.ones(1, 2, 1, 8, device=device), torch.zeros(1, 2, 1, device=device)
    with pytest.raises(ValueError, match=f"needs an Ascend NPU with CANN, .* on {device}"):
        tilewright.chunk_gated_delta_rule(q, q, q, gates, gates, backend="ascend")


def test_it_declines_without_cann(npu, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    with pytest.raises(Declined, match="CANN was not found"):
        ascend.Kernels("gated_delta_rule", NPU)


def test_it_declines_another_chip(npu):
    npu.get_device_name = lambda device: "Ascend310P3"
    with pytest.raises(Declined, match=r"needs an Ascend 910B, .* is Ascend310P3"):
        ascend.Kernels("gated_delta_rule", NPU)


def test_it_declines_without_its_extension(npu, monkeypatch):
    monkeypatch.setitem(sys.modules, EXTENSION, None)
    with pytest.raises(Declined, match="not built with CANN"):
        ascend.Kernels("gated_delta_rule", NPU)


def test_a_launch_takes_pointers_and_the_devices_current_stream(npu, monkeypatch):
    extension = SimpleNamespace(SCRATCH_BYTES=10, output=mock.Mock())
    monkeypatch.setitem(sys.modules, EXTENSION, extension)
    q, scratch = torch.zeros(8)[2:], torch.zeros(1)
    with mock.patch.object(torch, "empty", return_value=scratch) as allocate:
        ascend.Kernels("gated_delta_rule", NPU).launch("output", q=q, scale=0.5)
    allocate.assert_called_once_with(240, dtype=torch.uint8, device=NPU)
    npu.device.assert_called_once_with(NPU)
    extension.output.assert_called_once_with(
        blocks=24, stream=77, q=q.data_ptr(), scale=0.5, scratch=scratch.data_ptr()
    )
