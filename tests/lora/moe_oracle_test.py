"""`lora_moe_apply` against the fp64 oracle."""

import pytest
import torch

from kernels.lora.cases import HALF_DTYPES
from kernels.lora.moe_cases import Case
from tests import harness
from tests.lora import moe_support as moe
from tests.lora.support import NAN, indices

SMALL = Case(6, 2, 3, 3, 16, 72, (40, 8))
QWEN3_30B = {"gate_up": (2048, (768, 768)), "down": (768, (2048,))}


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["fp16", "bf16"])
@pytest.mark.parametrize("accumulate", [True, False], ids=["add", "overwrite"])
def test_every_option_at_once(accumulate, dtype, backend, device):
    case = SMALL._replace(dtype=dtype, per_pair=accumulate)
    moe.assert_right(backend, moe.poisoned(moe.mixed_inputs(case, device, accumulate=accumulate)))


@harness.gpu_kernels
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["fp16", "bf16"])
@pytest.mark.parametrize("rank", [8, 24, 64, 104])
@pytest.mark.parametrize("tile", [16, 32, 64])
def test_every_size_of_tile_and_rank(tile, rank, dtype, backend, device, monkeypatch):
    """Rows are long enough to go round a warp's ring, and end within a step."""
    moe.force_schedule(monkeypatch, tile=tile)
    case = Case(6 * tile, 3, 4, 5, rank, 1944, (1832, 72), dtype, per_pair=tile == 32)
    moe.assert_right(backend, moe.make_inputs(case, device))
    moe.assert_right(backend, moe.poisoned(moe.mixed_inputs(case, device)))


@harness.cuda_kernels
@pytest.mark.sanitizer
@pytest.mark.parametrize(("tile", "cluster"), [(64, 1), (16, 2), (16, 4), (16, 8)])
@pytest.mark.parametrize("rank", [16, 32, 64, 128])
def test_a_small_grid_walks_a_long_table(tile, cluster, rank, backend, device, monkeypatch):
    """The table has large tiles, and most of their pairs are not the call's. Slot 1 has rank 0."""
    case = Case(150, 2, 3, 2, rank, 2120, (2056, 8))
    whole = moe.make_inputs(case, device, ranks=indices([rank, 0, rank - 3], device))
    plan, inputs = moe.make_plan(whole, elastic=True), moe.some_tokens(whole, slice(9))
    moe.force_schedule(monkeypatch, tile=32)
    moe.update(plan, backend, **whole)
    moe.force_schedule(monkeypatch, tile, cluster)
    with harness.among_guards(inputs, ["y"]) as placed:
        moe.call(plan, backend, **placed)
    moe.assert_close(placed["y"], inputs)


@harness.gpu_kernels
@pytest.mark.parametrize("projection", QWEN3_30B)
@pytest.mark.parametrize(("tokens", "adapters"), [(1, 1), (32, 16), (2048, 2)])
def test_a_layer_of_qwen3_30b(tokens, adapters, projection, backend, device):
    k, widths = QWEN3_30B[projection]
    case = Case(tokens, 8, adapters, 128, 16, k, widths, per_pair=projection == "down")
    moe.assert_right(backend, moe.make_inputs(case, device))


@pytest.mark.parametrize("sorter", ["torch", "triton"] + ["cuda"] * harness.ON_GPU)
def test_any_back_ends_update_serves(sorter, backend, device):
    case = Case(300 if harness.ON_GPU else 24, 2, 1, 2, 8, 16, (8,))
    moe.assert_right(backend, moe.make_inputs(case, device), sorter)


@pytest.mark.parametrize("shared", ["a", "b"])
@pytest.mark.parametrize("experts", [1, SMALL.experts], ids=["one", "stride_0"])
def test_a_matrix_that_all_experts_share(shared, experts, backend, device):
    inputs = moe.make_inputs(SMALL._replace(tokens=3), device)
    inputs[shared] = [w[:, 1:2].expand(-1, experts, -1, -1) for w in inputs[shared]]
    moe.assert_right(backend, inputs)


@pytest.mark.parametrize("accumulate", [True, False], ids=["add", "overwrite"])
def test_ranks_are_clamped_and_0_skips_its_slice(accumulate, backend, device):
    inputs = moe.make_inputs(SMALL._replace(tokens=3), device, accumulate=accumulate)
    inputs["ranks"] = indices([0, -5, 99], device)
    skipped = inputs["ids"] < 2
    inputs["x"][skipped], inputs["y"][skipped] = NAN, -0.0
    y = moe.result(backend, inputs)
    moe.assert_close(y, inputs)
    if accumulate:
        harness.assert_same_bits(y[skipped], inputs["y"][skipped])


