"""The plug-in's Kimi delta attention, inside the real vLLM's layers."""

import inspect
from functools import wraps

import pytest
import torch

from tests.integrations.vllm.wheel.support import load_model

# isort: split
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.mamba.gdn import base
from vllm.models.kimi_k3.nvidia.ops.third_party import kda as package
from vllm.v1.worker import workspace

from kernels.workload import relative_error
from tests.integrations.vllm import kimi
from tests.integrations.vllm.kimi import Piece, k3
from tests.integrations.vllm.kimi_stand_ins import stand_in_for_flashkda, stand_in_for_kimi
from tilewright.integrations import vllm as integration

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "on_the_cpu", "plugin")

PREFILL, DECODE = "chunk_kda_with_fused_gate", "fused_recurrent_kda_packed_decode"
TRITON_HAS_CHECKPOINTS = (
    "checkpoint_state" in inspect.signature(getattr(package, PREFILL)).parameters
)
BOTH = "runs KDA's decode in 2 layers and KDA's prefill in 2 layers. Left to vLLM: all else"


@pytest.fixture
def on_the_cpu(engine, monkeypatch):
    stand_in_for_kimi(monkeypatch)
    monkeypatch.setattr(engine.scheduler_config, "max_num_seqs", 4)
    workspace.init_workspace_manager(torch.device("cpu"))
    yield
    workspace.reset_workspace_manager()


@pytest.fixture
def make_layer(engine, monkeypatch):
    def make(model, heads=2):
        if model == "flashkda":
            stand_in_for_flashkda(monkeypatch)
        return kimi.make_layer(model.replace("flashkda", "k3"), engine, heads, 32)

    return make


def assert_right(layer, steps, calls):
    """Returns the names of our ops that each step ran."""
    texts, served = [kimi.make_text(layer, 140) for _ in range(3)], []
    expected = [kimi.expected_outputs(layer, text) for text in texts]
    for pieces in steps:
        calls.clear()
        for piece, out in zip(pieces, kimi.run(layer, texts, pieces), strict=True):
            assert relative_error(out, expected[piece.text][piece.start : piece.stop]) < 5e-3
        served.append([name for name, _ in calls])
    return served


SHORT = [[Piece(0, 0, 5, 1)], [Piece(0, 5, 6, 1)]]


@pytest.mark.parametrize("model", ["linear", "k3", "flashkda"])
def test_prefills_mixed_steps_and_decodes(model, make_layer, calls, log):
    layers = [make_layer(model), make_layer(model)]
    load_model(*layers)
    (line,) = log("INFO")
    assert BOTH in line and not log("WARNING")
    steps = [
        [Piece(0, 0, 75, 1), Piece(1, 0, 3, 2)],
        [Piece(1, 3, 4, 2), Piece(0, 75, 139, 1), Piece(2, 0, 9, 5)],
        [Piece(0, 139, 140, 1), Piece(2, 9, 10, 5), Piece(1, 4, 5, 2)],
    ]
    assert assert_right(layers[1], steps, calls) == [["chunk_kda"]] * 2 + [["recurrent_kda"]]


@pytest.mark.parametrize("model", ["flashkda"] + ["linear", "k3"] * TRITON_HAS_CHECKPOINTS)
def test_requests_resume_from_checkpoints(model, make_layer, calls):
    layer = make_layer(model)
    load_model(layer)
    steps = [
        [Piece(0, 0, 75, 1, (64, 5)), Piece(1, 0, 3, 2), Piece(2, 0, 40, 3, (16, 6))],
        [Piece(2, 40, 41, 3), Piece(0, 64, 70, 5), Piece(1, 3, 67, 2, (64, 7))],
        [Piece(0, 75, 76, 1), Piece(2, 16, 17, 6), Piece(1, 67, 68, 7), Piece(1, 67, 68, 2)],
    ]
    assert assert_right(layer, steps, calls) == [
        ["chunk_kda"] * 2,
        ["chunk_kda"],
        ["recurrent_kda"],
    ]


