"""NVRTC needs no driver, so one that is too old shows only when the kernel is loaded."""

import ctypes.util

import pytest
import torch

import tilewright
from tests.harness import hopper


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="needs no driver")
def test_a_config_that_has_compiled_names_the_old_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    a, config = torch.ones(32, 32), tilewright.GemmConfig(schedule="simt", tile=(32, 32, 8))
    with hopper.pretend(), pytest.raises(ValueError, match="update the NVIDIA driver"):
        tilewright.gemm(a, a, config=config, backend="cuda")
    assert len(list(tmp_path.rglob("*.cubin"))) == 1
