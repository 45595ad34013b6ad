"""Compiles extensions with ninja, and keeps them and cubins in a cache that processes may share.

An entry is named after a hash of all that goes into it. One process builds it, under a lock and in
a new folder, and publishes it by a rename. Its checksum lies beside it, and is compared before each
use: loading a damaged extension can kill the process, or compute something else.
"""

import fcntl
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright._runtime.backend import Unavailable
from tilewright._runtime.native_toolchain import BUILD, PIP_NVCC, Headers, Toolchain

_FLAGS = "csrc/nvcc.flags"
_CHECKSUM = "sha256"
_ENTRY = re.compile(r"\w+-[0-9a-f]{24}")
_FINISHED_STEP = re.compile(r"\[\d+/\d+\] ")

_log = logging.getLogger("tilewright")


class CompileFailed(Unavailable):
    """The compiler ran, and refused the sources."""

    def __init__(self, first_error: str) -> None:
        super().__init__(first_error)
        self.first_error = first_error

    def __str__(self) -> str:
        return (
            f"compiling failed: {self.first_error}; {BUILD} shows all errors, "
            f"and {PIP_NVCC} installs the nvcc that is tested"
        )


@dataclass(frozen=True)
class Sources:
    """One family's part of the csrc/ folder in `root`."""

    root: Path
    family: str
    generated: tuple[str, ...] = ()
    """The texts of units to compile in place of the family's own."""
    outside: Headers | None = None

    def units(self) -> list[Path]:
        if self.generated:
            return []
        return self._matching(f"{self.family}/cuda/*", (".cu", ".cc"))

    def inputs(self) -> list[Path]:
        """Every file that the compiler may read."""
        headers = [
            path
            for folder in ("common", self.family)
            for path in self._matching(f"{folder}/**/*", (".h", ".cuh"))
            if "ascend" not in path.relative_to(self.root).parts
        ]
        return [self.root / _FLAGS, *self.units(), *headers]

    def _matching(self, pattern: str, suffixes: tuple[str, ...]) -> list[Path]:
        return sorted(p for p in self.root.glob(f"csrc/{pattern}") if p.suffix in suffixes)


# `find`, or `build` with its `verbose` given.
Lookup = Callable[[str, Sources, Toolchain], Path]


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright")


def find(file_name: str, sources: Sources, toolchain: Toolchain) -> Path:
    """The cached extension. Raises `Unavailable` if it is missing or damaged."""
    extension = _entry(sources, toolchain.fingerprint) / file_name
    if _is_intact(extension):
        return extension
    if os.path.exists(extension):
        raise Unavailable(f"{extension} is damaged; run {BUILD}")
    raise Unavailable(f"its kernels are not compiled yet; run {BUILD}")


def build(file_name: str, sources: Sources, toolchain: Toolchain, verbose: bool) -> Path:
    """The cached extension, compiled first if it is missing or damaged.

    Raises `Unavailable` if that fails. `verbose` also shows all that the compilers say.
    """

    def write(extension: Path) -> None:
        work = extension.parent
        units = [*sources.units(), *_write_generated(sources, work)]
        (work / "build.ninja").write_text(_manifest(file_name, units, sources, toolchain))
        _run_ninja(toolchain.ninja, work, verbose)

    return obtain(file_name, sources, toolchain.fingerprint, write)


def obtain(
    file_name: str, sources: Sources, fingerprint: str, write: Callable[[Path], object]
) -> Path:
    """`build`, for any compiler. `write` gets the file's path in a folder that is all its own."""
    entry = _entry(sources, fingerprint)
    file = entry / file_name
    try:
        if not _is_intact(file):
            with _locked(entry):
                if not _is_intact(file):
                    _say(f"compiling {sources.family}'s CUDA kernels into {entry}")
                    _publish(file, write)
    except OSError as error:
        raise Unavailable(
            f"cannot build in {entry}: {error}; set TILEWRIGHT_CACHE_DIR, then run {BUILD}"
        ) from error
    return file


