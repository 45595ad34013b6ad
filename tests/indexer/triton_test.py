"""The edges of the indexer's Triton kernels, and what they decline."""

import pytest

from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.indexer.support import assert_prolog_right, assert_topk_exact, pack, topk_step

pytestmark = pytest.mark.backends("triton")


# The prolog's tiles


@pytest.mark.parametrize(
    "case",
    [
        Case(3, hidden=71 * 64 + 8, heads=1),
        Case(20, hidden=11 * 64, rank=400, heads=1),
        Case(20, hidden=5 * 64 + 3, rank=300, heads=1, head_dim=34, rope=22),
        Case(1025, heads=1),
    ],
    ids=["68_uneven_parts", "11_parts", "unaligned", "largest_tiles"],
)
def test_each_kind_of_tile(case, backend, device):
    assert_prolog_right(make_inputs(case, device), backend)


# What is declined


@pytest.mark.parametrize(("heads", "head_dim"), [(129, 8), (1, 258)])
def test_sizes_past_the_tiles_are_left_to_torch(heads, head_dim, backend, device):
    reason = f"up to 128 heads of up to 256 values, and got {heads} of {head_dim}"
    w = make_inputs(Case(heads=heads, head_dim=head_dim, rope=4), device)["w"]
    with pytest.raises(ValueError, match=reason):
        pack(w, backend)
    assert pack(w, None).layout == "torch"
    inputs = make_search(Search(heads=heads, head_dim=head_dim, exact=True), device)
    harness.assert_refused(topk_step(backend), inputs, ValueError, reason)
    assert_topk_exact(inputs, None)
