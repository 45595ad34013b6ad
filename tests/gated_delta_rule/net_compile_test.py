"""What Triton makes of the delta net's kernels for a GPU. Compiling them needs none."""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gated_delta_rule.net_cases import PATHS, make_inputs, op_for
from tests import harness
from tests.harness.compilation import registers_and_spills

pytestmark = pytest.mark.usefixtures("sm90")

OF_THE_RULE = ("prepare_chunks", "scan_chunks")


def launch(name, **changes):
    inputs = make_inputs(replace(PATHS[name], **changes), torch.device("cpu"))
    op_for(tilewright, inputs)(**inputs, backend="triton")


@pytest.mark.parametrize("name", ["step", "drafts_unusual", "records"])
def test_a_step_is_one_kernel_that_spills_nothing(sm90, name, tmp_path):
    launch(name)
    (kernel,) = sm90
    assert registers_and_spills(kernel, tmp_path)[1] == 0
    assert "st.global.v4" in kernel.asm["ptx"]


def test_a_prefill_moves_vectors_and_its_own_kernels_spill_nothing(sm90, tmp_path):
    launch("prefill")
    for kernel in sm90:
        assert kernel.name in OF_THE_RULE or registers_and_spills(kernel, tmp_path)[1] == 0
        assert kernel.name == "route_sequences" or "st.global.v4" in kernel.asm["ptx"]
        assert kernel.name != "scan_chunks" or "cp.async.cg" in kernel.asm["ptx"]


def test_counts_and_options_share_their_variants():
    launch("step")
    launch("prefill")
    options = {"heads": 2, "index_dtype": torch.int64, "channels_last": False}
    with harness.compiles_nothing():
        launch("step", lengths=(1,) * 16, activation="sigmoid")
        launch("drafts", **options)
        launch("prefill", lengths=(1,), checkpoints=(), activation="sigmoid", **options)
