"""Loads a family's CUDA extension: the one in the wheel, or else one compiled on first use."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import torch

from tilewright._runtime import native_cache, native_toolchain
from tilewright._runtime.backend import Declined

_PACKAGE = Path(__file__).parents[1]
# The folder that holds csrc/: the package when it is installed, the repository in a checkout.
_ROOT = _PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parents[1]

# Takes a call and whether grad mode is on. Returns the call's signature, or None if it cannot tell.
SignatureReader = Callable[[object, bool], bytes | None]

_log = logging.getLogger("tilewright")


def families() -> list[str]:
    """The op families that have CUDA sources."""
    return sorted(path.parents[1].name for path in _ROOT.glob("csrc/*/cuda/binding.cc"))


def load(family: str) -> ModuleType:
    """The module `_<family>_cuda`. Raises `Declined` if it can be neither found nor compiled."""
    outcome = _load_once(family)
    if isinstance(outcome, str):
        raise Declined(outcome)
    return outcome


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


def build(family: str, *, progress: bool = False) -> Path:
    """The file that `load` imports, compiled now if need be. Raises `Declined` if that fails."""
    prebuilt = _PACKAGE / family / _file_name(family)
    if prebuilt.exists():
        try:
            _import(prebuilt)
        except Declined as reason:
            _log.warning("%s; compiling it from source instead", reason)
        else:
            return prebuilt
    if family not in families():
        raise Declined(f"{family} has no CUDA sources in {_ROOT / 'csrc'}")
    return native_cache.build(
        _file_name(family), sources(family), native_toolchain.find(), progress
    )


def is_built(family: str) -> bool:
    """Whether `load` has a file to import without compiling."""
    name = _file_name(family)
    if (_PACKAGE / family / name).exists():
        return True
    try:
        return native_cache.place(name, sources(family), native_toolchain.find()).exists()
    except (Declined, OSError):
        return False


def sources(
    family: str, *, generated: Sequence[str] = (), outside: native_toolchain.Headers | None = None
) -> native_cache.Sources:
    return native_cache.Sources(_ROOT, family, tuple(generated), outside)


@functools.cache
def _load_once(family: str) -> ModuleType | str:
    """Remembers a refusal too, or each new signature would run a failing compiler again."""
    try:
        return _import(build(family))
    except Declined as reason:
        _log.warning("the CUDA kernels of %s are unavailable: %s", family, reason)
        return str(reason)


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
        raise Declined(f"{path.name} does not load: {error}") from error
    return module
