"""Every type, layout and mode through the testbed's exact sweeps."""

import itertools

import pytest

import tilewright
from kernels.gemm.cases import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, PAIRS, UINT8, Case
from tests import harness
from tests.gemm import testbed
from tilewright import GemmConfig

# One of each kind of arithmetic.
KINDS = [
    Case(a=BF16),
    Case(a=FP16, out=FP32),
    Case(a=FP32),
    Case(a=FP32, allow_tf32=True),
    Case(a=FP64),
    Case(a=E4M3),
    Case(a=INT8),
    Case(a=UINT8),
    Case(a=BF16, b=INT8),
    Case(a=E4M3, b=FP16),
]
BYTE_RESULTS = [
    Case(a=INT8, out=INT8),
    Case(a=FP16, out=UINT8, layouts="rccc"),
    Case(a=E4M3, out=E4M3),
    Case(a=BF16, out=E5M2, layouts="rrcr"),
]
LAYOUTS = ["".join(letters) for letters in itertools.product("rc", repeat=4)]


def name(kernel):
    return str(kernel).partition("_")[2]


@pytest.mark.parametrize("kernel", KINDS, ids=name)
def test_the_universal_sweep_in_batches(kernel, backend, device):
    problems = testbed.universal(kernel, modes=["batched"])
    testbed.run(testbed.affordable(problems, 2), backend, device)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize("kernel", [Case(a=BF16), Case(a=INT8)], ids=name)
def test_the_universal_sweep_with_k_split(kernel, mode, backend, device):
    problems = testbed.universal(kernel, modes=[mode])
    testbed.run(testbed.affordable(problems, 5), backend, device)


@pytest.mark.parametrize("alpha", [2**-10, 0.5, 1536], ids=["subnormal", "ties", "saturated"])
@pytest.mark.parametrize("kernel", BYTE_RESULTS, ids=name)
def test_the_universal_sweep_with_8_bit_results(kernel, alpha, backend, device):
    problems = testbed.universal(kernel, alpha=alpha)
    problems = [problem for problem in problems if problem.count in (1, 3)]
    testbed.run(testbed.affordable(problems, 2), backend, device)


@pytest.mark.parametrize("kernel", [Case(a=a, b=b) for a, b in PAIRS], ids=name)
def test_the_multistage_sweep_for_every_pair_of_types(kernel, backend, device):
    testbed.run(testbed.affordable(testbed.multistage(kernel), 1), backend, device)


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_every_layout_with_other_alphas(layouts, backend, device):
    kernel = Case(a=FP16, layouts=layouts)
    problems = testbed.universal(kernel, modes=["batched"], alpha=-0.5, beta=3)
    problems = [problem for problem in problems if problem.count == 2]
    testbed.run(testbed.affordable(problems, 1), backend, device)


@pytest.mark.parametrize("layouts", ["rrrr", "crrr", "cccc"])
@pytest.mark.parametrize("kernel", [Case(a=E4M3), Case(a=INT8), Case(a=FP64)], ids=name)
def test_the_narrowest_and_widest_types_in_other_layouts(kernel, layouts, backend, device):
    problems = testbed.multistage(Case(a=kernel.a, layouts=layouts), alpha=3)
    testbed.run(testbed.affordable(problems, 1), backend, device)


def sizes(problems):
    return [sorted({getattr(problem.case, axis) for problem in problems}) for axis in "mnk"]


def test_the_sweeps_follow_the_config():
    config = GemmConfig(tile=(128, 128, 32), stages=3)
    problems = testbed.universal(Case(a=FP16, b=INT8), config)
    assert sizes(problems) == [[16, 464], [16, 480], [16, 80, 272]]
    assert len(problems) == 2 * 2 * 3 * 3 * 5
    assert {(p.case.alpha, p.case.beta, p.config.tile) for p in problems} == {(1, 2, config.tile)}
    splits = {(p.config.split_k_mode, p.config.split_k) for p in problems if not p.case.batch}
    assert splits == set(itertools.product(["serial", "parallel"], [1, 2, 3, 5, 7]))
    assert sizes(testbed.multistage(Case(a=FP16), config)) == [[16, 528], [16, 528], [32, 112]]

    simt = GemmConfig(tile=(64, 64, 8), stages=2, schedule="simt")
    assert sizes(testbed.universal(Case(a=FP32), simt)) == [[1, 509], [1, 510], [1, 15, 47]]


def test_a_failure_names_the_size_and_the_mode(monkeypatch, device):
    right = tilewright.gemm

    def drops_the_last_product_of_a_split(a, b, *, config, **options):
        if (config.split_k, config.split_k_mode, a.shape[1]) == (3, "parallel", 248):
            a, b = a[:, :-1], b[:-1]
        return right(a, b, config=config, **options)

    monkeypatch.setattr(tilewright, "gemm", drops_the_last_product_of_a_split)
    problems = testbed.universal(Case(a=FP16), modes=["serial", "parallel"])
    small = [problem for problem in problems if problem.case.m == problem.case.n == 8]
    with pytest.raises(AssertionError, match=r"1 of 30 .*\nM 8, N 8, K 248, parallel x 3"):
        testbed.run(small, "torch", device)


def test_a_refusal_names_the_size_and_the_mode(device):
    problems = testbed.multistage(Case(a=FP16), GemmConfig(split_k_mode="stream_k"))
    with harness.batch_invariant(), pytest.raises(AssertionError, match="M 16, N 16, K 64, plain"):
        testbed.run(problems, "torch", device)
