"""What the LoRA ops compute, on every back end."""

from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tilewright
from kernels.lora.cases import HALF_DTYPES, Case
from tests import harness
from tests.lora import support as lora
from tests.lora.support import NAN, OPS, assert_right, make_inputs, mixed_inputs, poisoned, result

FP16, BF16 = HALF_DTYPES
SMALL = Case(7, 1, 2, 16, 64, (24, 40))
either_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["fp16", "bf16"])

# Between them these reach both sizes of tile, each class of rank, the vectorised and the strided
# loads, a split K, and more slices than a launch takes.
PATHS = {
    "small_tiles_rank_8": Case(5, 1, 2, 8, 1096, (136, 8), FP16),
    "small_tiles_rank_32": Case(37, 1, 3, 32, 72, (40, 24), BF16),
    "small_tiles_rank_72": Case(5, 1, 2, 72, 264, (264,), FP16),
    "large_tiles_rank_16": Case(140, 1, 1, 16, 1032, (136, 24), BF16),
    "large_tiles_rank_24": Case(130, 1, 2, 24, 72, (40, 8), FP16),
    "large_tiles_rank_136": Case(70, 1, 1, 136, 136, (72, 40), BF16),
    "strided_rank_3": Case(5, 1, 2, 3, 1027, (131, 1), BF16),
    "strided_rank_17": Case(40, 1, 1, 17, 33, (35, 7), FP16),
    "strided_rank_65": Case(5, 1, 2, 65, 70, (9,), BF16),
    "nine_slices": Case(2, 1, 1, 16, 40, (8, 16, 8, 24, 8, 8, 32, 8, 16), FP16),
    "largest_rank": Case(2, 1, 1, 512, 40, (16,) * (4 if harness.ON_GPU else 1), BF16),
}


def assert_right_in_guards(inputs, backend, ops=OPS):
    guards = harness.Guards()

    def place(name, tensor, written):
        return guards.place(tensor, written=written)

    assert_right(inputs, backend, ops=ops, place=place)
    guards.assert_intact()


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", PATHS)
def test_every_path(path, backend, device):
    case = PATHS[path]
    hidden_dtype = case.dtype if list(PATHS).index(path) % 3 == 1 else torch.float32
    assert_right(poisoned(mixed_inputs(case, device, hidden_dtype=hidden_dtype)), backend)


@pytest.mark.gpu
@either_half
@pytest.mark.parametrize("path", PATHS)
def test_every_path_keeps_to_its_buffers(path, dtype, backend, device):
    case = PATHS[path]._replace(dtype=dtype)
    assert_right_in_guards(poisoned(mixed_inputs(case, device)), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [15, 16, 17, 32, 33, 63, 64, 65, 127, 129, 1023, 1025])
def test_both_sides_of_each_tile_boundary(tokens, backend, device):
    case = Case(tokens, 1, 2, 16, 1024, (256, 72))
    assert_right(make_inputs(case, device, ids=[1] * tokens), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 32, 64])
@pytest.mark.parametrize(("tokens", "adapters"), [(32, 8), (256, 32), (2048, 8)])
def test_a_model_sized_projection_with_true_ranks(tokens, adapters, rank, backend, device):
    case = Case(tokens, 1, adapters, rank, 4096, (4096, 1024, 1024))
    assert_right(poisoned(mixed_inputs(case, device)), backend, ops=("shrink", "apply"))


@pytest.mark.backends("torch")
def test_fp32(backend, device):
    assert_right(mixed_inputs(SMALL._replace(dtype=torch.float32), device), backend)


