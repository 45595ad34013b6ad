"""What Triton makes of the KDA kernels for Hopper. Compiling them needs no GPU."""

import re
from dataclasses import replace

import pytest
import torch

from kernels.gated_delta_rule.kda_cases import PATHS, make_inputs
from tests import harness
from tests.gated_delta_rule.kda_support import run

HOPPER_SHARED_BYTES = 227 << 10


def launch(path, **changes):
    run("triton", **make_inputs(replace(PATHS[path], **changes), torch.device("cpu")))


@pytest.mark.parametrize("path", ["engine", "decode_engine"])
def test_one_variant_fits_moves_vectors_and_serves_any_count(sm90, path):
    launch(path)
    assert len(sm90) == (1 if PATHS[path].decode else 2)
    for kernel in sm90:
        assert kernel.metadata.shared <= HOPPER_SHARED_BYTES
        assert re.search(r"ld\.global\.v4|cp\.async\.cg", kernel.asm["ptx"])
        assert "st.global.v4" in kernel.asm["ptx"]
    with harness.compiles_nothing():
        for tokens in (1, 16, 17):
            launch(path, lengths=(tokens,) * 2, heads=3, index_dtype=torch.int64)


@pytest.mark.parametrize("bound", [-5.0, None])
def test_a_prefill_is_on_wgmma_and_pipelines_none_from_registers(sm90, bound):
    """ptxas before 13.3 is reported to miscompile those."""
    launch("engine", lower_bound=bound)
    for kernel in sm90:
        operands = re.findall(r"warp_group_dot %.*} : (\S+?)<", kernel.asm["ttgir"])
        assert operands
        assert kernel.metadata.num_stages == 1 or set(operands) == {"!ttg.memdesc"}
