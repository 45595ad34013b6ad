"""Each way of installing gives a package that works far from the checkout."""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.harness.damage import DAMAGE

CHECKOUT = Path(__file__).parents[2]
PROJECT = ("LICENSE", "README.md", "pyproject.toml", "csrc", "python")
FAMILIES = sorted(path.parents[1].name for path in CHECKOUT.glob("csrc/*/cuda/binding.cc"))


class Environment:
    """A virtual environment that borrows its dependencies from ours, and so needs no network."""

    def __init__(self, root):
        self.root = root
        self.cache = root / "cache"
        venv.create(root, symlinks=True)
        (packages,) = root.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.package = packages / "tilewright"

    def python(self, *arguments, **variables):
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        variables |= {"PATH": path, "TILEWRIGHT_CACHE_DIR": str(self.cache)}
        environment = os.environ | variables
        for ours_alone in ("PYTHONPATH", "TRITON_INTERPRET"):
            environment.pop(ours_alone, None)
        command = [self.root / "bin" / Path(sys.executable).name, *arguments]
        return subprocess.check_output(command, cwd=self.root, env=environment, text=True)

    def install(self, source):
        self.python("-m", "pip", "install", "--no-index", "--no-build-isolation", source)

    def load(self, families, **variables):
        """The files from which these families' extensions are imported."""
        lines = [f"print(native.load({family!r}).__file__)" for family in families]
        code = "\n".join(["from tilewright._runtime import native", *lines])
        return [Path(line) for line in self.python("-c", code, **variables).splitlines()]

    def assert_demo_runs(self):
        assert "lora" in self.python("-m", "tilewright", "demo")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in PROJECT:
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, folder / name)
    return folder


@pytest.fixture
def wheel():
    wheels = list(CHECKOUT.glob("wheel/*.whl"))
    if not wheels:
        pytest.skip("needs the wheel that //tests:install provides")
    return wheels[0]


def test_the_wheel_needs_no_compiler(environment, wheel, tmp_path):
    environment.install(wheel)
    extensions = environment.load(FAMILIES, CUDA_HOME=str(tmp_path))
    assert [path.parent for path in extensions] == [
        environment.package / "ops" / f for f in FAMILIES
    ]
    environment.assert_demo_runs()


# The folder that it is given stands for a machine with no toolkit, and torch's parts of CUDA alone.
COMPILE_CONFIGS = """
import sys
from tilewright.ops.gemm.cuda import kernels, library
sys.path.insert(0, sys.argv[1])
for schedule in "pingpong", "multistage":
    kernel = kernels.Kernel(schedule, kernels.Operands("f16", "f16"), "f32", (64, 64, 32), 3)
    print(library.code_of(kernel)[1:4].decode())
"""


def test_the_wheel_compiles_a_config_with_what_torch_brings(environment, wheel, tmp_path):
    environment.install(wheel)
    machine = tmp_path / "machine"
    for package in ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime"):
        try:
            files = importlib.metadata.files(package)
        except importlib.metadata.PackageNotFoundError:
            pytest.skip("needs torch's wheel for CUDA 13")
        for file in files:
            (machine / file).parent.mkdir(parents=True, exist_ok=True)
            (machine / file).symlink_to(file.locate())
    nothing = {"CUDA_HOME": str(machine), "CUTLASS_PATH": str(machine)}
    assert environment.python("-c", COMPILE_CONFIGS, machine, **nothing).split() == ["ELF"] * 2


def test_a_damaged_file_of_the_wheel_sends_the_user_to_pip(environment, wheel, tmp_path, capfd):
    environment.install(wheel)
    (extension,) = environment.package.glob("ops/lora/*.so")
    DAMAGE["halved"](extension)
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        environment.load(["lora"], CUDA_HOME=str(tmp_path))
    assert "is damaged; run `pip install --force-reinstall" in capfd.readouterr().err


def test_the_wheel_is_tied_to_its_python_but_not_to_torch_or_cudart(environment, wheel):
    assert f"-cp{sys.version_info.major}{sys.version_info.minor}-" in wheel.name
    environment.install(wheel)
    needed = subprocess.check_output(["ldd", *environment.package.glob("ops/*/*.so")], text=True)
    assert not [name for name in ("libtorch", "libc10", "libcudart") if name in needed]


def test_the_wheel_is_under_30_mib(wheel):
    assert wheel.stat().st_size < 30 << 20


def test_the_wheel_holds_neither_pto_nor_a_simulator_build(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "tilewright/csrc/common/ascend/cube.h" in names
    assert not [name for name in names if "_ascend_sim" in name or "/pto" in name]


def test_a_git_url_installs_without_compiling(environment, project):
    git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=Test"]):
        subprocess.check_call(git + command)
    environment.install(f"git+{project.as_uri()}")
    shutil.rmtree(project)
    assert not list(environment.package.rglob("*.so"))
    assert (environment.package / "py.typed").exists()
    environment.assert_demo_runs()


def test_a_source_install_compiles_on_first_use(environment, project):
    def source_bytes(family):
        return sum(path.stat().st_size for path in CHECKOUT.glob(f"csrc/{family}/cuda/*"))

    environment.install(project)
    shutil.rmtree(project)
    environment.python("-c", "import tilewright")
    assert not environment.cache.exists()
    (extension,) = environment.load([min(FAMILIES, key=source_bytes)])
    assert extension.is_relative_to(environment.cache)
