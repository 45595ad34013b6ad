"""Each check that closes a blind spot of the Ascend simulator, on a fault planted for it.

Only Bazel runs this: it needs the simulator's compiler and PTO's headers among its files.
"""

import re
import subprocess
from pathlib import Path

import pytest

COMPILER = Path("../compiler/g++")
PTO = Path("../pto/tilelang/3rdparty/pto-isa/include")

pytestmark = pytest.mark.skipif(not COMPILER.exists(), reason="run //tests:ascend_checks")


def compile_for(build, source, *options):
    flags = [f"@csrc/common/ascend/{build}.flags", "-I.", f"-isystem{PTO}"]
    command = [COMPILER, *flags, f"tests/runtime/ascend/{source}", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_sound_layout_passes_the_type_check():
    result = compile_for("type_check", "layout.cc")
    assert result.returncode == 0, result.stderr


LAYOUT_FAULTS = {
    "START=68": "a tile is misaligned",
    "COLUMNS=12": "a tile's rows are misaligned",
    "TILES=46": "the tiles overflow their memory",  # into PTO's scratch
    "SUM_ROWS=144": "the tiles overflow their memory",
    "DEPTH=144": "a tile overflows its slot",
    "MEMORY=L1": "a tile is placed in the wrong memory",
    "NARROWED=int8_t": "the 910B has no such conversion",
    "ADDED=bfloat16_t": "TADD",
    "EVENT=7": "an event id is out of range",
}


@pytest.mark.parametrize("fault", LAYOUT_FAULTS)
def test_a_faulty_layout_does_not_compile(fault):
    result = compile_for("type_check", "layout.cc", f"-D{fault}")
    assert result.returncode != 0
    assert re.search(f"static assertion failed: .*{LAYOUT_FAULTS[fault]}", result.stderr)


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    program = tmp_path_factory.mktemp("ordering") / "program"
    result = compile_for("simulator", "ordering.cc", "-O0", "-static-libstdc++", "-o", program)
    assert result.returncode == 0, result.stderr
    return lambda fault: subprocess.check_output([program, fault], text=True, timeout=60)


def test_a_sound_kernel_passes_the_monitor(run_with):
    assert run_with("none") == "right"


# With these the simulator still computes the right result: only the monitor can tell.
SILENT_FAULTS = {
    "load_to_vector": "V reads a tile that MTE2 of vector 0 of block 0 may still be writing",
    "vector_to_store": "MTE3 reads a tile that V of .* may still be writing",
    "early_refill": "MTE2 overwrites a tile that V of .* may still be reading",
    "early_reuse": "V overwrites a tile that MTE3 of .* may still be reading",
    "no_barrier": "V reads a tile that V of .* may still be writing",
    "early_signal": "MTE2 reads global memory that FIX of the cube .* may still be writing",
    "no_receive": "MTE2 reads global memory that FIX of the cube .* may still be writing",
    "no_signal": "the cores deadlock",
    "extra_signal": "a signal is never received",
    "many_signals": "a signal's counter overflows",
    "no_set": "a wait has no set",
    "no_wait": "a flag is left set",
    "two_sets": "a flag is set twice",
    "ninth_event": "an event id is out of range",
    "third_slot": "a slot is out of range",
    "long_tile": "a tile's extent is empty or too large",
    "long_column": "a tile's extent is empty or too large",
    "second_row": "a row is out of range",
    "odd_offset": "a tile is misaligned",
    "in_scratch": "a tile overflows its memory",
}
OTHER_FAULTS = {
    "no_load": "V reads a tile that was never written",
    "shared_output": "block 1, MTE3 overwrites global memory that MTE3 of vector 0 of block 0",
    "long_stride": "a stride is too long for the cube",
}


@pytest.mark.parametrize("fault", SILENT_FAULTS | OTHER_FAULTS)
def test_the_monitor_reports_a_planted_fault(run_with, fault):
    report, result = run_with(fault).splitlines()
    assert re.search((SILENT_FAULTS | OTHER_FAULTS)[fault], report)
    assert result == ("right" if fault in SILENT_FAULTS else "wrong")
