"""`lora_linear` against the oracle, element by element."""

from itertools import product

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tilewright
from kernels.lora.cases import HALF_DTYPES, Case
from tests import harness
from tests.lora import linear_support as linear
from tests.lora import support as lora
from tests.lora.linear_support import SMALL, assert_right, each_case, make_inputs, result

TOKENS = (1, 7, 33, 100, 128, 200, 300, 700, 2100)
# K and the slices. Most edges fall inside tiles, and a long K with few columns is split.
LAYERS = {
    "qkv": (4096, (4096, 1024, 1024)),
    "gate_up": (2048, (5512, 5512)),
    "down": (14336, (4096,)),
    "narrow": (8192, (520,)),
    "four": (1000, (1000, 264, 8, 776)),
    "slivers": (4104, (8, 16, 24, 2040)),
}
RANKS, SLOTS = (8, 16, 24, 32, 48, 64, 72, 128, 136, 256), (1, 2, 8, 32, 33, 64)


def poisoned_inputs(case, device, *, runs=False, **options):
    ids = {"ids": linear.ids_in_runs(case)} if runs else {}
    return lora.poisoned_adapters(make_inputs(case, device, **ids, **options))


# Shapes


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, 1, 8, 8, (8,)),
        Case(19, 1, 5, 24, 72, (40, 8, 16), torch.float16),
        Case(5, 1, 100, 5, 19, (3, 1, 7, 2, 9, 4)),
        Case(3, 1, 2, 256, 16, (8,)),
        *(
            pytest.param(Case(tokens, 1, 2, rank, 1032, (136, 8, 200)), marks=pytest.mark.gpu)
            for tokens, rank in ((33, 16), (50, 72), (800, 24))
        ),
    ],
    ids=str,
)
def test_a_small_layer(case, backend, device):
    assert_right(backend, poisoned_inputs(case, device))


@pytest.mark.gpu
def test_a_small_layer_in_more_clusters_than_synccheck_takes(backend, device):
    assert_right(backend, poisoned_inputs(Case(100, 1, 2, 72, 1032, (136, 8, 200)), device))


@harness.gpu_kernels
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_models_layer(layer, tokens, backend, device):
    case = Case(tokens, 1, 8, 16, *LAYERS[layer])
    assert_right(backend, poisoned_inputs(case, device))
    plain = {"scale": 1.0, "ranks": None, "bias": None, "out": None}
    assert_right(backend, poisoned_inputs(case, device, runs=True, **plain))


@harness.gpu_kernels
@pytest.mark.parametrize(
    ("tokens", "layer", "rank", "slots", "runs"),
    harness.sample(product(TOKENS, LAYERS, RANKS, SLOTS, (False, True)), 60),
)
def test_ranks_and_slots(tokens, layer, rank, slots, runs, backend, device):
    case = Case(tokens, 1, slots, rank, *LAYERS[layer])
    assert_right(backend, poisoned_inputs(case, device, runs=runs))


@harness.gpu_kernels
@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize(
    "change",
    [
        {"adapters": 65},
        {"adapters": 100},
        {"rank": 4},
        {"rank": 20},
        {"rank": 512},
        {"dtype": torch.float16},
        {"widths": (264,) * 5},
        {"widths": (264,) * 6},
        {"widths": (1001, 135)},
        {"widths": (264, 0, 776)},
        {"k": 1027},
    ],
    ids=str,
)
def test_at_the_edge_of_what_cuda_fuses(change, tokens, backend, device):
    case = Case(tokens, 1, 64, 16, 2048, (1000, 264, 8, 776))._replace(**change)
    assert_right(backend, poisoned_inputs(case, device))


@hypothesis.settings(max_examples=40 if harness.ON_GPU else 8)
@hypothesis.given(st.data())
def test_any_call(backend, device, data):
    def size(on_cpu, on_gpu, unit=1):
        return unit * data.draw(st.integers(1, (on_gpu if harness.ON_GPU else on_cpu) // unit))

    def maybe(value):
        return data.draw(st.sampled_from([value, None]))

    unit = data.draw(st.sampled_from([8, 8, 8, 1]))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.bfloat16, *HALF_DTYPES]))
    widths = tuple(size(48, 3000, unit) for _ in range(size(3, 5)))
    sizes = size(4, 70), size(24, 136, unit), size(80, 6000, unit)
    case = Case(size(20, data.draw(st.sampled_from([130, 900]))), 1, *sizes, widths, dtype)
    torch.manual_seed(data.draw(st.integers(0, 999)))
    ranks = torch.randint(-1, case.rank + 2, (len(widths), case.adapters)).int().to(device)
    packed = data.draw(st.booleans())
    options = {"ranks": maybe(ranks[0] if packed else ranks), "packed": packed}
    inputs = poisoned_inputs(case, device, runs=data.draw(st.booleans()), **options)
    assert_right(backend, inputs | {name: maybe(inputs[name]) for name in ("bias", "out")})


@pytest.mark.backends("torch")
def test_fp32(backend, device):
    assert_right(backend, poisoned_inputs(SMALL._replace(dtype=torch.float32), device))


