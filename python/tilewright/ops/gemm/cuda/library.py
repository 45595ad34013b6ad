"""Where the CUDA kernels' code is: in the prebuilt library, or compiled one by one on demand."""

import contextlib
import ctypes
from functools import partial
from pathlib import Path

from tilewright._runtime import native, native_cache, native_nvrtc, native_toolchain
from tilewright._runtime.backend import Unavailable
from tilewright._runtime.native_memo import Memo
from tilewright.ops.gemm.config import SCHEDULES
from tilewright.ops.gemm.cuda import kernels
from tilewright.ops.gemm.cuda.kernels import PREBUILT, Kernel

_FILE_NAME = "_gemm_kernels.so"
_IN_WHEEL = Path(__file__).parents[1] / _FILE_NAME
_PRELUDE = '#include "csrc/gemm/cuda/nvrtc_prelude.cuh"\n'
_LONGEST_ERROR = 200


@Memo
def prebuilt() -> Path:
    """The library of `PREBUILT`. Raises `Unavailable` if it or the extension needs compiling."""
    path = _prebuilt(native_cache.find)
    native.find("gemm")
    return path


def build_prebuilt(*, verbose: bool = False) -> Path:
    """Compiles the library of `PREBUILT` if need be. Raises `Unavailable` if that fails."""
    path = _prebuilt(partial(native_cache.build, verbose=verbose))
    prebuilt.cache_clear()
    return path


def code_of(kernel: Kernel) -> int | bytes:
    """The address of its `MakeLauncher`, or its cubin. It is compiled now if need be.

    Raises `Unavailable` if nothing can be compiled here, and `ValueError` if this kernel cannot.
    """
    if kernel in PREBUILT:
        with contextlib.suppress(Unavailable):
            return _address(_open(prebuilt()), kernel)
    try:
        if kernel.schedule in SCHEDULES:
            return _cubin_of(kernel)
        return _address(_library_of(kernel), kernel)
    except native_cache.CompileFailed as failure:
        error = failure.first_error.split(": ", 1)[-1][:_LONGEST_ERROR]  # less its file and line
        raise ValueError(f"gemm: config does not compile as {kernel.name}: {error}") from None


@Memo
def _cubin_of(kernel: Kernel) -> bytes:
    nvrtc, text = native_nvrtc.find(), _PRELUDE + kernels.source([kernel])
    sources = native.sources("gemm", generated=[text])

    def write(cubin: Path) -> None:
        cubin.write_bytes(nvrtc.compile(text, sources.root))

    return native_cache.obtain("kernel.cubin", sources, nvrtc.fingerprint, write).read_bytes()


@Memo
def _library_of(kernel: Kernel) -> ctypes.CDLL:
    """For a kernel that no config names, in a source install that has not built them all."""
    build = partial(native_cache.build, verbose=False)
    return _open(_cached(build, [kernels.source([kernel])]))


def _address(library: ctypes.CDLL, kernel: Kernel) -> int:
    return ctypes.cast(library[kernel.name], ctypes.c_void_p).value or 0


def _prebuilt(from_cache: native_cache.Lookup) -> Path:
    return native.prefer_wheel(
        _IN_WHEEL, _open, lambda: _cached(from_cache, kernels.prebuilt_sources())
    )


def _cached(from_cache: native_cache.Lookup, texts: list[str]) -> Path:
    toolchain, cutlass = native_toolchain.find(), native_toolchain.cutlass()
    return from_cache(
        _FILE_NAME, native.sources("gemm", generated=texts, outside=cutlass), toolchain
    )


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise native.does_not_load(path, error) from error
