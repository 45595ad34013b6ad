"""GEMM's values: real data against the oracle, cases worked out on paper, and properties."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright
from kernels.gemm import bounds, cases
from kernels.gemm.cases import BF16, E4M3, FP16, FP32, INT8, UINT8, Case, fused, make_inputs
from tests import harness
from tests.gemm import support
from tests.gemm.support import assert_case, on_gpu
from tilewright import GemmConfig

each_pair = pytest.mark.parametrize(("a", "b"), cases.PAIRS, ids=cases.NAMES.get)
each_activation = pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])


def matrix(values, dtype, device):
    return torch.tensor(values, dtype=cases.FP64).to(dtype).to(device)


@pytest.mark.sanitizer
@each_pair
def test_every_pair_of_types_gives_its_default_output(a, b, backend, device):
    inputs = make_inputs(Case(16, 48, 144, a, b), device)
    got = tilewright.gemm(inputs["a"], inputs["b"], backend=backend)
    assert (got.dtype, got.stride()) == (cases.PAIRS[a, b], (48, 1))
    support.assert_near_oracle(got, inputs)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case(16, a=BF16),
        Case(16, a=BF16, out=FP32),
        Case(16, a=FP16, out=BF16),
        Case(16, a=FP32),
        Case(16, a=FP32, out=FP16, allow_tf32=True),
        Case(16, a=cases.FP64),
        Case(16, a=E4M3, out=FP16),
        Case(16, a=cases.E5M2, b=E4M3, out=FP32),
        Case(16, a=INT8),
        Case(16, a=INT8, out=BF16),
        Case(16, a=UINT8, b=INT8, out=FP32),
        Case(16, a=BF16, b=INT8),
        Case(40, a=BF16, batch=2),
        Case(3, 5, 7, FP16),
    ],
    ids=str,
)
def test_the_whole_epilogue(case, backend, device):
    assert_case(fused(case), backend, device)


@each_activation
@pytest.mark.parametrize("dtype", [BF16, FP32, cases.FP64], ids=cases.NAMES.get)
def test_each_activation(activation, dtype, backend, device):
    assert_case(Case(16, 48, 32, dtype, alpha=0.4, activation=activation), backend, device)


@pytest.mark.parametrize("given_name", ["c", "scale_a", "scale_b", "bias"])
def test_each_part_of_the_epilogue_alone(given_name, backend, device):
    absent = dict.fromkeys({"c", "scale_a", "scale_b", "bias"} - {given_name})
    case = fused(Case(16, 48), None)
    assert_case(case, backend, device, **absent, beta=case.beta * (given_name == "c"))


@pytest.mark.parametrize("shapes", [((), (1, 48)), ((16, 1), (1,)), ((1, 1), (1, 1, 1))], ids=str)
def test_a_scale_may_be_one_value(shapes, backend, device):
    scale_a, scale_b = (torch.randn(shape, device=device) for shape in shapes)
    assert_case(Case(16, 48, a=E4M3), backend, device, scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize(("out", "bias"), [(BF16, FP32), (FP32, BF16)], ids=cases.NAMES.get)
def test_a_bias_may_have_another_type(out, bias, backend, device):
    values = torch.randn(48, device=device).to(bias)
    assert_case(Case(16, 48, out=out), backend, device, bias=values)


@pytest.mark.parametrize("shared", ["a", "b"])
def test_a_plain_operand_serves_the_whole_batch(shared, backend, device):
    inputs = make_inputs(fused(Case(16, 48, batch=3)), device) | {"out": None}
    support.assert_right(inputs | {shared: inputs[shared][1]}, backend)


@pytest.mark.parametrize(
    "case",
    [
        *(Case(m, 16, 64) for m in (1, 17, 32, 33, 65)),
        *(Case(8, 16, k) for k in (1016, 1024, 1544)),
        Case(9 * 64 + 1, 72, 8),
        *(on_gpu(Case(m, 1032, 2056)) for m in (1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257)),
        *(on_gpu(Case(m, 4104, 520)) for m in (256, 257, 1025)),
        *(on_gpu(Case(m, 2064, 1040, a)) for m in (1, 33, 129, 1100) for a in (E4M3, INT8)),
        on_gpu(Case(1100, 2064, 272, E4M3, BF16)),
        on_gpu(Case(1100, 2064, 272, FP16, UINT8)),
        on_gpu(Case(1100, 2064, 272, UINT8)),
        on_gpu(Case(1100, 2064, 272, FP32, allow_tf32=True)),
    ],
    ids=str,
)
def test_both_sides_of_the_sizes_that_choose_a_kernel(case, backend, device):
    assert_case(fused(case, "gelu"), backend, device)


@pytest.mark.backends("triton")
def test_tritons_largest_tile_on_a_small_product(backend, device, monkeypatch):
    from tilewright.ops.gemm.triton import tiles

    monkeypatch.setattr(tiles, "_BUSY_PROGRAMS", 2)
    assert_case(fused(Case(130, 136, 72)), backend, device)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("name", cases.NAMED)
def test_the_benchmarks_cases(name, backend, device):
    inputs = make_inputs(cases.NAMED[name], device)
    tilewright.gemm(**inputs, backend=backend)
    spread = cases.some_rows(inputs, slice(None, None, 1 + inputs["a"].shape[-2] // 500 * 2))
    support.assert_near_oracle(spread["out"], spread)
    assert not inputs["out"].isnan().any()


@pytest.mark.parametrize(
    ("mode", "parts"),
    [("serial", 3), ("serial", 40), ("parallel", 3), ("parallel", 40), ("stream_k", 1)],
)
def test_a_split_applies_the_epilogue_once(parts, mode, backend, device):
    config = GemmConfig(split_k=parts, split_k_mode=mode)
    assert_case(fused(Case(16, 48, 520, batch=2)), backend, device, config=config)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_split_accumulates_in_fp32(mode, backend, device):
    """The halves sum to 1028 and -1024, and the first is not a bf16."""
    a = torch.ones(16, 512, dtype=BF16, device=device)
    b = torch.full((16, 512), 4, dtype=BF16, device=device)
    b[:, 0], b[:, 256:] = 8, -4
    got = tilewright.gemm(a, b.T, config=GemmConfig(split_k=2, split_k_mode=mode), backend=backend)
    assert (got == 4).all()


def test_a_case_worked_out_on_paper(backend, device):
    def fp32(values):
        return matrix(values, FP32, device)

    got = tilewright.gemm(
        fp32([[1, 2], [3, 4]]),
        fp32([[1, 0, -1], [0, 1, 1]]),  # the product is [[1, 2, 1], [3, 4, 1]]
        fp32([[1, 1, -9], [0, 2, 0]]),
        alpha=2,
        beta=3,
        scale_a=fp32([[1], [10]]),
        scale_b=fp32([[1, 0.5, 4]]),
        bias=fp32([100, 200, 1]),
        activation="relu",
        backend=backend,
    )
    assert got.tolist() == [[105, 205, 0], [160, 246, 81]]


def test_gelu_is_the_exact_one_and_not_that_of_tanh(backend, device):
    x = matrix([[-2.7]], FP32, device)  # where the two are 5% apart
    got = tilewright.gemm(x, torch.ones_like(x), activation="gelu", backend=backend)
    assert got.item() == pytest.approx(-2.7 * math.erfc(2.7 / math.sqrt(2)) / 2, rel=1e-3)


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_fp32_stays_exact_whatever_torch_is_told(precision, backend, device):
    a = torch.full((64, 64), 1 + 2**-12, device=device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device.type, BF16):
            got = tilewright.gemm(a, torch.eye(64, device=device), backend=backend)
    finally:
        torch.set_float32_matmul_precision(before)
    harness.assert_same_bits(got, a)


def test_fp64_keeps_every_bit_of_alpha_and_beta(backend, device):
    one = torch.ones(1, 1, dtype=cases.FP64, device=device)
    got = tilewright.gemm(one, one, one, alpha=1 + 2**-40, beta=1 + 2**-45, backend=backend)
    assert got.item() == 2 + 2**-40 + 2**-45


def test_the_result_is_rounded_once_and_to_even(backend, device):
    """bf16 steps by 2 here. Rounding 257 before adding the bias would give 256 and not 258."""
    a = matrix([[256, 1], [256, 3]], BF16, device)
    b, bias = matrix([[1, 1], [1, 1]], BF16, device), matrix([0, 0.5], BF16, device)
    assert tilewright.gemm(a, b, bias=bias, backend=backend).tolist() == [[256, 258], [260, 260]]


@pytest.mark.parametrize("rows", [1, on_gpu(64), on_gpu(2048)])
def test_a_long_fp8_sum_loses_at_most_one_run(rows, backend, device):
    a = torch.ones(rows, 8192, device=device)
    a[:, 0] = 256
    a = a.to(E4M3)
    got = tilewright.gemm(a, a.T, out_dtype=FP32, backend=backend)
    assert ((got - 73727).abs() < bounds.FP8_RUN).all()


@pytest.mark.parametrize(("a", "b"), [(INT8, INT8), (UINT8, UINT8), (UINT8, INT8)], ids=str)
def test_integer_sums_are_exact_past_fp32(a, b, backend, device):
    left, right = (255 if dtype == UINT8 else -127 for dtype in (a, b))
    inputs = make_inputs(Case(16, 16, 1056, a, b, alpha=3, beta=1), device)
    inputs["a"].fill_(left)[:, 0] = 0
    inputs["b"].fill_(right)
    inputs["c"].fill_(2**24 + 1)
    assert (support.result(inputs, backend) == 3 * 1055 * left * right + 2**24 + 1).all()


@pytest.mark.parametrize(
    ("a", "b", "k"), [(255, 255, 33026), (255, -128, 65794), (-128, -128, 2**17)]
)
def test_an_integer_sum_past_int32_is_right_in_a_float(a, b, k, backend, device):
    a, b = (torch.full([1, k], x, dtype=UINT8 if x > 0 else INT8, device=device) for x in (a, b))
    expected = (a.double() @ b.double().T).float()
    assert tilewright.gemm(a, b.T, out_dtype=FP32).equal(expected)
    if backend != "torch":
        with pytest.raises(ValueError, match=f"int32 sums take K up to {k - 1}, not {k}"):
            tilewright.gemm(a, b.T, out_dtype=FP32, backend=backend)


def test_an_integer_alpha_keeps_all_its_bits(backend, device):
    one = torch.ones(1, 1, dtype=INT8, device=device)
    got = tilewright.gemm(one, one, alpha=2**24 + 1, backend=backend)
    assert (got.dtype, got.item()) == (cases.INT32, 2**24 + 1)


@pytest.mark.parametrize("wide", [BF16, FP16], ids=cases.NAMES.get)
@pytest.mark.parametrize("narrow", [E4M3, cases.E5M2, INT8, UINT8], ids=cases.NAMES.get)
def test_every_byte_of_a_mixed_operand_keeps_its_value(narrow, wide, backend, device):
    """Subnormals, infinities and NaN are among them."""
    b = torch.zeros(256, 16, dtype=UINT8, device=device)
    b[:, 0] = torch.arange(256, device=device)
    b, a = b.view(narrow).T, torch.ones(1, 16, dtype=wide, device=device)
    harness.assert_within(tilewright.gemm(a, b, backend=backend), b[:1].double(), 0)


@each_activation
def test_a_nan_stays_in_its_row(activation, backend, device):
    inputs = make_inputs(Case(16, 48, activation=activation), device)
    inputs["a"][5, 100] = torch.nan
    got = support.result(inputs, backend)
    assert got[5].isnan().all() and got.isnan().sum() == 48


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_activations_of_huge_values(activation, backend, device):
    a = matrix([[-1e30], [-200], [0], [200], [1e30]], BF16, device)
    got = tilewright.gemm(a, a.new_ones(1, 1), activation=activation, backend=backend)
    harness.assert_within(got, a.clamp_min(0), 1e-30)


def test_only_the_last_rounding_can_overflow_fp16(backend, device):
    a = torch.full((16, 64), 256, dtype=FP16, device=device)
    assert (tilewright.gemm(a, a.T, alpha=2**-12, backend=backend) == 1024).all()
    assert (tilewright.gemm(a, a.T, backend=backend) == torch.inf).all()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: {"alpha": x["alpha"] ** 2},
        lambda x: {"a": x["a"][:, 1:], "b": x["b"][1:]},
        lambda x: {"a": x["a"].half().float()},  # as tf32 would
        lambda x: {"bias": x["bias"].bfloat16().float()},
        lambda x: {"activation": "gelu"},
    ],
    ids=["alpha_twice", "a_product_lost", "tf32", "short_bias", "another_activation"],
)
def test_the_bound_refuses_a_wrong_kernel(fault, device):
    inputs = make_inputs(fused(Case(a=FP32)), device)
    with pytest.raises(AssertionError, match="past its bound"):
        support.assert_near_oracle(support.result(inputs | fault(inputs), "torch"), inputs)


def test_the_bound_refuses_truncation(device):
    inputs = make_inputs(Case(), device)
    bits = bounds.exact(inputs, BF16).float().view(torch.int32)
    truncated = (bits & -0x10000).view(FP32).to(BF16)
    with pytest.raises(AssertionError, match="past its bound"):
        support.assert_near_oracle(truncated, inputs)


# Few types and layouts, as each is a kernel to compile.
random_cases = st.builds(
    Case,
    m=st.integers(1, 70),
    n=st.integers(1, 70),
    k=st.integers(0, 130),
    a=st.sampled_from([FP16, INT8]),
    layouts=st.sampled_from(["rcrr", "crcc"]),
    batch=st.sampled_from([None, 1, 2]),
)


@given(case=random_cases, alpha=st.integers(-3, 3), beta=st.integers(-3, 3), bias=st.booleans())
def test_any_size_is_right(case, alpha, beta, bias, backend, device):
    assert_case(replace(case, alpha=alpha, beta=beta, bias=bias), backend, device)


@given(case=random_cases, cut=st.floats(0, 1))
def test_two_calls_over_the_halves_of_k_equal_one(case, cut, backend, device):
    case = replace(case, m=min(case.m, 9), n=min(case.n, 9))
    inputs = make_inputs(case, device, draw=cases.small_integers)
    a, b, out, k = inputs["a"], inputs["b"], inputs["out"], round(cut * case.k)
    tilewright.gemm(a[..., :k], b[..., :k, :], out=out, backend=backend)
    tilewright.gemm(a[..., k:], b[..., k:, :], out, beta=1, out=out, backend=backend)
    assert torch.equal(out, bounds.exact(inputs, out.dtype).to(out.dtype))