@hypothesis.settings(max_examples=15 if harness.ON_GPU else 8)
@hypothesis.given(st.data())
def test_any_shape(backend, device, data):
    def sizes(limit):
        return st.integers(0, limit // unit).map(lambda count: count * unit)

    unit, adapters = data.draw(st.sampled_from([8, 1])), data.draw(st.integers(1, 3))
    ids = data.draw(st.lists(st.integers(-1, adapters), min_size=1, max_size=40))
    rank, k = data.draw(sizes(24)) + unit, data.draw(sizes(150)) + unit
    widths = data.draw(st.lists(sizes(140), min_size=1, max_size=3))
    ranks = data.draw(st.lists(st.integers(-1, rank + 1), min_size=adapters, max_size=adapters))
    case = Case(len(ids), 1, adapters, rank, k, tuple(widths))
    options = {"ids": ids, "ranks": lora.indices(ranks, device), "offset": data.draw(sizes(16))}
    inputs = poisoned(mixed_inputs(case, device, **options))
    assert_right(inputs, backend, ops=OPS if harness.ON_GPU else [data.draw(st.sampled_from(OPS))])


# Conventions, worked out on paper.


def filled(case, device, value, **options):
    inputs = make_inputs(case, device, scale=1.0, **options)
    for tensor in (inputs["x"], inputs["y"], inputs["hidden"], *inputs["a"], *inputs["b"]):
        tensor.fill_(value)
    return inputs


def test_all_ones(backend, device):
    inputs = filled(Case(5, 1, 4, 8, 16, (8,)), device, 1, ids=[-1, 0, 1, 2, 3])
    assert result("apply", backend, inputs).tolist() == [[1] * 8] + [[129] * 8] * 4


def test_one_hot(backend, device):
    inputs = filled(Case(2, 1, 2, 8, 16, (8, 16)), device, 0, ids=[0, 1], offset=8)
    inputs["scale"] = torch.tensor([100.0, 0.5], device=device)
    inputs["x"][:, 11], inputs["a"][1][1, 5, 11], inputs["b"][1][1, 13, 5] = 3, 4, 7
    hidden, y = result("shrink", backend, inputs), result("apply", backend, inputs)
    assert (hidden.nonzero().tolist(), hidden.sum()) == ([[1, 1, 5]], 6)
    assert (y.nonzero().tolist(), y.sum()) == ([[1, 8 + 8 + 13]], 42)


def test_defaults(backend, device):
    inputs = filled(Case(1, 1, 1, 8, 16, (8,), FP16), device, 1)
    x, a, b, y, hidden = (inputs[name] for name in ("x", "a", "b", "y", "hidden"))
    plan = tilewright.LoraPlan(1, 1, device)
    plan.update(inputs["ids"], backend=backend)
    tilewright.lora_shrink(x, a, hidden, plan, backend=backend)
    tilewright.lora_expand(hidden, b, y, plan, backend=backend)
    tilewright.lora_apply(x, tuple(a), tuple(b), y, plan, backend=backend)
    assert y.tolist() == [[1 + 128 + 128] * 8]


@pytest.mark.parametrize("scale", [2, 0.0, -0.5])
def test_a_number_as_scale(scale, backend, device):
    assert_right(make_inputs(SMALL, device, ids=[1] * 7, scale=scale), backend, ops=["apply"])


def test_weights_stacked_as_in_vllm(backend, device):
    inputs = mixed_inputs(SMALL, device)
    stacked = {name: [weights[:, None] for weights in inputs[name]] for name in "ab"}
    assert_right({**inputs, **stacked}, backend)


# Padding and empty input.


def test_ranks_are_clamped(backend, device):
    ranks = lora.indices([-(1 << 31), 0, 17, (1 << 31) - 1], device)
    inputs = mixed_inputs(Case(5, 1, 4, 16, 64, (24,)), device, ranks=ranks)
    assert_right(poisoned(inputs), backend)


@pytest.mark.parametrize("ids", [[-1] * 7, [1, 2, -2, 1 << 32, -(1 << 40), (1 << 31) - 1, 1]])
def test_the_base_model_and_ids_out_of_range_are_padding(ids, backend, device):
    assert_right_in_guards(poisoned(mixed_inputs(SMALL, device, ids=ids)), backend)


@pytest.mark.parametrize("op", OPS[1:])
def test_what_is_not_written_keeps_its_bits(op, backend, device):
    """Adding zero would lose the sign of -0 and the payload of a NaN."""
    ranks = lora.indices([[16, 0], [0, 16]], device)
    inputs = make_inputs(SMALL._replace(sequences=3), device, ids=[0, -1, 1], ranks=ranks, offset=8)
    inputs["y"].view(torch.int16)[:, 0::2], inputs["y"].view(torch.int16)[:, 1::2] = -0x8000, 0x7FA5
    y, expected = result(op, backend, inputs), inputs["y"].clone()
    expected[0, 8:32], expected[2, 32:72] = y[0, 8:32], y[2, 32:72]
    if op == "overwrite":
        expected[0, 32:72], expected[2, 8:32] = 0, 0
        assert y[::2, 8:72].isfinite().all()
    harness.assert_same_bits(y, expected)


@pytest.mark.parametrize(
    "empty",
    [
        {"sequences": 0},
        {"adapters": 0},
        {"rank": 0},
        {"k": 0},
        {"widths": (0,)},
        {"widths": (0, 8, 0, 0, 0, 0, 0, 0, 16)},
    ],
    ids=lambda empty: "_".join(map(str, *empty.items())),
)
def test_each_size_may_be_zero(empty, backend, device):
    case = SMALL._replace(sequences=2, adapters=1)._replace(**empty)
    assert_right_in_guards(mixed_inputs(case, device), backend)


# Views and large counts.


@pytest.mark.parametrize(("offset", "widths"), [(3, (24, 40)), (8, (4, 24, 4)), (4, (8, 8))])
def test_slices_that_start_off_a_vector_boundary(offset, widths, backend, device):
    inputs = mixed_inputs(SMALL._replace(widths=widths), device, offset=offset)
    assert_right_in_guards(inputs, backend, ops=["apply"])


def test_slices_with_unlike_strides(backend, device):
    inputs, guards = mixed_inputs(SMALL._replace(widths=(8, 16, 24)), device), harness.Guards()
    for name in "ab":
        layouts = zip(inputs[name], ["compact", "fused", "transposed"], strict=True)
        inputs[name] = [guards.place(*pair) for pair in layouts]
    assert_right(inputs, backend, ops=["apply"])


def test_broadcast_inputs(backend, device):
    inputs = mixed_inputs(SMALL, device)
    for name in ("x", "scale", "ranks"):
        inputs[name] = inputs[name][:1].expand_as(inputs[name])
    for name in "ab":
        inputs[name] = [weights[:1].expand_as(weights) for weights in inputs[name]]
    assert_right(inputs, backend, ops=["apply"])


@pytest.mark.gpu
@pytest.mark.parametrize("adapters", [1, 70_000])
def test_counts_past_65535(adapters, backend, device):
    """Small integers make every sum exact, so that one batched product can be the oracle."""
    inputs = filled(Case(70_000, 1, adapters, 8, 16, (8,)), device, 0)
    x, (a,), (b,) = inputs["x"], inputs["a"], inputs["b"]
    for tensor in (x, a, b):
        tensor.random_(-1, 2)
    ids = inputs["ids"] = torch.randperm(70_000, device=device) % adapters
    hidden = (a[ids].float() * x[:, None]).sum(2)
    assert torch.equal(result("shrink", backend, inputs)[0], hidden)
    assert torch.equal(result("apply", backend, inputs).float(), (b[ids] * hidden[:, None]).sum(2))


@pytest.mark.gpu
def test_the_widest_model(backend, device):
    assert_right(mixed_inputs(Case(5, 1, 2, 32, 128_256, (128_256,)), device), backend)


# Leftovers of earlier calls.


def test_one_plan_through_batches_of_many_sizes(backend, device):
    plan = tilewright.LoraPlan(2, 80, device)
    for ids in ([0, 1] * 40, [1], [], [-1] * 3, [1, -1, 0]):
        inputs = make_inputs(Case(len(ids), 1, 2, 16, 64, (24,)), device, ids=ids)
        with mock.patch.object(lora, "make_plan", return_value=plan):
            assert_right(inputs, backend, ops=["apply"])


def test_new_tensors_and_scales_with_an_old_signature(backend, device):
    for scale in (1.0, -2.0):
        assert_right(make_inputs(SMALL, device, scale=scale), backend, ops=["shrink", "apply"])


def test_a_plan_keeps_its_own_copy_of_the_ids(backend, device):
    inputs = mixed_inputs(SMALL, device)
    plan, expected = lora.make_plan(inputs), result("apply", backend, inputs)
    lora.update(plan, inputs["ids"])
    inputs["ids"].fill_(-1)
    lora.call("apply", backend, plan, **inputs)
    harness.assert_same_bits(inputs["y"], expected)


@pytest.mark.parametrize("op", OPS)
def test_inputs_are_left_alone(op, backend, device):
    inputs = mixed_inputs(SMALL, device)
    after = harness.outcome(lora.make_step(op, backend, inputs), inputs)
    names = [name for name in inputs if name != lora.output_name(op)]
    harness.assert_same_bits([after[name] for name in names], [inputs[name] for name in names])


# Numerical extremes and rounding.


@either_half
@pytest.mark.parametrize("op", ["expand", "apply"])
def test_y_is_rounded_once(op, dtype, backend, device):
    """The update is just over half a step of y. Rounded on its own, it would be a tie, and lost."""
    inputs, step = filled(Case(1, 1, 1, 8, 16, (8,), dtype), device, 1), torch.finfo(dtype).eps
    inputs["x"].fill_(1 / 16)
    inputs["b"][0].zero_()
    inputs["b"][0][..., 0], inputs["b"][0][..., 1] = step / 2, step * step / 4
    assert result(op, backend, inputs).tolist() == [[1 + step] * 8]


@either_half
def test_the_accumulator_is_fp32(dtype, backend, device):
    inputs = filled(Case(1, 1, 1, 8, 4096, (8,), dtype), device, 1)
    inputs["x"][0, 0] = 4096
    assert result("shrink", backend, inputs).tolist() == [[[8191] * 8]]


def test_the_scale_comes_before_any_rounding_to_fp16(backend, device):
    inputs = {**filled(Case(1, 1, 1, 8, 16, (8,), FP16), device, 256), "scale": 2.0**-20}
    assert result("apply", backend, inputs).tolist() == [[256 + 8 * 256] * 8]


def test_parts_of_a_split_sum_may_pass_fp16_and_cancel(backend, device):
    inputs = filled(Case(1, 1, 1, 8, 2048, (8,), FP16), device, 16)
    inputs["x"][0, 1024:] = -16
    assert result("apply", backend, inputs).tolist() == [[16] * 8]


@pytest.mark.parametrize("value", [NAN, float("inf")])
def test_a_token_that_is_not_finite_harms_no_other(value, backend, device):
    inputs = make_inputs(SMALL, device, ids=[1] * 7)
    clean = result("apply", backend, inputs)
    inputs["x"][6, 0] = value
    y = result("apply", backend, inputs)
    harness.assert_same_bits(y[:6], clean[:6])
    assert not y[6].isfinite().any()


# The oracle's bounds are tight enough to matter.


@pytest.mark.parametrize(
    "fault",
    [
        lambda inputs: {"ids": inputs["ids"].clamp(max=0)},
        lambda inputs: {"scale": inputs["scale"] * 1.03},
        lambda inputs: {"ranks": inputs["ranks"] - 1},
        lambda inputs: {"x": inputs["x"].index_fill(1, inputs["ids"].new_zeros(1).long(), 0)},
        lambda inputs: {"y": inputs["y"].zero_()},
    ],
    ids=["wrong_adapter", "scale_3_percent_off", "rank_dropped", "column_dropped", "overwritten"],
)
def test_a_wrong_kernel_fails(fault, device, monkeypatch):
    make_step = lora.make_step

    def make_wrong_step(*arguments):
        return lambda **inputs: make_step(*arguments)(**{**inputs, **fault(inputs)})

    monkeypatch.setattr(lora, "make_step", make_wrong_step)
    inputs = mixed_inputs(Case(16, 1, 2, 256, 2049, (256,)), device)
    with pytest.raises(AssertionError, match="past its bound"):
        assert_right(inputs, "torch", ops=["apply"])
