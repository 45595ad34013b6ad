"""The grouped GEMM against its oracle."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import tilewright
from kernels.gemm import grouped_reference
from kernels.gemm.cases import BF16, E4M3, FP16, small_integers
from kernels.gemm.grouped_cases import Case, make_inputs, uneven_loads, workload
from tests import harness
from tests.gemm.support import on_gpu
from tests.harness.execution import copied

each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, E4M3], ids=str)
each_width = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
plain_and_routed = pytest.mark.parametrize("routed", [False, True], ids=["plain", "routed"])


def assert_right(inputs, backend):
    """It runs on `inputs` themselves, so that views stay views."""
    __tracebackhide__ = True
    expected, bound = grouped_reference.exact(inputs), grouped_reference.error_bound(inputs)
    harness.assert_within(tilewright.grouped_gemm(**inputs, backend=backend), expected, bound)


def assert_exact(case, backend, device):
    __tracebackhide__ = True
    inputs = make_inputs(case, device, draw=small_integers)
    expected = grouped_reference.exact(inputs).to(inputs["out"].dtype)
    harness.assert_within(tilewright.grouped_gemm(**inputs, backend=backend), expected, 0)


@pytest.mark.sanitizer
@each_dtype
@plain_and_routed
def test_uneven_and_empty_groups(dtype, routed, backend, device):
    case = Case([0, 1, 70, 0, 0, 9, 0], dtype=dtype, spare=3, routed=routed)
    assert_right(make_inputs(case, device), backend)


@pytest.mark.gpu
@pytest.mark.sanitizer
@each_width
def test_short_groups_that_give_each_block_many_tiles(dtype, backend, device):
    assert_right(make_inputs(Case([1, 5] * 48, 1024, 128, dtype, routed=True), device), backend)


@pytest.mark.gpu
@pytest.mark.sanitizer
@each_width
@plain_and_routed
@pytest.mark.parametrize("loads", [[300, 0, 33], [700, 0, 33]], ids=str)
@pytest.mark.parametrize("k", [128, 896])
def test_long_groups(k, loads, dtype, routed, backend, device):
    assert_right(make_inputs(Case(loads, 4360, k, dtype, routed=routed), device), backend)


@pytest.mark.gpu
@plain_and_routed
@pytest.mark.parametrize("most", [100, 300, 600])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, 7, 8, 13])
def test_long_groups_in_fp8_with_every_length_of_the_last_turn(
    steps, most, routed, backend, device
):
    case = Case(range(1, most, most // 7), 2056, 128 * steps, E4M3, spare=5, routed=routed)
    assert_exact(case, backend, device)


@pytest.mark.gpu
@each_dtype
@plain_and_routed
@pytest.mark.parametrize("k", [128, 896])
def test_every_size_of_group_is_exact_on_integers(k, dtype, routed, backend, device):
    assert_exact(Case(range(0, 560, 7), 200, k, dtype, routed=routed), backend, device)


@pytest.mark.gpu
@each_dtype
@plain_and_routed
@pytest.mark.parametrize("n", [56, 328, 4360])
def test_few_rows_with_a_long_k(n, dtype, routed, backend, device):
    """On narrow tiles, and with the widest N on whole ones."""
    assert_exact(Case([1, 0, 2, 0, 0, 19], n, 4736, dtype, routed=routed), backend, device)


@each_width
@pytest.mark.parametrize(
    "case",
    [
        Case([0] * 31 + [2, 1] + [0] * 222 + [1, 3] + [0] * 40 + [2], 8, 128),
        on_gpu(Case([0, 20001, 1], 392, 128)),
        on_gpu(Case([500, 3, 0, 150, 0, 0, 0], 2056, 256)),
        on_gpu(Case(uneven_loads(1, 128, 8), 1536, 2048)),
        on_gpu(Case(uneven_loads(100, 512, 10), 1024, 128, routed=True)),
        on_gpu(Case(uneven_loads(2048, 32, 8), 2048, 768, routed=True)),
    ],
    ids=str,
)
def test_far_ends_of_routing(case, dtype, backend, device):
    assert_right(make_inputs(replace(case, dtype=dtype), device), backend)


@pytest.mark.gpu
def test_more_than_65535_groups(backend, device):
    inputs = make_inputs(Case([1, 0] * 35000, 8, 128), device, draw=small_integers)
    expected = (inputs["a"][:, None].double() @ inputs["b"][::2].double())[:, 0].to(BF16)
    harness.assert_within(tilewright.grouped_gemm(**inputs, backend=backend), expected, 0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("k", [8, 72, 200])
def test_a_k_that_ends_within_a_step(k, backend, device):
    assert_exact(Case([3, 41], 24, k, routed=True), backend, device)


def test_fp8_can_give_fp16(backend, device):
    inputs = make_inputs(Case([3, 9], dtype=E4M3), device)
    assert_right(inputs | {"out": inputs["out"].half()}, backend)


@each_width
def test_a_new_result_has_zeros_for_padding(dtype, backend, device):
    inputs = make_inputs(Case([3, 9], dtype=dtype, spare=4, routed=True), device)
    got = tilewright.grouped_gemm(**inputs | {"out": None}, backend=backend)
    inputs["out"].zero_()
    harness.assert_same_bits(got, tilewright.grouped_gemm(**inputs, backend=backend))


BAD_OFFSETS = [[0, 5, 3, 9], [0, 5, 13, 12], [0, 5, -1, 9], [0, 5, 2**32 + 7, 9], [-1, 5, 7, 9]]


@pytest.mark.sanitizer
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_groups_from_a_bad_offset_on_are_padding(offsets, backend, device):
    inputs = make_inputs(Case([4, 4, 4], 16, 64), device)
    inputs["offsets"], before = torch.tensor(offsets, device=device), inputs["out"].clone()
    with harness.check_indices():
        step = partial(tilewright.grouped_gemm, backend=backend)
        harness.assert_refused(step, inputs, ValueError, r"offsets\[[02]\] must be from")
    with harness.check_indices(False):
        assert_right(inputs, backend)
    live = 0 if offsets[0] else 5
    harness.assert_same_bits(inputs["out"][live:], before[live:])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [100, 400])
def test_a_bad_offset_ends_long_groups_in_fp8(rows, backend, device):
    inputs = make_inputs(Case([rows] * 3, 136, 512, E4M3), device)
    inputs["offsets"][2] = 3 * rows + 1
    with harness.check_indices(False):
        assert_right(inputs, backend)


def test_a_bad_offset_ends_distant_groups_too(backend, device):
    inputs = make_inputs(Case([2, 2, 2] + [0] * 300 + [3], 16, 64), device)
    inputs["offsets"][2] = 1
    with harness.check_indices(False):
        assert_right(inputs, backend)


def test_rows_before_the_first_offset_keep_their_bits(backend, device):
    inputs = make_inputs(Case([4, 5, 6], 16, 64), device)
    assert_right(inputs | {"b": inputs["b"][1:], "offsets": inputs["offsets"][1:]}, backend)


@pytest.mark.sanitizer
@each_width
@pytest.mark.parametrize("name", ["gather", "scatter"])
@pytest.mark.parametrize(("rows", "n", "k"), [(7, 16, 128), on_gpu(300, 1024, 512)])
def test_an_index_out_of_range_is_padding(rows, n, k, name, dtype, backend, device):
    inputs = make_inputs(Case([5, rows], n, k, dtype, routed=True), device)
    limit = len(inputs["a" if name == "gather" else "out"])
    inputs[name] = inputs[name].long()
    inputs[name][:12:3] = torch.tensor([-1, -2, limit, 2**32 + 1])
    with harness.check_indices(False), harness.among_guards(inputs, ["out"]) as placed:
        assert_right(placed | {"b": inputs["b"]}, backend)
    with harness.check_indices(), pytest.raises(ValueError, match=f"{name} must be -1 or in"):
        tilewright.grouped_gemm(**inputs, backend=backend)


def test_a_repeated_destination_raises_under_checks(backend, device):
    inputs = make_inputs(Case([5, 7], 16, 64, routed=True), device)
    inputs["scatter"][8] = inputs["scatter"][1]
    with harness.check_indices(), pytest.raises(ValueError, match="scatter must be free of rep"):
        tilewright.grouped_gemm(**inputs, backend=backend)


@each_width
def test_a_nan_reaches_only_its_row_or_group(dtype, backend, device):
    inputs = make_inputs(Case([5, 2, 7], 16, 128, dtype), device)
    inputs["a"][3], inputs["b"][1] = torch.nan, torch.nan
    got = tilewright.grouped_gemm(**inputs, backend=backend)
    assert got.isnan().any(1).nonzero().flatten().tolist() == [3, 5, 6]


@harness.kernels_only
@each_width
@pytest.mark.parametrize(
    "loads", [[70, 9], on_gpu([300, 5, 70]), on_gpu([3000, 5, 700, 250])], ids=str
)
def test_a_rows_bits_do_not_depend_on_its_batch(loads, dtype, backend, device):
    """Not even outside batch-invariant mode."""
    inputs = make_inputs(Case(loads, 136, 640 if harness.ON_GPU else 384, dtype), device)
    whole = tilewright.grouped_gemm(**inputs, backend=backend)
    rows = torch.arange(3, len(whole), 37, device=device)
    offsets = torch.searchsorted(rows, inputs["offsets"].long())
    few = inputs | {"gather": rows, "offsets": offsets, "out": None}
    harness.assert_same_bits(tilewright.grouped_gemm(**few, backend=backend), whole[rows])


def expert_layer(between, x, up, down, topk_ids, topk_weights, backend):
    """As the manual has it."""
    experts, order = topk_ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(up) + 1, device=x.device))
    gather = order // topk_ids.shape[1]
    hidden = tilewright.grouped_gemm(x, up.mT, offsets, gather=gather, backend=backend)
    between()
    y = torch.zeros(len(order), x.shape[1], dtype=x.dtype, device=x.device)
    routes = {"scatter": order, "weights": topk_weights.flatten()}
    tilewright.grouped_gemm(hidden, down.mT, offsets, **routes, out=y, backend=backend)
    return y.unflatten(0, topk_ids.shape)


def layer_inputs(tokens, device):
    generator = torch.Generator(device).manual_seed(0)
    shapes = {"x": (tokens, 64), "up": (4, 32, 64), "down": (4, 64, 32)}
    ids = torch.randint(-1, 4, (tokens, 2), generator=generator, device=device)
    return {
        name: small_integers(shape, E4M3, generator).half() for name, shape in shapes.items()
    } | {
        "topk_ids": ids,
        "topk_weights": small_integers((tokens, 2), torch.float32, generator),
    }


def test_an_expert_layer_with_experts_on_other_gpus(backend, device):
    inputs = layer_inputs(9, device)
    x, up, down, ids, weights = copied(inputs).values()
    parts = torch.einsum("tk,tjhk,tjnh->tjn", x.double(), up[ids].double(), down[ids].double())
    expected = parts * (weights * (ids >= 0))[..., None]
    harness.assert_within(expert_layer(lambda: None, **inputs, backend=backend), expected, 0)


@harness.gpu_kernels
@each_width
@pytest.mark.parametrize("rows", [2, 300])
def test_a_call_waits_for_the_one_ahead(rows, dtype, backend, device):
    """The second reads what the first writes, and the third overwrites what the second reads."""
    first = make_inputs(Case([rows] * 8, 256, 4096, dtype), device)
    second = make_inputs(Case([rows] * 8, 1024, 256), device)

    def chain(between, first, second):
        for _ in range(2):
            hidden = tilewright.grouped_gemm(**first, backend=backend)
            between()
            tilewright.grouped_gemm(**second | {"a": hidden}, backend=backend)
            between()
            first = first | {"b": first["b"][:4], "offsets": first["offsets"][4:]}
            first |= {"scale_b": first["scale_b"][:4]} if dtype == E4M3 else {}

    harness.assert_chain_keeps_its_order(chain, {"first": first, "second": second})


@each_width
def test_a_benchmark_case_and_its_plain_form_agree_with_the_oracle(dtype, device):
    case = workload(2, 8, 128, 128, dtype, device)
    inputs = case.inputs()
    expected = case.expected(inputs)
    for step in case.plain(inputs), case.ours(tilewright, inputs, None):
        inputs["out"].zero_()
        assert case.error(step(), expected) < case.tolerance
