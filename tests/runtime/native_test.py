"""Compiling on first use: the cache, its lock, and what is said when a compiler is missing.

The extension here is a toy that compiles in seconds, but nvcc, ninja and the flags are real.
"""

import base64
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest

import tilewright
from tests.harness.damage import DAMAGE
from tilewright._cli.main import main
from tilewright._runtime import native, native_cache, native_toolchain
from tilewright._runtime.backend import Unavailable

TOY = {
    "common/cuda/answer.h": "constexpr int kAnswer = 42;",
    "toy/cuda/kernel.cu": """
        #include "csrc/common/cuda/answer.h"
        __global__ void store(int* out) { *out = kAnswer; }
        int answer() { return kAnswer; }
    """,
    "toy/cuda/binding.cc": """
        #include <Python.h>
        int answer();
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_toy_cuda"};
        PyMODINIT_FUNC PyInit__toy_cuda() {
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddIntConstant(module, "answer", answer());
          return module;
        }
    """,
}
PRINT_ANSWER = "from tilewright._runtime import native; print(native.load('toy').answer)"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package as pip lays it out, in an awkward folder, with the toy as its csrc/."""
    package = tmp_path / "my site" / "tilewright"
    shutil.copytree(Path(tilewright.__file__).parent, package)
    for name, text in TOY.items():
        (package / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (package / "csrc" / name).write_text(text)
    shutil.copy(Path(__file__).parents[2] / "csrc/nvcc.flags", package / "csrc")
    monkeypatch.setattr(native, "_PACKAGE", package)
    monkeypatch.setattr(native, "_ROOT", package)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    native.load.cache_clear()
    yield package
    native.load.cache_clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Puts an nvcc that keeps a log before the real one. Returns a count of the kernel's builds."""
    log, spy = tmp_path / "nvcc.log", tmp_path / "cuda/bin/nvcc"
    real = native_toolchain.find()
    spy.parent.mkdir(parents=True)
    spy.write_text(f'#!/bin/sh\necho "$*" >> "{log}"\nexec "{real.nvcc}" "$@"\n')
    spy.chmod(0o755)
    log.touch()
    (tmp_path / "cuda/lib").symlink_to(real.libraries)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return lambda: log.read_text().count("-o kernel.cu.o")


