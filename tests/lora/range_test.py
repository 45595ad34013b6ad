"""In fp16, only the inputs and the result need to fit: what lies between has fp32's range."""

import pytest
import torch

from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

FP16 = torch.float16
CASES = [
    pytest.param(Case(11, 1, 2, 16, 64, (24, 40), FP16), id="rank_16"),
    pytest.param(Case(70, 1, 2, 24, 72, (40,), FP16), id="large_tiles"),
    pytest.param(Case(7, 1, 2, 67, 33, (19,), FP16), id="strided"),
    *(
        pytest.param(case, id=str(case), marks=pytest.mark.gpu)
        for case in (
            Case(8, 1, 4, 16, 4096, (1024, 264), FP16),
            Case(40, 1, 4, 64, 4096, (1024, 264, 8), FP16),
            Case(40, 1, 4, 136, 1024, (264,), FP16),
            *(Case(2100, 1, 4, rank, 1024, (264, 8), FP16) for rank in (8, 32, 64, 136)),
        )
    ),
]


def by_turns(*exponents, axis):
    """Powers of two that alternate along one axis, counted from the last."""

    def factors(tensor):
        turns = torch.arange(tensor.shape[axis]) % len(exponents)
        return (
            (2.0 ** torch.tensor(exponents))[turns].view(-1, *[1] * (-1 - axis)).to(tensor.device)
        )

    return factors


# What each input is multiplied by. Otherwise x, the intermediate, y and the update are about 1.
EXTREMES = {
    "large_x_and_scale": {"x": 4000, "scale": 8, "b": 2**-6},
    "large_scale": {"scale": 2**24, "b": 2**-14},
    "large_x_and_a": {"x": 8000, "a": 100, "b": 2**-12},
    "small_x_and_a": {"x": 2**-12, "a": 2**-10, "b": 2**13, "y": 2**-10},
    "small_scale": {"scale": 2**-26, "b": 2**13, "y": 2**-14},
    "unlike_adapters": {
        "scale": by_turns(20, -24, axis=-1),
        "b": by_turns(-12, 13, axis=-3),
        "y": 2**-11,
    },
    "unlike_tokens": {"x": by_turns(13, -14, 0, axis=-2), "scale": 64, "b": 2**-9, "y": 2**-14},
    "unlike_ranks": {
        "a": by_turns(-14, 15, axis=-2),
        "scale": 2**22,
        "b": by_turns(0, -torch.inf, axis=-1),
    },
}


def extreme_inputs(case, device, extreme):
    def multiplied(tensor, factor):
        return (tensor.float() * (factor(tensor) if callable(factor) else factor)).to(tensor.dtype)

    inputs = lora.mixed_inputs(case, device)
    for name, factor in EXTREMES[extreme].items():
        if name in ("a", "b"):
            inputs[name] = [multiplied(weights, factor) for weights in inputs[name]]
        else:
            inputs[name] = multiplied(inputs[name], factor)
    return inputs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("extreme", EXTREMES)
def test_an_intermediate_outside_fp16s_range(extreme, case, backend, device):
    ops = lora.OPS if harness.ON_GPU else ("expand", "apply")
    lora.assert_right(lora.poisoned(extreme_inputs(case, device, extreme)), backend, ops=ops)


@harness.kernels_only
@pytest.mark.parametrize("case", CASES)
def test_a_token_keeps_its_invariant_bits_beside_far_larger_ones(case, backend, device):
    inputs, small = extreme_inputs(case, device, "unlike_tokens"), slice(1, 8, 3)
    with harness.batch_invariant():
        whole = lora.result("apply", backend, inputs)
        part = lora.result("apply", backend, lora.some_tokens(inputs, small))
    assert whole.isfinite().all()
    harness.assert_same_bits(part, whole[small])


@pytest.mark.parametrize("bits", [0x7F800000, 0x7F800001, 0x7FFFFFFF, -1], ids=hex)
def test_rounding_does_not_make_an_intermediate_finite(bits, backend, device):
    inputs = lora.make_inputs(Case(2, 1, 1, 16, 8, (24,), FP16), device, ids=[0, 0])
    inputs["hidden"].view(torch.int32)[0, 1, 5] = bits
    y = lora.result("expand", backend, inputs)
    assert y[0].isfinite().all() and not y[1].isfinite().any()
