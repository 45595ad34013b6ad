"""No CUDA kernel spills registers, or loses its wgmma pipeline or its setmaxnreg.

ptxas only mentions these in its report, which Bazel keeps from each compilation.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tilewright._runtime import native_toolchain

CHECKOUT = Path(__file__).parents[2]
REPORTS = sorted(CHECKOUT.glob("kernels/*/*.ptxas"))
needs_reports = pytest.mark.skipif("TEST_TARGET" not in os.environ, reason="run //tests:ptxas")


def demangle(report):
    command = ["c++filt", "--no-params", "--no-recurse-limit"]
    return subprocess.check_output(command, input=report, text=True)


def spills(report):
    found = re.findall(r"Function properties for (.+)\n.* (\d+) bytes spill stores", report)
    assert len(found) == report.count("Function properties"), "ptxas's report has a new form"
    return {kernel: int(size) for kernel, size in found}


def faults(report):
    spilled = spills(report)
    found = [f"{kernel} spills {size} bytes" for kernel, size in spilled.items() if size]
    for loss in re.findall(r"Potential Performance Loss: (.+)", report):
        is_named = "function '" in loss  # ptxas does not say whose setmaxnreg it ignored
        found.append(loss if is_named else f"{loss} It is in one of: {'; '.join(spilled)}")
    return found


@needs_reports
@pytest.mark.parametrize("path", REPORTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_ptxas_reports_no_fault(path):
    if found := faults(demangle(path.read_text())):
        pytest.fail("\n".join(found), pytrace=False)


@needs_reports
def test_every_family_has_kernels():
    assert REPORTS
    kernels = {path: spills(demangle(path.read_text())) for path in REPORTS}
    assert {path.parent for path in REPORTS if kernels[path]} == {path.parent for path in REPORTS}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    command = [native_toolchain.find().nvcc, f"--options-file={CHECKOUT}/csrc/nvcc.flags"]
    command += ["-Xptxas=-v", "-cubin", Path(__file__).with_name("planted_faults.cu")]
    folder = tmp_path_factory.mktemp("planted")
    report = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return demangle(report)


def test_each_planted_fault_is_found_and_named(planted):
    setmaxnreg, spill, wgmma = sorted(faults(planted))
    assert re.match(r"'setmaxnreg' ignored.* one of: .*unbounded", setmaxnreg)
    assert re.match(r"spilling<64> spills [1-9]\d* bytes", spill)
    assert re.match(r"wgmma.mma_async instructions are serialized .* 'serialised'", wgmma)