def test_checkpoints_are_found_without_reading_the_device(make_layer, monkeypatch):
    layer, pieces = make_layer("flashkda"), [Piece(0, 0, 20, 1, (16, 2))]
    load_model(layer)
    step = kimi.describe(pieces, torch.device("cpu"))
    for tensor in (step.checkpoint.checkpoint_offsets, step.non_spec_query_start_loc):
        tensor.tolist = lambda: pytest.fail("a sync")
    (out,) = kimi.run(layer, [kimi.make_text(layer, 20)], pieces, step)
    assert out.isfinite().all()


def test_the_padding_of_a_decode_leaves_the_null_row_alone(make_layer):
    layer = make_layer("linear")
    load_model(layer)
    before = layer.kv_cache[1].clone()
    live, *padding = kimi.run(
        layer, [kimi.make_text(layer, 2)], [Piece(0, 1, 2, r) for r in (3, 0, 0)]
    )
    assert live.any() and not torch.cat(padding).any()
    assert (layer.kv_cache[1] != before).flatten(1).any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("model", ["linear", "k3"])
def test_a_rank_has_its_share_of_the_heads(model, make_layer, monkeypatch, calls):
    for module in (base, linear):
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 2)
    layer = make_layer(model, heads=6)
    load_model(layer)
    assert assert_right(layer, SHORT, calls) == [["chunk_kda"], ["recurrent_kda"]]
    assert calls[0][1].q.shape[2] == 3


def test_the_log_says_what_stays_with_vllm(make_layer, log):
    layer = make_layer("k3")
    vars(layer).update(kda_decode_backend="native", num_spec=2)
    load_model(layer)
    (line,) = log("INFO")
    assert "runs KDA's prefill in 1 layer. Left to vLLM: KDA's decode in 1 layer (vLLM has" in line
    assert "KDA's draft tokens in 1 layer (we keep no state" in line and not log("WARNING")


def test_batch_invariant_mode_stays_with_vllm(make_layer, monkeypatch, log):
    layer = make_layer("linear")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    load_model(layer)
    (line,) = log("INFO")
    assert "runs nothing in this model. Left to vLLM: KDA in 1 layer (in batch-invariant" in line


def doubles_beta(kernel):
    return wraps(kernel)(lambda raw_beta, **others: kernel(raw_beta=2 * raw_beta, **others))


def changes(parameter, **changed):
    def edit(kernel):
        signature, edited = (
            inspect.signature(kernel),
            wraps(kernel)(lambda **given: kernel(**given)),
        )
        parameters = [
            old.replace(**changed) if name == parameter else old
            for name, old in signature.parameters.items()
        ]
        edited.__signature__ = signature.replace(parameters=parameters)
        return edited

    return edit


@pytest.mark.parametrize(
    ("name", "edit", "difference"),
    [
        (PREFILL, doubles_beta, f"the output of {PREFILL} differs from ours"),
        (DECODE, doubles_beta, f"the output of {DECODE} differs from ours"),
        (PREFILL, changes("scale", default=1.0), "takes scale: float | None = 1.0"),
        (DECODE, changes("scale", name="gain"), "takes gain"),
    ],
)
def test_another_kernel_stays_with_vllm(name, edit, difference, make_layer, monkeypatch, log):
    edited = edit(getattr(package, name))
    monkeypatch.setattr(package, name, edited)
    load_model(make_layer("linear"), make_layer("linear"))
    (warning,), (line,) = log("WARNING"), log("INFO")
    assert difference in warning and difference in line
    assert getattr(package, name) is edited
    integration.unregister()  # before `monkeypatch` undoes its own


def test_a_keyword_that_we_do_not_know_goes_to_vllm(make_layer, rewrite, calls, log):
    rewrite(k3.KimiK3DeltaAttention, "_forward", ("g_bias=", "rewind=1, g_bias="))
    layer = make_layer("k3")
    load_model(layer)
    assert assert_right(layer, SHORT * 2, calls) == [[], ["recurrent_kda"]] * 2
    (warning,) = log("WARNING")
    assert "they pass rewind" in warning


def test_a_layer_that_has_had_no_trial_stays_with_vllm(make_layer, calls):
    load_model(make_layer("linear"))
    assert assert_right(make_layer("k3"), SHORT, calls) == [[], []]


def test_unregister_puts_the_kernels_back(make_layer, calls):
    layer = make_layer("linear")
    load_model(layer)
    integration.unregister()
    assert assert_right(layer, SHORT, calls) == [[], []]
