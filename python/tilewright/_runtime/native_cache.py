"""Compiles extensions with ninja into a cache that any number of processes may share.

An entry is named after a hash of all that goes into it. One process builds it, under a lock and in
a folder of its own, and publishes it by a rename: an extension that exists is complete.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright._runtime.backend import Declined
from tilewright._runtime.native_toolchain import Headers, Toolchain

_FLAGS = "csrc/nvcc.flags"
_MOST_LOG_LINES = 40


class CompileFailed(Declined):
    """The compiler ran, and refused the sources."""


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


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright")


def place(file_name: str, sources: Sources, toolchain: Toolchain) -> Path:
    """Where the extension is, once it has been built."""
    return directory() / "native" / f"{sources.family}-{_digest(sources, toolchain)}" / file_name


def build(file_name: str, sources: Sources, toolchain: Toolchain, progress: bool) -> Path:
    """The cached extension, compiled first if it is missing. Raises `Declined` if that fails."""
    extension = place(file_name, sources, toolchain)
    entry = extension.parent
    try:
        if not extension.exists():
            with _locked(entry):
                if not extension.exists():
                    with _work_folder(entry) as work:
                        units = [*sources.units(), *_write_generated(sources, work)]
                        manifest = _manifest(file_name, units, sources, toolchain)
                        (work / "build.ninja").write_text(manifest)
                        _run_ninja(toolchain.ninja, work, progress)
                        (work / file_name).replace(extension)
    except OSError as error:
        raise Declined(f"cannot build in {entry}: {error}; set TILEWRIGHT_CACHE_DIR") from error
    return extension


def _digest(sources: Sources, toolchain: Toolchain) -> str:
    digest = hashlib.sha256(toolchain.fingerprint.encode())
    for text in (*sources.generated, sources.outside.fingerprint if sources.outside else ""):
        digest.update(hashlib.sha256(text.encode()).digest())
    for path in sources.inputs():
        digest.update(bytes(path.relative_to(sources.root)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:24]


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so it is never stale."""
    entry.mkdir(parents=True, exist_ok=True)
    with (entry / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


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


def _run_ninja(ninja: Path, work: Path, progress: bool) -> None:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    log = []
    with subprocess.Popen(
        [ninja, "-j", jobs],
        cwd=work,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            log.append(line)
            if progress:
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        failure = next((i for i, line in enumerate(log) if line.startswith("FAILED")), 0)
        first_lines = "".join(log[failure:][:_MOST_LOG_LINES]).rstrip()
        raise CompileFailed(f"compiling failed:\n{first_lines}")
