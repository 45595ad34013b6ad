"""Our delta net in the real SGLang's layers, under its attention back end and on its pools."""

from tests.integrations.sglang.wheel import layers, support

# isort: split

import random
from contextlib import nullcontext
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph as breakable
from sglang.srt.model_executor.runner_utils.forward_batch import set_forward_batch
from sglang.srt.model_executor.runner_utils.prefill_graph import prefill_graph_scope
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from sglang.srt.models.qwen3_next import Qwen3GatedDeltaNet
from sglang.srt.runtime_context import get_exec, get_model, get_server_args, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kernels.gated_delta_rule import net_reference
from kernels.workload import relative_error
from tests.integrations.sglang.wheel.layers import DEVICE, normal
from tests.integrations.support import PREFILL, STEP
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._delta_net import trial
from tilewright.integrations.sglang._delta_net.trial import Request, describe
from tilewright.ops.gated_delta_rule.cuda import limits

pytest_plugins = layers.PLUGINS
pytestmark = pytest.mark.usefixtures("on_this_device")

HIDDEN, KEY_HEADS, DIM, ROWS = 64, 2, 128, 10
DECODE, EXTEND, MIXED = ForwardMode.DECODE, ForwardMode.EXTEND, ForwardMode.MIXED
CONFIGS = {Qwen3_5GatedDeltaNet: Qwen3_5TextConfig, Qwen3GatedDeltaNet: Qwen3NextConfig}


class Net:
    """A runner of one layer, which has had the plug-in's turns."""

    def __init__(self, kind=Qwen3_5GatedDeltaNet, value_heads=4, **options):
        sizes = {"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": value_heads}
        config = CONFIGS[kind](hidden_size=HIDDEN, dtype=torch.bfloat16, **sizes, **options)
        self.layer = layer = layers.build(kind, config, 0)
        layer.dt_bias -= 4  # so that a state lasts
        self.runner = runner = object.__new__(ModelRunner)
        runner.model, runner.model_context = support.load_model(layer), nullcontext
        runner.init_attention_backends()
        self.backend = runner.attn_backend.linear_attn_backend
        cache = self.backend.state_layer_cache(0)
        self.pools = cache.conv[0], cache.temporal

    def __call__(self, batch, hidden):
        self.backend.init_forward_metadata(batch)
        with forward_context(ForwardContext(self.runner.attn_backend)):
            return self.layer(hidden, batch)

    def expected(self, hidden):
        """The outputs of a whole request, in fp64."""
        layer, heads = self.layer, self.layer.num_v_heads
        qkvz, ba = (
            hidden.double() @ p.weight.double().T for p in (layer.in_proj_qkvz, layer.in_proj_ba)
        )
        q, k, v, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
        qkv = torch.cat([part.flatten(1) for part in (q, k, v)], 1)
        weights = layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight
        pools = qkv.new_zeros(qkv.shape[1], 3), qkv.new_zeros(heads, DIM, DIM)
        options = {
            "eps": layer.layer_norm_epsilon,
            "gate_activation": layer.output_gate_type or "silu",
        }
        net = net_reference.Layer(qkv, z, a, b, *weights, *pools, **options)
        return (
            net.advance(range(len(hidden)), *pools)[0].flatten(1) @ layer.out_proj.weight.double().T
        )

    def assert_right(self, mode, *pairs, run=None, padding=2):
        """Each pair is a request and all of its text."""
        pieces = [text[r.start : r.start + r.tokens] for r, text in pairs]
        batch = describe(mode, [request for request, _ in pairs], DEVICE)
        out = (run or self)(batch, torch.cat([*pieces, normal(padding, HIDDEN)]))
        assert not out[len(batch.input_ids) :].any()
        for (r, text), end in zip(pairs, accumulate(map(len, pieces)), strict=True):
            expected = self.expected(text[: r.start + r.tokens])[r.start :]
            assert relative_error(out[end - r.tokens : end], expected) < 2e-2


