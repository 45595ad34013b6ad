"""Compiling a config's kernel on demand, which needs NVRTC and CUTLASS but no GPU and no nvcc."""

import subprocess
import sys
from dataclasses import replace

import pytest

from kernels.gemm.configs import ON_DEMAND
from tests.gemm.support import cuda_problem
from tests.harness import settings
from tests.harness.damage import DAMAGE
from tests.harness.hopper import H200
from tilewright import GemmConfig
from tilewright._runtime import native_nvrtc
from tilewright._runtime.backend import Unavailable
from tilewright.ops.gemm.cuda import library, pinning
from tilewright.ops.gemm.cuda.kernels import simt

SMALL = simt("f32", (32, 32, 8))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(subprocess, "Popen")  # no other compiler may run
    library._cubin_of.cache_clear()
    return tmp_path


@pytest.mark.parametrize("name", ON_DEMAND)
def test_a_config_is_compiled_once(name, cache, monkeypatch):
    if name not in ("simt_uint8", "multistage_fp64_nt") and not settings.full_grid:
        pytest.skip("takes up to a minute: give --full-grid")
    case, fields = ON_DEMAND[name]
    kernel = pinning.resolve(GemmConfig(**fields), cuda_problem(replace(case, m=32)), H200).kernel
    cubin = library.code_of(kernel)
    assert cubin.startswith(b"\x7fELF") and cubin.count(b"blueprint here:") == 1
    assert len(list(cache.rglob("*.cubin"))) == 1

    library._cubin_of.cache_clear()
    monkeypatch.delattr(native_nvrtc.Nvrtc, "compile")
    assert library.code_of(kernel) == cubin


def test_a_damaged_kernel_is_compiled_again(cache):
    cubin = library.code_of(SMALL)
    DAMAGE["halved"](*cache.rglob("*.cubin"))
    library._cubin_of.cache_clear()
    assert library.code_of(SMALL) == cubin


def test_a_kernel_that_does_not_compile_gets_one_line(cache):
    with pytest.raises(
        ValueError, match=r"^gemm: config does not compile as simt_\w+: error.+$"
    ) as error:
        library.code_of(simt("f32", (8, 8, 8)))
    assert len(str(error.value)) < 300
    assert not list(cache.rglob("*.cubin"))


def test_missing_headers_are_named_with_the_remedy(cache, monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", str(cache))
    with pytest.raises(Unavailable, match="no CUTLASS was found in CUTLASS_PATH"):
        library.code_of(SMALL)


def test_a_missing_nvrtc_is_named_with_the_remedy(cache, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(cache))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sys, "prefix", str(cache))
    with pytest.raises(Unavailable, match=r"no NVRTC .* or set CUDA_HOME"):
        library.code_of(SMALL)


def test_a_toolkit_that_is_only_on_the_path_gives_its_headers(tmp_path, monkeypatch):
    for name in ("bin/nvcc", "include/cuda/std/type_traits"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr("sys.path", [])
    assert native_nvrtc._libcudacxx(tmp_path / "elsewhere") == (tmp_path / "include").resolve()
