"""Each CUDA kernel of W4A16, whichever the model of time would choose, and that model's rules."""

import pytest
import torch

from kernels.gemm.int4_cases import Case
from tests import harness
from tests.gemm.int4_support import assert_right, make_inputs, make_step
from tilewright.ops.gemm.int4.api import GEMM_INT4
from tilewright.ops.gemm.int4.cuda import tuning
from tilewright.ops.gemm.int4.cuda.tuning import Choice

SMS = 132
PERSISTENT = [Choice(*tile[:2], is_persistent=True) for tile in tuning._PERSISTENT_TILES]
PERSISTENT += [*(c._replace(streams=True) for c in PERSISTENT), PERSISTENT[1]._replace(runs=3)]
TILES = [Choice(tile.tokens, tile.columns, 1, tile.room) for tile in tuning._SPLIT_TILES]
CHOICES = [*TILES, *(tile._replace(splits=3) for tile in TILES), TILES[0]._replace(splits=8)]
CHOICES += PERSISTENT
# One for each loop. Their 17 steps go round any pipeline, and they end within a tile on all sides.
LOOPS = {
    "symmetric": Case(150, 328, 2100, None, has_zeros=False),
    "zeros": Case(150, 328, 2176),
    "small_groups": Case(150, 328, 2080, 32, is_reordered=True),
    "fp16": Case(150, 328, 2176, has_zeros=False, dtype=torch.float16),
    "fp16_small_groups": Case(150, 328, 2112, 64, dtype=torch.float16),
}


def name_of(choice):
    kind = f"runs{choice.runs}" if choice.is_persistent else f"splits{choice.splits}"
    return f"{choice.tokens}x{choice.columns}_{'streams' if choice.streams else kind}"


@pytest.fixture
def force(monkeypatch):
    def choose(choice):
        monkeypatch.setattr(tuning, "fastest", lambda choices: choice)
        monkeypatch.setattr(GEMM_INT4, "_launches", {})

    return choose


@harness.cuda_kernels
@pytest.mark.parametrize("choice", CHOICES, ids=name_of)
@pytest.mark.parametrize(
    "loop",
    [pytest.param(name, marks=[pytest.mark.sanitizer] * ("fp16" not in name)) for name in LOOPS],
)
def test_every_loop_of_every_kernel(loop, choice, force, backend, device):
    force(choice)
    assert_right(make_inputs(LOOPS[loop], device), backend)


@harness.cuda_kernels
@pytest.mark.parametrize("choice", PERSISTENT, ids=name_of)
def test_a_persistent_block_takes_many_tiles(choice, force, backend, device):
    force(choice)
    inputs = make_inputs(Case(1300, 8200, 1280), device)
    assert_right(inputs, backend)
    harness.assert_repeatable(make_step(backend, inputs), inputs, 21)


@harness.cuda_kernels
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("activation", "splits"), [(None, 1), ("relu", 2), ("gelu", 1), ("silu", 3)]
)
def test_all_choices_of_a_split_give_the_same_bits(
    loop, activation, splits, force, backend, device
):
    inputs, results = make_inputs(LOOPS[loop], device) | {"activation": activation, "out": None}, []
    for choice in tuning.candidates(*LOOPS[loop][:3], SMS, splits):
        force(choice)
        results.append(make_step(backend, inputs)(**inputs))
    assert len(results) >= len(TILES)
    harness.assert_same_bits(results, results[:1] * len(results))


@pytest.mark.parametrize(
    ("m", "first"), [(1, 1), (1024, 1024), (1025, 1024), (1030, 1024), (2000, 2000)]
)
def test_only_the_rows_of_a_thin_last_wave_get_a_launch_of_their_own(m, first):
    def choices_for(rows):
        return list(tuning.candidates(rows, 2048, 4096, SMS, splits=4))

    assert tuning.rows_of_first_launch(m, 2048, SMS, choices_for) == first


@harness.cuda_kernels
@pytest.mark.parametrize("is_reordered", [False, True])
def test_those_rows_keep_their_bits(is_reordered, backend, device):
    inputs = make_inputs(Case(1030, 2048, 4096, is_reordered=is_reordered), device) | {"out": None}
    step = make_step(backend, inputs)
    with harness.batch_invariant():
        whole = assert_right(inputs, backend)
        last = step(**inputs | {"a": inputs["a"][1000:]})
        again = step(**inputs | {"a": inputs["a"].flip(0)})
    harness.assert_same_bits([last, again], [whole[1000:], whole.flip(0)])


@harness.cuda_kernels
def test_both_launches_follow_strides_and_replay(backend, device):
    inputs = make_inputs(Case(1030, 2048, 4096), device)
    step, later = make_step(backend, inputs), inputs | {"a": inputs["a"].flip(0)}
    with harness.batch_invariant():
        compact = harness.outcome(step, inputs)["out"]
        with harness.among_guards(inputs, ["out"], a="fused", out="fused") as views:
            harness.assert_same_bits(assert_right(views, backend), compact)
        harness.assert_graph_replays(step, inputs, later)


@pytest.mark.parametrize("sms", [SMS, 16])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 4096, 300), (4096, 28672, 4096), (2**30, 64, 128)]
)
def test_no_block_of_a_split_is_left_without_a_step(sizes, sms):
    assert all(1 <= c.splits <= -(-sizes[2] // 128) for c in tuning.candidates(*sizes, sms))


@pytest.mark.parametrize("m", [1, 4096])
@pytest.mark.parametrize(("n", "k"), [(64, 128), (1280, 8192), (28672, 4096)])
def test_invariant_mode_cuts_k_by_the_weights_alone(m, n, k):
    splits = tuning.invariant_splits(n, k)
    choices = tuning.candidates(m, n, k, SMS, splits)
    assert {(c.splits * c.runs, c.streams) for c in choices} == {(splits, False)}
    assert (splits > 1) == (n == 1280)