def start_loading():
    command = [sys.executable, "-c", PRINT_ANSWER]
    return subprocess.Popen(command, stdout=PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize("damaged", [False, True], ids=["an empty cache", "a damaged one"])
def test_eight_processes_compile_once(damaged, package, cache, compilations):
    if damaged:
        DAMAGE["halved"](native.build("toy"))
    processes = [start_loading() for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["42\n"] * 8
    assert compilations() == 1 + damaged
    assert not list(cache.glob("native/*/work-*"))


def test_a_first_use_shows_its_progress_and_later_ones_say_nothing(package, cache, capsys):
    native.load("toy")
    first, *steps = capsys.readouterr().err.splitlines()
    assert first.startswith(f"tilewright: compiling toy's CUDA kernels into {cache}")
    assert [step.split()[1] for step in steps] == ["[1/3]", "[2/3]", "[3/3]"]
    native.build("toy")
    assert not capsys.readouterr().err


def test_the_cache_is_shown_and_cleared_and_its_neighbours_stay(package, cache, capsys):
    extension = native.build("toy")
    neighbours = [cache / "envs/python-3aa206730592/lock", cache / "native/my-notes/a.txt"]
    for file in neighbours:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    size = f"1 build, {extension.stat().st_size / 2**20:.1f} MiB"
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.split(None, 3)[1:] == ["cache", "holds", f"toy{'':15}{size}\n"]
    assert main(["cache", "clear"]) == 0
    assert f"Removed {size}" in capsys.readouterr().out
    assert sorted(path for path in cache.rglob("*") if path.is_file()) == neighbours
    assert main(["cache"]) == 0
    assert "holds no compiled kernels" in capsys.readouterr().out
    assert native.load("toy").answer == 42


def test_a_build_that_waited_while_its_entry_was_removed_goes_on(package):
    entry = native.build("toy").parent
    (entry / "sha256").unlink()
    command = [sys.executable, "-c", PRINT_ANSWER]
    with native_cache._locked(entry):
        process = subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True)
        assert any("waiting for another process" in line for line in process.stderr)
        shutil.rmtree(entry)
    assert process.communicate()[0] == "42\n"


def test_a_killed_build_leaves_nothing_in_the_way(package, cache, compilations):
    with start_loading() as process:
        while not compilations():
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert not list(cache.glob("native/*/*.so"))
    assert native.load("toy").answer == 42


@pytest.mark.parametrize("damage", DAMAGE)
def test_build_mends_a_damaged_extension(damage, package, compilations):
    extension = native.build("toy")
    sound = extension.read_bytes()
    DAMAGE[damage](extension)
    with pytest.raises(Unavailable, match="is damaged; run `python -m tilewright build`"):
        native.find("toy")
    assert main(["build"]) == main(["build"]) == 0
    assert native.find("toy").read_bytes() == sound
    assert compilations() == 2


def test_build_mends_an_entry_whose_every_file_is_damaged(package):
    for file in native.build("toy").parent.iterdir():
        file.write_bytes(b"\xff" * 100)
    assert native.load("toy").answer == 42


def test_the_cache_goes_by_content(package, compilations):
    header = package / "csrc/common/cuda/answer.h"
    first = native.build("toy")
    header.touch()
    assert (native.build("toy"), compilations()) == (first, 1)
    header.write_text("constexpr int kAnswer = 43;")
    assert native.load("toy").answer == 43


@pytest.fixture
def in_wheel(package):
    """The toy's extension, installed and recorded as pip would."""
    (package / "ops/toy").mkdir()
    extension = Path(shutil.copy(native.build("toy"), package / "ops/toy"))
    digest = base64.urlsafe_b64encode(hashlib.sha256(extension.read_bytes()).digest()).rstrip(b"=")
    record = package.with_name("tilewright-1.0.dist-info") / "RECORD"
    record.parent.mkdir()
    record.write_text(f"tilewright/ops/toy/{extension.name},sha256={digest.decode()},\n")
    return extension


def test_a_prebuilt_extension_needs_no_compiler(package, in_wheel, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(package))
    assert native.load("toy").answer == 42


@pytest.mark.parametrize("damage", ["halved", "one byte changed"])
def test_a_damaged_prebuilt_extension_is_never_loaded(damage, package, in_wheel, monkeypatch):
    DAMAGE[damage](in_wheel)
    assert start_loading().communicate()[0] == "42\n"
    monkeypatch.setenv("CUDA_HOME", str(package))
    with pytest.raises(Unavailable, match=r"is damaged; run `pip install --force.*no nvcc"):
        native.load("toy")


def test_a_prebuilt_extension_that_does_not_load_is_compiled_anew(package, caplog):
    (package / "ops/toy").mkdir()
    (package / "ops/toy" / native._file_name("toy")).write_text("cut short")
    assert native.load("toy").answer == 42
    assert "does not load" in caplog.text


def test_a_compiler_error_is_shown_and_not_retried(package, compilations):
    (package / "csrc/toy/cuda/kernel.cu").write_text("int answer() { return misspelt; }")
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"^.*kernel\.cu.*misspelt.*tilewright build.*$"):
            native.load("toy")
    assert compilations() == 1


def test_no_nvcc_is_a_refusal_with_a_remedy_and_no_warning(package, monkeypatch, caplog):
    """The op that passes over the back end logs it."""
    monkeypatch.setenv("CUDA_HOME", str(package))
    with pytest.raises(Unavailable, match=r"no nvcc was found in CUDA_HOME.*`pip install .*nvcc"):
        native.load("toy")
    assert not caplog.records


def test_an_unusable_cache_names_the_remedy(package, cache):
    cache.write_text("a file, not a folder")
    with pytest.raises(Unavailable, match="set TILEWRIGHT_CACHE_DIR"):
        native.load("toy")


def test_a_family_with_no_sources_declines(package):
    assert native.families() == ["toy"]
    with pytest.raises(Unavailable, match="absent has no CUDA sources"):
        native.load("absent")
