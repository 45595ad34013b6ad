"""Loads a family's CUDA extension: the one in the wheel, or else one compiled on first use."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import torch

from tilewright._runtime import native_cache, native_toolchain, native_wheel
from tilewright._runtime.backend import Declined, Unavailable
from tilewright._runtime.native_memo import Memo

_PACKAGE = Path(__file__).parents[1]
# The folder that holds csrc/: the package when it is installed, the repository in a checkout.
_ROOT = _PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parents[1]

# Takes a call and whether grad mode is on. Returns the call's signature, or None if it cannot tell.
SignatureReader = Callable[[object, bool], bytes | None]

_log = logging.getLogger("tilewright")


def families() -> list[str]:
    """The op families that have CUDA sources."""
    return sorted(path.parents[1].name for path in _ROOT.glob("csrc/*/cuda/binding.cc"))


@Memo
def load(family: str) -> ModuleType:
    """The module `_<family>_cuda`. Raises `Unavailable` if it can be neither found nor compiled."""
    return _import(build(family))


def read_no_signature(call: object, grad_enabled: bool) -> None:
    """The `SignatureReader` of an op with no extension at hand."""


@functools.cache
def signature_reader(family: str) -> SignatureReader:
    """The reader in a family's extension, which is several times faster than Python."""
    try:
        reader: SignatureReader = load(family).signature_reader(torch.Tensor, torch.nn.Parameter)
    except (Declined, AttributeError):  # the latter if this torch has no DLPack table that we know
        return read_no_signature
    return reader


def find(family: str) -> Path:
    """The file that `load` imports. Raises `Unavailable` if it would have to be compiled."""
    return _extension(family, native_cache.find)


def build(family: str, *, verbose: bool = False) -> Path:
    """The file that `load` imports, compiled now if need be. Raises `Unavailable` if that fails."""
    return _extension(family, functools.partial(native_cache.build, verbose=verbose))


def sources(
    family: str, *, generated: Sequence[str] = (), outside: native_toolchain.Headers | None = None
) -> native_cache.Sources:
    if family not in families():
        raise Unavailable(
            f"{family} has no CUDA sources in {_ROOT / 'csrc'}; {native_wheel.REINSTALL}"
        )
    return native_cache.Sources(_ROOT, family, tuple(generated), outside)


def prefer_wheel(
    in_wheel: Path, open_library: Callable[[Path], object], from_cache: Callable[[], Path]
) -> Path:
    """The wheel's copy of a library if there is one that is intact and opens, or the cache's."""
    if not in_wheel.exists():
        return from_cache()
    try:
        native_wheel.require_intact(in_wheel)
        open_library(in_wheel)
    except Unavailable as fault:
        try:
            cached = from_cache()
        except Unavailable as reason:
            raise Unavailable(f"{fault}. The cache has no copy either: {reason}") from reason
        _log.warning("%s. Until then, a copy compiled from source takes its place", fault)
        return cached
    return in_wheel


def does_not_load(path: Path, error: Exception) -> Unavailable:
    return Unavailable(
        f"{path.name} does not load: {error}; if libstdc++ is too old for it, update that, "
        f"or set NVCC_CCBIN to a g++ of its age and run {native_toolchain.BUILD}"
    )


def _extension(family: str, from_cache: native_cache.Lookup) -> Path:
    name = _file_name(family)
    return prefer_wheel(
        _PACKAGE / "ops" / family / name,
        _import,
        lambda: from_cache(name, sources(family), native_toolchain.find()),
    )


def _file_name(family: str) -> str:
    return f"_{family}_cuda{EXTENSION_SUFFIXES[0]}"


@functools.cache
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise does_not_load(path, error) from error
    return module