# Options


def test_the_defaults_by_hand(backend, device):
    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.bfloat16, device=device)

    a, b = (full(1, 2, 8, 16), full(-1, 2, 8, 16)), (full(1, 2, 8, 8), full(0.5, 2, 16, 8))
    b[0][1] = 0.25
    plan = tilewright.LoraPlan(2, 3, device)
    lora.update(plan, lora.indices([1, -1, 0], device))
    y = tilewright.lora_linear(full(1, 3, 16), full(2, 24, 16), a, b, plan, backend=backend)
    assert y.tolist() == [[64] * 8 + [-32] * 16, [32] * 24, [160] * 8 + [-32] * 16]


@each_case(linear.FUSED)
@pytest.mark.parametrize("absent", ["bias", "out", "ranks", "scales"])
def test_without_an_option(absent, case, backend, device):
    option = {"scale": -0.75} if absent == "scales" else {absent: None}
    assert_right(backend, poisoned_inputs(case, device, **option))


@each_case(linear.ON_GPU)
@pytest.mark.parametrize("packed", [False, True])
def test_one_rank_for_all_slices_is_clamped(packed, case, backend, device):
    choices = torch.tensor([case.rank - 3, 0, (1 << 31) - 1, 1, -(1 << 31), 8, 9])
    ranks = lora.indices(choices[torch.arange(case.adapters) % len(choices)], device)
    assert_right(backend, poisoned_inputs(case, device, ranks=ranks, packed=packed))


@each_case(linear.FUSED)
def test_weights_stacked_as_in_vllm(case, backend, device):
    inputs = poisoned_inputs(case, device)
    assert_right(backend, inputs | {name: [x[:, None] for x in inputs[name]] for name in "ab"})


# Who gets what


@each_case(linear.ON_GPU)
@pytest.mark.parametrize("who", ["nobody", "out_of_range", "the_last_token"])
def test_the_base_model_gets_the_bare_layer(who, case, backend, device):
    ids = torch.full((case.tokens,), -1)
    if who == "out_of_range":
        choices = torch.tensor([case.adapters, -2, 1 << 32, 0, 64, -(1 << 40), (1 << 31) - 1])
        ids = choices[torch.arange(case.tokens) % len(choices)]
    if who == "the_last_token":
        ids[-1] = case.adapters - 1
    assert_right(backend, poisoned_inputs(case, device, ids=ids))


@each_case(linear.ON_GPU)
@pytest.mark.parametrize("name", ["x", "a", "b", "scale"])
def test_a_value_that_is_not_finite_reaches_nobody_else(name, case, backend, device, interpreted):
    """It is in one token, or in one adapter, and for `a` and `b` only in the last slice."""
    inputs = make_inputs(case, device, ranks=None)
    token = case.tokens // 2
    inputs["ids"][token] = 0
    reached = torch.zeros_like(inputs["out"], dtype=torch.bool)
    first_column = -case.widths[-1] if name in ("a", "b") else 0
    reached[token if name == "x" else inputs["ids"] == 0, first_column:] = True
    clean = result(backend, inputs)
    for value in (torch.nan,) if interpreted else (torch.nan, torch.inf):
        spoilt = inputs[name][-1] if name in ("a", "b") else inputs[name]
        kept, spoilt[token if name == "x" else 0] = spoilt.clone(), value
        y = result(backend, inputs)
        spoilt.copy_(kept)
        assert not y[reached].isfinite().any()
        harness.assert_same_bits(y.masked_fill(reached, 0), clean.masked_fill(reached, 0))


@each_case(linear.ON_GPU)
def test_what_an_earlier_call_left_in_scratch_has_no_effect(case, backend, device):
    inputs = poisoned_inputs(case, device)
    everywhere = {"x": inputs["x"] * torch.nan, "ids": torch.zeros_like(inputs["ids"])}
    assert result(backend, inputs | everywhere | {"ranks": None}).isnan().all()
    assert_right(backend, inputs)


# What each input is multiplied by. Otherwise x, the intermediate, y and the update are about 1.
EXTREMES = {
    "large_x_and_scale": {"x": 4000, "weight": 2**-4, "scale": 8, "b": 2**-6},
    "large_scale": {"scale": 2**24, "b": 2**-14},
    "small_x_and_a": {"x": 2**-12, "a": 2**-10, "b": 2**13, "bias": 2**-10},
    "small_scale": {"scale": 2**-26, "b": 2**13, "weight": 2**-7, "bias": 2**-14, "x": 2**-2},
}


@each_case({name: linear.FUSED[name] for name in ("decode", "prefill")})
@pytest.mark.parametrize("extreme", EXTREMES)
def test_an_intermediate_outside_fp16s_range(extreme, case, backend, device):
    inputs = make_inputs(case._replace(dtype=torch.float16), device)
    for name, factor in EXTREMES[extreme].items():
        for tensor in inputs[name] if name in ("a", "b") else [inputs[name]]:
            tensor.mul_(factor)
    assert_right(backend, lora.poisoned_adapters(inputs))
    assert inputs["out"].isfinite().all()