def entries() -> list[Path]:
    """Their folders. Nothing else in `directory()` is ours to remove."""
    folders = (directory() / "native").glob("*-*")
    return sorted(folder for folder in folders if _ENTRY.fullmatch(folder.name))


def remove(entry: Path) -> None:
    """After any process that is compiling into it has finished."""
    with _locked(entry):
        shutil.rmtree(entry)


def _entry(sources: Sources, fingerprint: str) -> Path:
    return directory() / "native" / f"{sources.family}-{_digest(sources, fingerprint)}"


def _is_intact(extension: Path) -> bool:
    try:
        return extension.with_name(_CHECKSUM).read_bytes() == _checksum(extension)
    except OSError:
        return False


def _checksum(extension: Path) -> bytes:
    return hashlib.sha256(extension.read_bytes()).hexdigest().encode()


def _publish(file: Path, write: Callable[[Path], object]) -> None:
    if file.exists():
        _log.warning("%s is damaged; compiling it again", file)
    with _work_folder(file.parent) as work:
        write(work / file.name)
        (work / _CHECKSUM).write_bytes(_checksum(work / file.name))
        for name in (_CHECKSUM, file.name):
            (work / name).replace(file.with_name(name))


def _digest(sources: Sources, fingerprint: str) -> str:
    digest = hashlib.sha256(fingerprint.encode())
    for text in (*sources.generated, sources.outside.fingerprint if sources.outside else ""):
        digest.update(hashlib.sha256(text.encode()).digest())
    for path in sources.inputs():
        digest.update(bytes(path.relative_to(sources.root)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:24]


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so it is never stale."""
    while True:
        entry.mkdir(parents=True, exist_ok=True)
        with (entry / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say(f"waiting for another process, which is using {entry}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink:  # or else its holder removed the entry
                yield
                return


def _say(progress: str) -> None:
    """Not through the logger, which by default would leave a wait of minutes unexplained."""
    print(f"tilewright: {progress}", file=sys.stderr, flush=True)


@contextmanager
def _work_folder(entry: Path) -> Iterator[Path]:
    """Never one that a killed builder left, in which its compilers may still be writing."""
    for abandoned in entry.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="work-", dir=entry, ignore_cleanup_errors=True) as work:
        yield Path(work)


def _write_generated(sources: Sources, work: Path) -> Iterator[Path]:
    for number, text in enumerate(sources.generated):
        unit = work / f"kernels_{number}.cu"
        unit.write_text(text)
        yield unit


def _manifest(file_name: str, units: list[Path], sources: Sources, toolchain: Toolchain) -> str:
    nvcc = [str(toolchain.nvcc), *(sources.root / _FLAGS).read_text().split()]
    outside = [sources.outside.folder] if sources.outside else []
    includes = [f"-I{folder}" for folder in (sources.root, *toolchain.binding_includes, *outside)]
    objects = {f"{unit.name}.o": unit for unit in units}
    lines = ["rule run", "  command = $line", "  description = $out"]
    for name, unit in objects.items():
        command = _shell([*nvcc, *includes, "-c", unit, "-o", name])
        lines += [f"build {name}: run", f"  line = {command}"]
    command = _shell([*nvcc, "-shared", f"-L{toolchain.libraries}", *objects, "-o", file_name])
    lines += [f"build {file_name}: run {' '.join(objects)}", f"  line = {command}"]
    return "\n".join(lines) + "\n"


def _shell(words: Iterable[str | Path]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _run_ninja(ninja: Path, work: Path, verbose: bool) -> None:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    log = []
    with subprocess.Popen(
        [ninja, "-j", jobs],
        cwd=work,
        env=os.environ | {"NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            log.append(line)
            if _FINISHED_STEP.match(line):
                _say(line.rstrip())
            elif verbose:
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise CompileFailed(first_error(log))


def first_error(log: list[str]) -> str:
    """Where no line says that it is one, such as after a compiler was killed, the last line."""
    errors = (line for line in log if re.search(r"\b(error|fatal)\s*:", line))
    return next(errors, "".join(log[-1:])).strip()
