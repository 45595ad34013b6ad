"""Each wheel meets its tag, and works under the Python that it names."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
WHEELS = sorted([*CHECKOUT.glob("wheel/*.whl"), *CHECKOUT.glob("wheels/*/*.whl")])
# Imports by a file's bare name, since the package needs torch and the extensions do not.
LOAD = """
import ctypes, importlib, pathlib, sys
for file in map(pathlib.Path, sys.argv[1:]):
    if file.suffixes == [".so"]:
        ctypes.CDLL(str(file))
    else:
        sys.path.append(str(file.parent))
        importlib.import_module(file.name.partition(".")[0])
"""

pytestmark = [
    pytest.mark.skipif(not WHEELS, reason="run //tests:manylinux or //tests:wheels"),
    pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: wheel.name.split("-")[2]),
]


@pytest.fixture
def libraries(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    found = sorted(tmp_path.rglob("*.so"))
    assert found
    return found


def test_auditwheel_agrees_with_the_tag(wheel):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", "--json", wheel])
    tag = re.fullmatch(r"manylinux_2_(\d+)_x86_64", json.loads(shown)["overall_tag"])
    assert tag and int(tag[1]) <= 28, shown.decode()


def test_no_library_searches_the_builders_folders_or_exports_its_cxx_runtime(libraries):
    shown = subprocess.check_output(["readelf", "-W", "--dynamic", "--dyn-syms", *libraries])
    assert not re.findall(rb"RPATH|RUNPATH|__cxa_throw|__gxx_personality", shown)


def test_its_python_compiles_the_sources_and_loads_the_libraries(wheel, libraries, tmp_path):
    minor = int(wheel.name.split("-")[2].removeprefix("cp3"))
    python = sys.executable if minor == sys.version_info.minor else f"../python3.{minor}/python"
    subprocess.check_call([python, "-I", "-m", "compileall", "-q", tmp_path])
    subprocess.check_call([python, "-I", "-c", LOAD, *libraries])