def init_attention_backends(runner):
    """SGLang's own back end and pools, for the runner's one layer."""
    heads = runner.model[0].num_v_heads
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=heads * DIM, n_groups=KEY_HEADS, num_heads=heads,
        head_dim=DIM, state_size=DIM, conv_kernel=4,
    )  # fmt: skip
    dtypes = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
    common = {"size": ROWS, "device": DEVICE.type, "enable_memory_saver": False}
    requests = HybridReqToTokenPool(
        mamba_size=ROWS, mamba_spec_state_size=ROWS, row_width=8, mamba_layer_ids=[0],
        cache_params=Mamba2CacheParams(shape=shape, layers=[0], dtype=dtypes),
        enable_mamba_extra_buffer=True, **common,
    )  # fmt: skip
    requests.req_index_to_mamba_index_mapping.copy_(torch.arange(ROWS + 1))
    keys = MHATokenToKVPool(
        page_size=1, dtype=torch.bfloat16, head_num=1, head_dim=8, layer_num=1,
        enable_alt_stream=False, **common,
    )  # fmt: skip
    requests.state.bind_routes(keys.layer_router)
    config = runner.model[0].config
    vars(runner).update(
        device=DEVICE.type, server_args=get_server_args(), is_draft_worker=False, page_size=1,
        req_to_token_pool=requests, token_to_kv_pool=keys, spec_algorithm=SpeculativeAlgorithm.NONE,
        model_config=SimpleNamespace(hf_config=config, hf_text_config=config),
        token_to_kv_pool_allocator=SimpleNamespace(
            hands_out_virtual_ids=False, state_id_spaces=dict, request_id_spaces=dict
        ),
    )  # fmt: skip
    runner.init_runner_ids()
    triton = LinearAttnKernelBackend.TRITON
    with get_model().override(linear_attn_backends=LinearAttnBackends(triton, triton, triton)):
        linear = gdn_backend.GDNAttnBackend(runner)
    runner.attn_backend = HybridLinearAttnBackend(linear, linear, full_attn_layers=[])


@pytest.fixture(autouse=True)
def runners(engine, monkeypatch):
    monkeypatch.setattr(ModelRunner, "init_attention_backends", init_attention_backends)
    monkeypatch.setattr(get_server_args(), "_mamba_cache_chunk_size", 64, raising=False)
    with get_exec().mamba.override(enable_mamba_extra_buffer=True):
        yield


@pytest.fixture
def untried(plugin, monkeypatch):
    """The trial takes seconds in the interpreter, and has tests of its own."""
    monkeypatch.setattr(trial, "require_same_results", lambda *_: None)


def texts(count, tokens=200):
    return normal(count, tokens, HIDDEN)


def names(calls):
    return [name for name, _ in calls]


@pytest.mark.parametrize("kind", CONFIGS)
def test_passes_its_trial_and_says_so(plugin, log, kind):
    net = Net(kind, value_heads=2)
    assert not log("WARNING") and "forward" in vars(net.layer)
    assert (
        "runs the delta net's decode in 1 layer and the delta net's prefill in 1" in log("INFO")[0]
    )
    assert not any(pool.any() for pool in net.pools)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Qwen3_5GatedDeltaNet, {}),
        (Qwen3_5GatedDeltaNet, {"output_gate_type": "sigmoid"}),
        (Qwen3GatedDeltaNet, {}),
        (Qwen3GatedDeltaNet, {"value_heads": 6}),
    ],
)
def test_chunks_checkpoints_mixed_batches_and_decodes(untried, calls, kind, options):
    """Rows 5 and 6 resume from a prefill's checkpoints, and row 7 from a decode's."""
    net, (a, b, c) = Net(kind, **options), texts(3)
    for pool in net.pools:
        pool.fill_(float("nan"))
    net.assert_right(EXTEND, (Request(70, 1, 0, 5), a), (Request(3, 2), b))
    net.assert_right(MIXED, (Request(128, 2, 3, 6), b), (Request(9, 3), c), (Request(1, 1, 70), a))
    net.assert_right(DECODE, (Request(1, 3, 9), c), (Request(1, 1, 71, 7), a))
    net.assert_right(
        EXTEND, (Request(4, 5, 64), a), (Request(2, 6, 131), b), (Request(2, 7, 72), a)
    )
    assert names(calls) == [PREFILL, PREFILL, STEP, PREFILL]


