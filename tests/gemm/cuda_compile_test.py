"""Compiling a CUDA kernel on demand, which needs nvcc and CUTLASS but no GPU."""

from dataclasses import replace
from unittest import mock

import pytest

from kernels.gemm.configs import ON_DEMAND
from tests.gemm.support import cuda_problem
from tests.harness import settings
from tests.harness.damage import DAMAGE
from tilewright import GemmConfig
from tilewright._runtime import native_cache
from tilewright._runtime.backend import Unavailable
from tilewright.ops.gemm.cuda import library as libraries
from tilewright.ops.gemm.cuda import pinning
from tilewright.ops.gemm.cuda.kernels import simt


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    libraries._library_of.cache_clear()
    return tmp_path


@pytest.mark.parametrize("name", ON_DEMAND)
def test_a_config_is_compiled_once(name, cache, monkeypatch):
    if name != "simt_uint8" and not settings.full_grid:
        pytest.skip("takes up to a minute: give --full-grid")
    case, fields = ON_DEMAND[name]
    kernel = pinning.resolve(GemmConfig(**fields), cuda_problem(replace(case, m=32)), 132).kernel
    address = libraries.address_of(kernel)
    assert len(list(cache.rglob("*.so"))) == 1

    libraries._library_of.cache_clear()
    monkeypatch.delattr(native_cache, "_run_ninja")
    assert libraries.address_of(kernel) == address != 0


def test_a_damaged_kernel_is_compiled_again(cache):
    kernel = simt("f32", (32, 32, 8))
    with mock.patch("ctypes.CDLL", side_effect=OSError), pytest.raises(Unavailable):
        libraries.address_of(kernel)  # compiles it, and leaves it unmapped
    (library,) = cache.rglob("*.so")
    DAMAGE["halved"](library)
    libraries._library_of.cache_clear()
    assert libraries.address_of(kernel)


def test_a_kernel_that_does_not_compile_gets_one_line(cache):
    with pytest.raises(
        ValueError, match=r"^gemm: config does not compile as simt_\w+: .+$"
    ) as error:
        libraries.address_of(simt("f32", (8, 8, 8)))
    assert len(str(error.value)) < 300
    assert not list(cache.rglob("*.so"))


def test_missing_headers_are_named_with_the_remedy(cache, monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", str(cache))
    with pytest.raises(Unavailable, match="no CUTLASS was found in CUTLASS_PATH"):
        libraries.address_of(simt("f32", (32, 32, 8)))
