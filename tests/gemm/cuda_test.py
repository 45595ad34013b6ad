"""Every prebuilt CUDA kernel, and those of kernels/gemm/configs.py, through the testbed."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import tilewright
from kernels.gemm.cases import BF16, BYTES, E4M3, FP16, FP32, FP64, INT8, Case, fused, make_inputs
from kernels.gemm.configs import ON_DEMAND
from tests import harness
from tests.gemm import support, testbed
from tilewright import GemmConfig
from tilewright._runtime import native_cache
from tilewright._runtime.backend import Unavailable
from tilewright.ops.gemm.cuda import candidates, library
from tilewright.ops.gemm.cuda import launch as cuda
from tilewright.ops.gemm.cuda.candidates import PERSISTENT_ROWS, Tiling, persistent_widths
from tilewright.ops.gemm.cuda.kernels import PREBUILT
from tilewright.ops.gemm.cuda.problem import NAMES

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]

DTYPES = {name: dtype for dtype, name in NAMES.items()} | {"i32": INT8}
# block_scales_test.py and overlap_test.py have the rest.
PLAIN = [k for k in PREBUILT if not (k.has_block_scales or k.adds_runs or k.schedule == "overlap")]
SWAP_AB = [kernel for kernel in PLAIN if kernel.schedule == "swap_ab"]
PERSISTENT = [kernel for kernel in PLAIN if kernel.schedule == "persistent"]
SWEPT_TILINGS = [
    Tiling(64, 8, 1, 1),
    Tiling(64, 56, 4, 1),
    Tiling(128, 80, 1, 2),
    Tiling(128, 136, 2, 2),
    Tiling(64, 200, 1, 4),
    Tiling(128, 208, 2, 1),
    Tiling(192, 96, 1, 2),
    Tiling(256, 72, 1, 2),
    Tiling(256, 128, 2, 1),
]


def every_tile(kernel):
    """The clusters take turns."""
    tiles = [(r, columns) for r in PERSISTENT_ROWS for columns in persistent_widths(kernel, r)]
    clusters = itertools.cycle(candidates.PERSISTENT_CLUSTERS)
    return [Tiling(*tile, *next(clusters)) for tile in tiles]


def case_of(kernel):
    a, b, a_is_k_major, b_is_k_major = kernel.operands
    return Case(a=DTYPES[a], b=DTYPES[b], layouts=f"{'cr'[a_is_k_major]}{'rc'[b_is_k_major]}rr")


def config_of(kernel):
    return GemmConfig(**{f: getattr(kernel, f) for f in ("schedule", "tile", "stages", "cluster")})


PINNED = {k.name: (case_of(k), config_of(k)) for k in PLAIN if k not in SWAP_AB + PERSISTENT}
PINNED |= {name: (case, GemmConfig(**fields)) for name, (case, fields) in ON_DEMAND.items()}


@pytest.mark.parametrize("name", PINNED)
def test_both_sweeps_and_stream_k(name, backend, device):
    case, config = PINNED[name]
    streamed = replace(config, split_k_mode="stream_k")
    problems = testbed.universal(case, config) + testbed.multistage(case, config)
    problems += testbed.universal(case, streamed, modes=["batched"], alpha=-3, beta=1)
    testbed.run(problems, backend, device)


@pytest.mark.parametrize("mode", ["serial", "stream_k"])
@pytest.mark.parametrize("name", PINNED)
def test_real_values_over_several_waves(name, mode, backend, device):
    case, config = PINNED[name]
    config = replace(config, split_k_mode=mode)
    support.assert_case(fused(replace(case, m=2576, n=4112, k=336)), backend, device, config=config)


@pytest.mark.parametrize("name", PINNED)
def test_8_bit_results_of_pinned_kernels(name, backend, device):
    case, config = PINNED[name]
    if case.a == FP64:
        pytest.skip("fp64 has no other results")
    for out in BYTES:
        problems = testbed.universal(replace(case, out=out), config, modes=["batched"], alpha=1.5)
        testbed.run([problem for problem in problems if problem.count == 2], backend, device)


def test_a_config_s_first_call_may_be_captured(backend, device):
    case, config = fused(Case(70, 45, 33, out=INT8)), GemmConfig(schedule="simt", tile=(32, 32, 16))
    inputs, graph = make_inputs(case, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = tilewright.gemm(**inputs, config=config, backend=backend)
    inputs["c"].neg_()
    graph.replay()
    support.assert_near_oracle(got, inputs)


@pytest.mark.parametrize("shared", ["a", "b"])
@pytest.mark.parametrize("schedule", [None, "cooperative", "simt"])
def test_one_operand_serves_a_whole_batch(schedule, shared, backend, device):
    layouts = "rrrr" if schedule else "rcrr"
    inputs = make_inputs(fused(Case(330, 264, 400, batch=3, layouts=layouts)), device)
    changes = {shared: inputs[shared][0], "config": GemmConfig(schedule=schedule)}
    support.assert_right(inputs | changes, backend)


@pytest.mark.parametrize("kernel", SWAP_AB, ids=lambda kernel: kernel.name)
def test_swap_ab_kernels_in_every_split(kernel, choose, backend, device):
    case, shape = case_of(kernel), GemmConfig(tile=kernel.tile, stages=kernel.stages)
    sweeps = testbed.universal(case, shape, modes=["batched"]) + testbed.multistage(case, shape)
    problems = [problem._replace(config=None) for problem in sweeps if problem.count in (1, 3)]
    for splits, transposed in (1, False), (2, True), (3, False), (5, False), (7, True), (8, False):
        choose(kernel, splits, transposed)
        testbed.run(problems, backend, device)
        support.assert_case(fused(replace(case, m=37, n=203, k=2064)), backend, device)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tiling", SWEPT_TILINGS, ids=str)
@pytest.mark.parametrize("kernel", PERSISTENT, ids=lambda kernel: kernel.name)
def test_persistent_kernels_in_both_sweeps(kernel, tiling, transposed, choose, backend, device):
    case, shape = case_of(kernel), GemmConfig(tile=(*tiling[:2], kernel.tile[2]), stages=6)
    streamed = replace(shape, split_k_mode="stream_k")
    sweeps = testbed.universal(case, shape) + testbed.multistage(case, shape)
    sweeps += testbed.universal(case, streamed, modes=["batched"], alpha=-3, beta=1)
    choose(kernel, transposed=transposed, tiling=tiling)
    unpinned = partial(replace, tile=None, stages=None)
    testbed.run([p._replace(config=unpinned(p.config)) for p in sweeps], backend, device)


@pytest.mark.parametrize(
    "shape",
    [(2712, 2056, 1168), (2712, 2056, 4240), (648, 776, 4240)],
    ids=["several waves", "a deep ring", "one wave"],
)
@pytest.mark.parametrize("epilogue", ["bare", "vectors", "all"])
@pytest.mark.parametrize("kernel", PERSISTENT, ids=lambda kernel: kernel.name)
def test_every_persistent_tile_is_right(kernel, epilogue, shape, choose, backend, device):
    case = replace(case_of(kernel), **dict(zip("mnk", shape, strict=True)), out=BF16)
    inputs = make_inputs(case if epilogue == "bare" else fused(case), device)
    if epilogue == "vectors":
        inputs |= {"c": None, "alpha": 1.0, "beta": 0.0}
    first = None
    for tiling, transposed in itertools.product(every_tile(kernel), (False, True)):
        choose(kernel, transposed=transposed, tiling=tiling)
        got = support.result(inputs, backend)
        first = got if first is None else first
        harness.assert_same_bits(got, first)
    support.assert_near_oracle(first, inputs)


@pytest.mark.parametrize("rows", PERSISTENT_ROWS)
@pytest.mark.parametrize("kernel", PERSISTENT, ids=lambda kernel: kernel.name)
def test_a_tile_with_no_loop_is_refused(kernel, rows, choose, backend, device):
    choose(kernel, tiling=Tiling(rows, max(persistent_widths(kernel, rows)) + 8, 1, 1))
    with pytest.raises(ValueError, match="no loop for this tile"):
        support.result(make_inputs(case_of(kernel), device), backend)


@pytest.mark.parametrize("tiling", SWEPT_TILINGS[3:], ids=str)
@pytest.mark.parametrize("kernel", PERSISTENT[::2], ids=lambda kernel: kernel.name)
def test_stream_k_after_whole_tiles(kernel, tiling, choose, backend, device):
    choose(kernel, tiling=tiling)
    case = fused(replace(case_of(kernel), m=2712, n=4104, k=1168))
    support.assert_case(case, backend, device, config=GemmConfig(split_k_mode="stream_k"))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize("vectors", [["bias"], ["scale_a"], ["scale_b", "bias"], []], ids=str)
@pytest.mark.parametrize("out", [BF16, FP16], ids=str)
def test_the_short_endings_give_the_whole_epilogue_s_bits(
    out, vectors, activation, choose, backend, device
):
    inputs = make_inputs(fused(Case(200, 520, 144, out=out)), device)
    inputs = {name: inputs[name] for name in ("a", "b", "out", *vectors)}
    inputs["activation"] = activation
    choose(SWAP_AB[0])
    expected = support.result(inputs, backend)
    for transposed in (False, True):
        choose(PERSISTENT[0], transposed=transposed, tiling=Tiling(128, 208, 2, 1))
        harness.assert_same_bits(support.result(inputs, backend), expected)


@pytest.mark.parametrize("out", [FP32, *BYTES], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3, INT8], ids=str)
def test_unsplit_kernels_agree_by_bits(dtype, out, choose, backend, device):
    """Batch-invariant mode lets M choose among them."""
    case = fused(Case(200, 520, 1040, dtype, out=out))
    inputs, results = make_inputs(case, device), []
    kernels = [k for k in PLAIN if k.schedule != "simt" and case_of(k) == Case(a=dtype, b=dtype)]
    for kernel, transposed in itertools.product(kernels, (False, True)):
        choose(kernel, transposed=transposed)
        results.append(support.result(inputs, backend))
        harness.assert_same_bits(results[-1], results[0])
    assert len(results) >= 10
    support.assert_near_oracle(results[0], inputs)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("case", "fields"),
    [
        (Case(9, 200, 2064), None),
        (Case(330, 264, 400, E4M3), None),
        (Case(1304, 3400, 400), None),
        (Case(130, 264, 400), {"split_k": 3}),
        (Case(130, 264, 400, layouts="rrrr"), {"schedule": "cooperative", "split_k": 3}),
        (Case(130, 264, 400, layouts="rrrr"), {"schedule": "pingpong", "split_k_mode": "stream_k"}),
        (Case(1560, 520, 400), {"schedule": "pingpong"}),  # in several bands, and a thin last one
        (Case(67, 35, 41), {"schedule": "simt", "split_k": 2, "split_k_mode": "parallel"}),
    ],
    ids=str,
)
def test_ragged_edges(case, fields, backend, device):
    support.assert_case(fused(case), backend, device, config=fields and GemmConfig(**fields))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize("tiling", SWEPT_TILINGS[::3], ids=str)
def test_ragged_edges_of_clusters_and_strips(tiling, dtype, choose, backend, device):
    choose(next(k for k in PERSISTENT if k.operands.a == NAMES[dtype]), tiling=tiling)
    support.assert_case(fused(Case(408, 296, 400, dtype)), backend, device)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("n", "splits"), [(200, 1), (200, 3), (4424, 2)])
def test_long_runs_with_an_sm_for_each_block_or_too_few(n, splits, choose, backend, device):
    choose(SWAP_AB[0], splits)
    support.assert_case(fused(Case(9, n, 3200 * splits)), backend, device)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("case", [Case(), Case(a=FP16, b=INT8), Case(3, 5, 7)], ids=str)
def test_a_call_with_no_config_never_compiles(case, compiled, choose, monkeypatch, backend, device):
    choose(SWAP_AB[0])
    monkeypatch.setattr(native_cache, "_run_ninja", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr(library, "_cubin_of", mock.Mock(side_effect=AssertionError))
    if not compiled:
        monkeypatch.setattr(library, "prebuilt", mock.Mock(side_effect=Unavailable))
    with mock.patch.object(cuda, "bind", wraps=cuda.bind) as bind:
        support.assert_case(case, None, device)
    assert bind.called == (compiled and case == Case())


def test_an_impossible_config_is_refused_even_with_no_forced_back_end(backend, device):
    a = torch.ones(8, 8, dtype=BF16, device=device)
    with pytest.raises(ValueError, match="shared memory"):
        tilewright.gemm(a, a, config=GemmConfig(schedule="cooperative", stages=40))