def test_a_checkpoint_where_requests_branch(untried):
    """The scheduler asks for one that is not the last by a length just past it."""
    net, (text,) = Net(), texts(1)

    def branching(batch, hidden):
        batch.mamba_track_seqlens[0] = batch.mamba_track_seqlens_cpu[0] = 65
        return net(batch, hidden)

    net.assert_right(EXTEND, (Request(192, 1, 0, 2), text), run=branching)
    net.assert_right(DECODE, (Request(1, 2, 64), text), (Request(1, 1, 192), text))


@pytest.mark.parametrize("seed", range(3))
def test_any_schedule_gives_each_request_its_own_outputs(untried, seed):
    net, draw, prompts = Net(value_heads=2), random.Random(seed), texts(4, 300)
    done = dict.fromkeys(range(1, 5), 0)
    for _ in range(4):
        rows = draw.sample(list(done), draw.randint(1, 4))
        decodes = all(done[row] for row in rows) and draw.random() < 0.5
        requests = [Request(1 if decodes else draw.randint(1, 70), r, done[r]) for r in rows]
        pairs = [(request, prompts[request.row - 1]) for request in requests]
        net.assert_right(DECODE if decodes else EXTEND, *pairs, padding=draw.randint(0, 3))
        done |= {r.row: r.start + r.tokens for r in requests}


def test_a_graph_of_decodes_reads_the_rows_of_its_replay(untried, calls):
    """All that a replay runs is what the capture ran, on the same tensors."""
    net, (text,) = Net(), texts(1)
    net.assert_right(EXTEND, (Request(5, 3), text))
    net.backend.init_cuda_graph_state(2, 2)
    captured = describe(DECODE, [Request(1, 0, 1)] * 2, DEVICE)
    net.backend.init_forward_metadata_out_graph(captured, in_capture=True)
    with forward_context(ForwardContext(net.runner.attn_backend)):
        net.layer(text[5:7], captured)
    step, before = calls[-1][1], [pool.clone() for pool in net.pools]

    replayed = describe(DECODE, [Request(1, 3, 5), Request(1, 4, 0)], DEVICE)
    replayed.num_padding = 1
    net.backend.init_forward_metadata_out_graph(replayed)
    torch.ops.tilewright.gated_delta_step(*step)
    out = net.layer.out_proj(step.o.flatten(1))[0]
    assert relative_error(out[:1], net.expected(text[:6])[5:]) < 2e-2 and not out[1].any()
    for pool, old in zip(net.pools, before, strict=True):
        assert (pool != old).flatten(1).any(1).nonzero().tolist() == [[3]]


def test_a_breakable_graph_replays_the_prefill_under_each_batch(untried, calls):
    net, (a, b), replays = Net(), texts(2), []
    recorder = mock.Mock(register_eager_call=replays.append, retain_for_replay=lambda x: x)
    with (
        prefill_graph_scope(full_graph=False),
        breakable.enable_breakable_cuda_graph(),
        breakable.use_breakable_capture_recorder(recorder),
    ):
        net(describe(EXTEND, [Request(80, 0)], DEVICE), torch.cat([a[:70], b[:10]]))
    (replay,) = replays
    assert not calls

    def run(batch, hidden):
        net.backend.init_forward_metadata(batch)
        with forward_context(ForwardContext(net.runner.attn_backend)), set_forward_batch(batch):
            replay()
        return net.layer.out_proj(replay.args[-1].flatten(1))[0]

    net.assert_right(EXTEND, (Request(70, 1, 0, 5), a), (Request(7, 2), b), run=run)
    net.assert_right(EXTEND, (Request(33, 3), a), run=run)
    net.assert_right(DECODE, (Request(1, 5, 64), a), (Request(1, 2, 7), b))


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_prefill_gets_aligned_rows_from_one_joint_projection(untried, calls, monkeypatch, tokens):
    """Qwen4 joins them on a GPU. With six value heads, its rows are off 16 bytes."""
    net, (text,) = Net(value_heads=6), texts(1)
    weights = net.layer.in_proj_qkvz.weight, net.layer.in_proj_ba.weight
    net.layer._fused_in_proj_weight = torch.cat(weights)
    net.layer._fused_in_proj_qkvz_width = len(weights[0])
    monkeypatch.setattr("sglang.srt.models.qwen3_5.bf16_gemm_dispatch", torch.nn.functional.linear)
    net.assert_right(EXTEND, (Request(tokens, 3), text), padding=0)
    ((_, call),) = calls
    limits.require_vectors(qkv=call.qkv, z=call.z, out=call.o)


