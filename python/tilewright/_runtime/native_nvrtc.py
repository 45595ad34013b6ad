"""Compiles one kernel to a cubin with NVRTC, which comes with torch and needs no host compiler."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright._runtime import native_cache, native_toolchain
from tilewright._runtime.backend import Unavailable

# A wheel brings the parts of CUTLASS and of libcu++ that the kernels include.
_IN_WHEEL = Path(__file__).parents[1] / "include"

_OLDEST = (12, 8)  # for PTX 8.6
_OPTIONS = ("--std=c++17", "--gpu-architecture=sm_90a", "--device-as-default-execution-space")
_COMPILATION_ERROR = 6

# NVRTC finds these empty.
_EMPTY_HEADERS = (
    # The host's. csrc/gemm/cuda/nvrtc_prelude.cuh has what device code needs of them.
    *("algorithm", "climits", "cstdint", "type_traits", "cuda_runtime.h"),
    *("csrc/common/cuda/host/driver.h", "csrc/common/cuda/host/tensor_map.h"),
    # crt/ comes only with nvcc. NVRTC has its macros built in, and no kernel of ours uses wmma.
    *("crt/host_defines.h", "crt/mma.h", "cutlass/arch/wmma.h"),
)


@dataclass(frozen=True)
class Nvrtc:
    library: ctypes.CDLL
    includes: tuple[Path, ...]
    fingerprint: str
    """Differs between installations that may compile the same sources differently."""

    def compile(self, text: str, root: Path) -> bytes:
        """`root` holds csrc/. Raises `CompileFailed` if NVRTC refuses the text."""
        options = [*_OPTIONS, *(f"-I{folder}" for folder in (root, *self.includes))]
        program, count = ctypes.c_void_p(), len(_EMPTY_HEADERS)
        headers = count, _strings([""] * count), _strings(_EMPTY_HEADERS)
        self._call("CreateProgram", ctypes.byref(program), text.encode(), b"kernel.cu", *headers)
        try:
            status = self.library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status == _COMPILATION_ERROR:
                raise native_cache.CompileFailed(native_cache.first_error(log.splitlines()))
            if status:
                raise Unavailable(f"NVRTC failed with error {status}: {log.strip()}")
            return self._read(program, "CUBIN")
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := self.library[f"nvrtc{function}"](*arguments):
            raise Unavailable(f"nvrtc{function} failed with error {status}")


def find() -> Nvrtc:
    """Raises `Unavailable`, with the remedy, if it or some headers are missing."""
    library, version, cuda = _library()
    if _IN_WHEEL.is_dir():
        cutlass, libcudacxx = native_toolchain.cutlass_in(_IN_WHEEL), _IN_WHEEL
    else:
        cutlass, libcudacxx = native_toolchain.cutlass(), _libcudacxx(cuda)
    includes = cutlass.folder, libcudacxx, libcudacxx / "cccl", cuda
    fingerprint = repr((version, _OPTIONS, _EMPTY_HEADERS, cutlass.fingerprint))
    return Nvrtc(library, includes, fingerprint)


def _library() -> tuple[ctypes.CDLL, tuple[int, int], Path]:
    """With its version, and the folder of CUDA's own headers."""
    for libraries, headers in _toolkits():
        for path in sorted(libraries.glob("libnvrtc.so.[0-9][0-9]")):
            try:
                library = ctypes.CDLL(str(path))
            except OSError:
                continue
            major, minor = ctypes.c_int(), ctypes.c_int()
            library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
            version = major.value, minor.value
            if version >= _OLDEST and (headers / "cuda_fp8.h").exists():
                # NVRTC opens these by name alone, and only torch's own are on the loader's path.
                for builtins in libraries.glob("libnvrtc-builtins.so.*.*"):
                    ctypes.CDLL(str(builtins))
                return library, version, headers
    raise Unavailable(
        "no NVRTC of CUDA 12.8 or later was found; "
        f"run {native_toolchain.PIP_NVCC} or set CUDA_HOME"
    )


def _toolkits() -> Iterator[tuple[Path, Path]]:
    """Folders of libraries and of headers. Those that come with torch are first."""
    for entry in sys.path:
        nvidia = Path(entry, "nvidia").absolute()
        yield from ((home / "lib", home / "include") for home in nvidia.glob("cu[0-9]*"))
        yield nvidia / "cuda_nvrtc/lib", nvidia / "cuda_runtime/include"  # CUDA 12
    on_path = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    for home in filter(
        None, (os.environ.get("CUDA_HOME"), *on_path, "/usr/local/cuda", sys.prefix)
    ):
        yield from ((Path(home, name), Path(home, "include")) for name in ("lib64", "lib"))


def _libcudacxx(cuda: Path) -> Path:
    """The folder that holds it: in cccl/ since CUDA 13."""
    for folder in (cuda, *(headers for _, headers in _toolkits())):
        if any((folder / name / "cuda/std/type_traits").exists() for name in ("cccl", "")):
            return folder
    raise Unavailable(f"no libcu++ was found; run {native_toolchain.PIP_NVCC} or set CUDA_HOME")


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*map(os.fsencode, texts))
