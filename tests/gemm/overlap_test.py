"""The kernel of large fp8 products, against the oracle and against the bits of another kernel."""

import random
from dataclasses import replace

import pytest
import torch

from kernels.gemm.cases import E4M3, FP16, FP32, Case, make_inputs
from tests import harness
from tests.gemm import support
from tilewright.ops.gemm.cuda.candidates import candidates
from tilewright.ops.gemm.cuda.kernels import PREBUILT

on_cuda = pytest.mark.backends("cuda")
each_kind_of_scales = pytest.mark.parametrize("scales", [None, "single", "vector", "block"])


def kernel_of(schedule, case):
    wanted = schedule, "e4m3", case.scales == "block"
    return next(k for k in PREBUILT if (k.schedule, k.operands.a, k.has_block_scales) == wanted)


@pytest.fixture
def assert_right(choose, backend, device):
    def check(case, change=dict):
        inputs, results = change(make_inputs(case, device)), []
        for schedule in "overlap", "swap_ab":
            choose(kernel_of(schedule, case))
            results.append(support.result(inputs, backend))
        support.assert_near_oracle(results[0], inputs)
        harness.assert_same_bits(*results)

    return check


@pytest.mark.gpu
@on_cuda
class TestOnGpu:
    @pytest.mark.sanitizer
    @pytest.mark.parametrize("scales", ["vector", "block"])
    @pytest.mark.parametrize("k", [256, 640])
    def test_ragged_edges_over_several_waves(self, k, scales, assert_right):
        assert_right(Case(1171, 3528, k, E4M3, scales=scales))

    @each_kind_of_scales
    @pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, 7, 8, 19])
    def test_every_length_of_the_last_turn(self, steps, scales, assert_right):
        assert_right(Case(2090, 3336, 128 * steps, E4M3, scales=scales))

    @each_kind_of_scales
    @pytest.mark.parametrize("seed", range(8))
    def test_drawn_shapes_and_epilogues(self, seed, scales, assert_right):
        draw = random.Random(seed)
        rows = draw.choice([1, 15, 64, 65, 127]) + 128 * draw.randrange(9)
        case = Case(rows, 8 * draw.randint(17, 700), 128 * draw.randint(1, 9), E4M3, scales=scales)
        case = replace(case, out=draw.choice([None, FP16]), alpha=draw.choice([1.0, -0.3]))
        if scales != "block":
            case = replace(case, k=case.k - 16 * draw.randrange(8), bias=draw.random() < 0.5)
        assert_right(replace(case, batch=draw.choice([None, 3])))

    @pytest.mark.parametrize("shared", ["a", "b"])
    def test_one_operand_serves_a_whole_batch(self, shared, assert_right):
        case = Case(330, 264, 512, E4M3, batch=3, scales="block")
        assert_right(case, lambda inputs: inputs | {shared: inputs[shared][0]})

    @pytest.mark.parametrize("name", ["scale_a", "scale_b"])
    @pytest.mark.parametrize("k", [384, 1152])
    def test_block_scales_at_any_strides(self, k, name, assert_right):
        def spread(inputs):
            return inputs | {name: torch.stack([inputs[name].T] * 3, -1)[..., 1].T}

        assert_right(Case(330, 520, k, E4M3, scales="block"), spread)


@pytest.mark.parametrize(
    ("fields", "is_offered"),
    [
        ({}, True),
        ({"bias": True}, True),
        ({"scales": "block"}, True),
        ({"scales": "block", "bias": True}, False),
        ({"k": 128}, True),
        ({"n": 4100}, False),
        ({"out": FP32}, False),
        ({"layouts": "rcrc"}, False),
        ({"beta": 1.0}, False),
        ({"activation": "relu"}, False),
    ],
    ids=str,
)
def test_it_is_offered_only_for_what_it_computes(fields, is_offered):
    problem = support.cuda_problem(replace(Case(4096, 4096, 512, E4M3), **fields))
    assert any(c.kernel.schedule == "overlap" for c in candidates(problem, 132)) == is_offered