def test_a_decode_that_data_parallelism_calls_a_prefill(untried, calls):
    net, (text,) = Net(), texts(1)

    def relabelled(batch, hidden):
        batch._original_forward_mode, batch.forward_mode = DECODE, EXTEND
        return net(batch, hidden)

    net.assert_right(EXTEND, (Request(5, 3), text))
    net.assert_right(DECODE, (Request(1, 3, 5), text), run=relabelled)
    assert names(calls) == [PREFILL, STEP]


def test_a_decode_compiles_whole(untried, calls):
    net, (text,) = Net(), texts(1)
    net.assert_right(EXTEND, (Request(5, 3), text))
    net.layer.compile(backend="eager", fullgraph=True)
    net.assert_right(DECODE, (Request(1, 3, 5), text))
    assert names(calls) == [PREFILL, STEP]


def test_drafts_are_verified_by_sglang(untried, calls):
    net, hidden = Net(), normal(2, HIDDEN)
    batch = describe(ForwardMode.TARGET_VERIFY, [Request(2, 1, 5)], DEVICE)
    with mock.patch.object(Qwen3_5GatedDeltaNet, "forward") as theirs:
        assert net.layer(hidden, batch) is theirs.return_value
    theirs.assert_called_once_with(net.layer, hidden, batch)
    assert not calls


def test_the_log_says_who_verifies_drafts(untried, log):
    layer = Net().layer
    with get_spec().override(speculative_algorithm="EAGLE"):
        support.load_model(layer)
    plain, speculative = log("INFO")
    assert "drafts" not in plain
    assert "Left to SGLang: the delta net's drafts in 1 layer" in speculative


def prefill_graphs(backend):
    return {"cuda_graph_config": CudaGraphConfig(prefill=PhaseConfig(backend=backend))}


@pytest.mark.parametrize(
    ("bag", "flags", "why", "ours"),
    [
        ("graph", prefill_graphs("full"), "capture or compile", [STEP]),
        ("mamba", {"linear_attn_prefill_backend": "triton"}, "you chose", [STEP]),
        ("mamba", {"linear_attn_decode_backend": "triton"}, "you chose", [PREFILL]),
        ("mamba", {"enable_linear_replayssm": True}, "ReplaySSM", []),
        ("deterministic", {"enable_deterministic_inference": True}, "own bits", []),
    ],
)
def test_shares_its_pools_with_what_stays_with_sglang(untried, log, calls, bag, flags, why, ours):
    with getattr(get_exec(), bag).override(**flags):
        net, (text,) = Net(value_heads=2), texts(1)
    net.assert_right(EXTEND, (Request(5, 3), text), padding=0)
    net.assert_right(DECODE, (Request(1, 3, 5), text), padding=0)
    assert names(calls) == ours and why in log("INFO")[0]


def test_stays_with_sglang_off_hopper(plugin, log, monkeypatch):
    monkeypatch.setattr(_layers, "BACKEND", "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    assert "forward" not in vars(Net().layer)
    assert "decode in 1 layer (the device is not a Hopper GPU)" in log("INFO")[0]


@pytest.mark.parametrize(
    ("owner", "name", "edit", "difference"),
    [
        (
            Qwen3_5GatedDeltaNet,
            "forward",
            (r"ForwardBatch\):", "ForwardBatch, mask=None):"),
            "mask",
        ),
        (Qwen3_5GatedDeltaNet, "forward", ("a=a, b=b", "a=b, b=a"), "output of its decode"),
        (
            gdn_backend.GDNAttnBackend,
            "forward_extend",
            ("= mixed_qkv_to_track.to", "= 2 * mixed_qkv_to_track.to"),
            "window of its extend",
        ),
    ],
)
def test_a_release_that_differs_keeps_its_layer(
    plugin, log, rewrite, owner, name, edit, difference
):
    layers.rewrite_method(rewrite, owner, name, edit)
    assert "forward" not in vars(Net(value_heads=2).layer)
    (warning,) = log("WARNING")
    assert "leaves the delta net to SGLang" in warning and difference in warning
