"""Machines unlike ours: with an old driver, or with room for small clusters alone."""

import ctypes.util
import importlib
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.harness import hopper
from tilewright._cli import samples
from tilewright._runtime import native_toolchain
from tilewright._runtime.backend import DoesNotFit

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="needs no driver")
@pytest.mark.parametrize("make", list(samples.makers()), ids=lambda make: make.__module__)
def test_the_next_back_end_serves_where_the_driver_is_too_old(make, caplog):
    """To the CUDA runtime, no driver is a driver that is too old."""
    with hopper.pretend():
        sample = make(torch.device("cpu"), small=True)
        if "cuda" not in sample.op.backends:
            pytest.skip(f"{sample.op.name} has no cuda back end")
        refusal = sample.attempt("cuda")
        assert "update the NVIDIA driver" in refusal
        reason = sample.not_preferred("cuda") or refusal  # a GEMM that is not built says that first
        sample.call(backend=None)
    assert sample.error() <= sample.tolerance
    (line,) = [line for line in caplog.messages if line.startswith(f"{sample.op.name} ")]
    assert reason in line


@pytest.fixture(scope="module")
def small_device(tmp_path_factory):
    folder, toolchain = tmp_path_factory.mktemp("small_device"), native_toolchain.find()
    includes = [CHECKOUT, toolchain.nvcc.parents[1] / "include", *toolchain.binding_includes]
    extension = folder / f"small_device{sysconfig.get_config_var('EXT_SUFFIX')}"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", *(f"-I{x}" for x in includes)]
    subprocess.check_call(
        ["g++", *flags, CHECKOUT / "tests/runtime/small_device.cc", "-o", extension]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("small_device")


@pytest.mark.parametrize("cluster", [(1, 1), (4, 1), (2, 2)], ids=str)
def test_a_cluster_that_fits_is_prepared(small_device, cluster):
    small_device.prepare(*cluster)


@pytest.mark.parametrize(("cluster", "blocks"), [((8, 1), 8), ((2, 4), 8), ((16, 1), 16)], ids=str)
def test_a_cluster_that_does_not_fit_is_declined_before_any_launch(small_device, cluster, blocks):
    with pytest.raises(DoesNotFit, match=f"cuda:0 cannot hold a cluster of {blocks} blocks"):
        small_device.prepare(*cluster)
