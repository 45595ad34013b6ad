"""The shared libraries that hold the CUDA kernels: the prebuilt set, and one for each other."""

import ctypes
import functools
import logging
import re
from pathlib import Path

from tilewright._runtime import native, native_cache, native_toolchain
from tilewright._runtime.backend import Declined
from tilewright.gemm import _cuda_kernels
from tilewright.gemm._cuda_kernels import PREBUILT, Kernel

_FILE_NAME = "_gemm_kernels.so"
_IN_WHEEL = Path(__file__).with_name(_FILE_NAME)

_log = logging.getLogger("tilewright")


@functools.cache
def prebuilt() -> Path | None:
    """The library of `PREBUILT`, if it and the extension can be had with no compiling."""
    if not native.is_built("gemm"):
        return None
    if _IN_WHEEL.exists():
        return _IN_WHEEL
    try:
        sources = _sources(_cuda_kernels.prebuilt_sources())
        cached = native_cache.place(_FILE_NAME, sources, native_toolchain.find())
    except Declined:
        return None
    return cached if cached.exists() else None


def build_prebuilt(*, progress: bool = False) -> Path:
    """Compiles the library of `PREBUILT` if it is missing. Raises `Declined` if that fails."""
    path = _IN_WHEEL if _IN_WHEEL.exists() else _build(_cuda_kernels.prebuilt_sources(), progress)
    prebuilt.cache_clear()
    return path


def address_of(kernel: Kernel) -> int:
    """That of its `MakeLauncher`, compiled now if need be.

    Raises `Declined` if nothing can be compiled here, and `ValueError` if this kernel cannot.
    """
    outcome = _find(kernel)
    if isinstance(outcome, Exception):
        raise type(outcome)(*outcome.args)  # a new one, as a traceback would keep tensors alive
    return outcome


@functools.cache
def _find(kernel: Kernel) -> int | Exception:
    """Remembers a refusal too, or each new signature would run a failing compiler again."""
    try:
        path = (kernel in PREBUILT and prebuilt()) or _build([_cuda_kernels.source([kernel])])
        return ctypes.cast(ctypes.CDLL(str(path))[kernel.name], ctypes.c_void_p).value or 0
    except native_cache.CompileFailed as failure:
        return ValueError(
            f"gemm: config does not compile as {kernel.name}: {_first_error(failure)}"
        )
    except (Declined, OSError) as reason:
        _log.warning("the CUDA kernel %s is unavailable: %s", kernel.name, reason)
        return Declined(str(reason))


def _sources(texts: list[str]) -> native_cache.Sources:
    return native.sources("gemm", generated=texts, outside=native_toolchain.cutlass())


def _build(texts: list[str], progress: bool = False) -> Path:
    return native_cache.build(_FILE_NAME, _sources(texts), native_toolchain.find(), progress)


def _first_error(failure: Exception) -> str:
    found = re.search(r"\b(?:error|fatal)\s*: *(.*)", str(failure))
    return (found[1] if found else str(failure).splitlines()[-1])[:200]
