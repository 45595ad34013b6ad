"""The edges of the Ascend prolog's tiles, its packed layout, and what it declines."""

from dataclasses import replace

import pytest

from kernels.indexer import cases, fp8
from kernels.indexer.inputs import Case, make_inputs
from tests import harness
from tests.indexer.support import assert_prolog_right, pack

pytestmark = pytest.mark.backends("ascend")

SIZES = {
    "d6": cases.ODD_SIZES["d6"],
    "d64_long_k": cases.ODD_SIZES["d64_long_k"],
    "glm5": cases.GLM5,
    "two_tiles_of_head_weights": Case(19, hidden=129, rank=257, heads=130, head_dim=8, rope=2),
    "many_tokens": Case(300, head_dim=34, rope=34, page=7),
    **{f"no_{name}": replace(Case(blocks=2), **{name: 0}) for name in ("hidden", "rank", "heads")},
    "no_rope": Case(rope=0),
    "no_page": Case(blocks=2, page=0),
}


@pytest.mark.parametrize("name", SIZES)
def test_other_sizes(name, backend, device):
    assert_prolog_right(make_inputs(SIZES[name], device), backend)


def test_the_kernels_load_in_a_fresh_process(backend, device):
    """There torch loads the system's libgcc, and under pytest another module may load a newer."""
    script = "import torch; from tilewright._runtime.ascend import Kernels; "
    script += f"Kernels('indexer', torch.device('{device}'))"
    harness.run_python(script)


def test_weights_lie_in_fractals(backend, device):
    """Column n of head h keeps each 32 consecutive int8 values together."""
    w = make_inputs(Case(rank=256), device)["w"]
    tiles = pack(w, backend).packed[0]
    assert tiles.shape == (2, 8, 128, 32) and tiles.is_contiguous()
    harness.assert_same_bits(tiles[1, 3, 5], w.w_qb[96:128, 128 + 5])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(head_dim=130), "a head size from 1 to 128, and got 130"),
        (Case(head_dim=0, rope=0), "a head size from 1 to 128, and got 0"),
        (Case(hidden=65281, heads=1, head_dim=2, rope=2), "hidden and rank up to 65280"),
    ],
)
def test_packing_declines_sizes_past_its_tiles(case, reason, backend, device):
    with pytest.raises(ValueError, match=reason):
        pack(make_inputs(case, device)["w"], backend)


def test_packing_declines_the_fp8_format(backend, device):
    with pytest.raises(ValueError, match="it needs the int8 format"):
        pack(fp8.make_inputs(fp8.Case(), device, 0)["w"], backend)