@harness.cuda_kernels
@pytest.mark.sanitizer
@pytest.mark.parametrize("accumulate", [True, False], ids=["add", "overwrite"])
def test_slices_that_share_a_block_keep_their_own_ranks(accumulate, backend, device, monkeypatch):
    moe.force_schedule(monkeypatch, tile=64)
    case = Case(150, 2, 3, 2, 16, 1096, (328, 72, 8, 584))
    ranks = indices([[0, 16, 0], [9, 0, 0], [16, 3, 1], [5, 16, 0]], device)
    inputs = moe.make_inputs(case, device, ranks=ranks, accumulate=accumulate)
    moe.assert_right(backend, inputs)

    inputs["x"].fill_(NAN), inputs["y"].fill_(-0.0)
    parts = moe.result(backend, inputs).split(case.widths, dim=2)
    for part, is_skipped in zip(parts, ranks[:, inputs["ids"]] == 0, strict=True):
        assert part[~is_skipped].isnan().all() and not part[is_skipped].any()
        assert part[is_skipped].signbit().all() or not accumulate


def test_a_rank_of_0_gives_zeros_at_any_scale(backend, device):
    inputs = moe.make_inputs(SMALL, device, accumulate=False)
    ranks = torch.zeros(SMALL.adapters, dtype=torch.int32, device=device)
    assert not moe.result(backend, inputs | {"ranks": ranks, "scale": 16.0 / ranks}).any()


def test_overwriting_does_not_read_y(backend, device):
    inputs = moe.make_inputs(SMALL._replace(tokens=2), device, accumulate=False)
    moe.assert_close(moe.result(backend, inputs | {"y": inputs["y"] * NAN}), inputs)


def test_a_nan_reaches_only_its_own_pairs(backend, device):
    inputs = moe.make_inputs(SMALL._replace(adapters=1, per_pair=True), device)
    clean = moe.result(backend, inputs)
    inputs["x"][0, 1, 5] = inputs["a"][0][0, 2, 3, 7] = inputs["a"][1][0, 2, 0, 0] = NAN
    hit = inputs["topk_ids"] == 2
    hit[0, 1] = True
    y = moe.result(backend, inputs)
    assert y[hit].isnan().all()
    harness.assert_same_bits(y[~hit], clean[~hit])


@pytest.mark.parametrize("size", [2.0**-20, 2.0**20])
def test_the_intermediate_may_leave_the_range_of_fp16(size, backend, device):
    inputs = moe.make_inputs(SMALL._replace(tokens=2, dtype=torch.float16), device)
    inputs["topk_weights"] = torch.full([2, SMALL.top_k], size, device=device)
    inputs["b"] = [b * size**-0.6 for b in inputs["b"]]
    moe.assert_right(backend, inputs | {"accumulate": False})


@pytest.mark.parametrize("accumulate", [True, False], ids=["add", "overwrite"])
@pytest.mark.parametrize(
    "change",
    [{name: 0} for name in ("tokens", "top_k", "adapters", "experts", "rank", "k")]
    + [{"widths": (0, 8)}, {"widths": (0,)}],
    ids=str,
)
def test_any_size_may_be_0(change, accumulate, backend, device):
    case = SMALL._replace(**{"tokens": 2, "per_pair": True} | change)
    moe.assert_right(backend, moe.make_inputs(case, device, accumulate=accumulate))


@harness.gpu_kernels
def test_counts_past_65535(backend, device):
    moe.assert_right(backend, moe.mixed_inputs(Case(70_000, 2, 3, 3, 8, 8, (8,)), device))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rank": 136}, "up to 128 ranks"),
        ({"rank": 512, "dtype": torch.float16}, "up to 128 ranks"),
        ({"rank": 3, "k": 9, "widths": (5, 3)}, "whole 16-byte vectors"),
        ({"widths": (8,) * 5}, "up to 4 slices"),
    ],
    ids=str,
)
def test_what_cuda_leaves_to_triton(change, reason, backend, device):
    inputs = moe.mixed_inputs(SMALL._replace(tokens=2, **change), device)
    if backend == "cuda":
        harness.assert_refused(moe.make_step(backend, inputs), inputs, ValueError, reason)
    moe.assert_right(None if backend == "cuda" else backend, inputs)


def test_fp32_runs_on_torch(device):
    moe.assert_right(None, moe.mixed_inputs(SMALL._replace(dtype=torch.float32), device))


@harness.kernels_only
@pytest.mark.parametrize(
    "case",
    [
        Case(12, 2, 1, 2, 16, 512, (8,)),
        pytest.param(Case(7000, 4, 4, 16, 16, 2048, (264, 8)), marks=pytest.mark.gpu),
        pytest.param(Case(7000, 4, 2, 8, 64, 768, (256,), torch.float16), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_batch_invariance(case, backend, device):
    inputs = moe.mixed_inputs(case, device)
    with harness.batch_invariant():
        whole = moe.result(backend, inputs)
        moe.assert_close(whole, inputs)
        for count in (1, 2, 7, 40, 400, 4000) if harness.ON_GPU else (3,):
            rows = torch.randperm(case.tokens, device=device)[:count]
            part = moe.result(backend, moe.some_tokens(inputs, rows))
            harness.assert_same_bits(part, whole[rows])
