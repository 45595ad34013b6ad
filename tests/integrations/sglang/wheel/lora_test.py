"""SGLang's LoRA layers, from its real wheel, on our ops and on its own kernels, against fp64."""

from tests.integrations.sglang.wheel import on_cpu, support

# isort: split
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.lora import layers, lora_moe_runners
from sglang.srt.lora.backend import lora_registry
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.runtime_context import get_exec, get_lora

import tilewright
from tests.integrations.sglang.wheel.lora_model import ADAPTERS, LINEAR, SLOTS, Dense, Sparse
from tests.integrations.support import counts
from tilewright._runtime import triton_support
from tilewright._runtime.dispatch import Op
from tilewright.integrations import sglang as integration
from tilewright.integrations.sglang._lora import linear, trials

pytest_plugins = ["tests.integrations.sglang.wheel.support", "tests.integrations.support"]

TOLERANCE = 4e-3  # of each row's norm. fp16 costs about 5e-4, and a wrong adapter about 1
MIXED = ["narrow", None, "wide", "narrow"]
STEPS = {
    "decode": {"adapters": MIXED},
    "prefill": {"adapters": ["odd", "wide", None, "odd"], "lengths": [19, 1, 5, 3]},
    "drafts": {"adapters": ["wide", "odd", "narrow"], "drafts": 3},
}


@pytest.fixture(autouse=True)
def on_a_cpu(engine, monkeypatch):
    on_cpu.allow_lora(monkeypatch.setattr)


@pytest.fixture(params=["fused", "apart"])
def op(request, monkeypatch):
    """The name of the op that is to serve linear layers."""
    if request.param == "apart":
        monkeypatch.setattr(linear, "FUSED_DTYPE", torch.bfloat16)
    return {"fused": "lora_linear", "apart": "lora_apply"}[request.param]


def load(kind, **options):
    return support.load_lazily(lambda: kind(**options))


def assert_close(got, expected):
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE


def assert_right(model, adapters, padding=0):
    for name, (k, _) in LINEAR.items():
        x = torch.randn(len(adapters) + padding, k).to(on_cpu.DTYPE)
        assert_close(model.layer(name)(x)[0], model.expected(name, x, adapters))


def summary(log):
    (line,) = log("INFO")
    return line.removeprefix(f"tilewright {tilewright.__version__} runs ")


def test_sglang_alone_meets_the_oracle(load_plugins, calls):
    load_plugins()
    dense, sparse = load(Dense), load(Sparse)
    for step in STEPS.values():
        assert_right(dense, dense.step(**step))
        assert_close(*sparse.run(sparse.step(**step)))
    assert not calls


def test_linear_layers(plugin, op, calls, log):
    """The steps have more adapters than there are slots, so ranks shrink and grow in a slot."""
    model = load(Dense)
    calls.clear()
    for step in STEPS.values():
        assert_right(model, model.step(**step))
    assert counts(calls) == {"lora_plan_update": 3, op: 3 * len(LINEAR)}
    part = "LoRA with its GEMM" if op == "lora_linear" else "LoRA"
    assert summary(log).startswith(f"{part} in 5 layers. Left to SGLang: all else")
    assert not log("WARNING")


def test_our_triton_kernels_take_sglangs_buffers(plugin, monkeypatch):
    dense, sparse = load(Dense), load(Sparse)
    monkeypatch.setattr(triton_support, "INTERPRETING", True)
    run = Op._run
    monkeypatch.setattr(Op, "_run", lambda op, call, backend=None: run(op, call, "triton"))
    assert_right(dense, dense.step(MIXED))
    assert_close(*sparse.run(sparse.step(MIXED)))


def test_any_sequence_of_steps(plugin):
    model = load(Dense)
    model.manager.init_decode_cuda_graph_batch_info(3, 1)
    model.manager.init_prefill_cuda_graph_batch_info(40)
    requests = st.tuples(st.sampled_from([None, *ADAPTERS]), st.integers(1, 30))
    batches = st.lists(requests, min_size=1, max_size=5)

    @given(batches.filter(lambda batch: len(dict(batch)) <= SLOTS), st.booleans())
    def check(batch, is_prefill):
        adapters, lengths = map(list, zip(*batch, strict=True))
        assert_right(model, model.step(adapters, lengths if is_prefill else None))

    check()


@pytest.mark.parametrize(("padding", "is_ours"), [(4, True), (70, False)])
def test_rows_past_the_step_get_the_bare_layer(plugin, calls, padding, is_ours):
    model = load(Dense)
    adapters = model.step(MIXED)
    calls.clear()
    assert_right(model, adapters, padding)
    assert bool(calls) == is_ours


def test_an_eager_step_with_no_adapter_runs_no_op(plugin, calls):
    dense, sparse = load(Dense), load(Sparse)
    calls.clear()
    assert_right(dense, dense.step([None] * 2))
    assert_close(*sparse.run(sparse.step([None] * 2)))
    assert not calls


def captured(monkeypatch, run):
    """Like a CUDA graph: the ops of `run` again, on the same tensors and with no other code."""
    recorded, execute = [], Op._run
    with monkeypatch.context() as patch, model_capture_mode():
        patch.setattr(Op, "_run", lambda *call: (recorded.append(call), execute(*call)))
        result = run()
    return result, lambda: [execute(*call) for call in recorded]


def test_graphs_captured_with_no_adapter_follow_later_steps(plugin, monkeypatch):
    model, name, x = load(Dense), "self_attn.qkv_proj", torch.randn(32, 64).to(on_cpu.DTYPE)
    model.manager.init_prefill_cuda_graph_batch_info(32)
    model.step([None], [32])
    prefilled, prefill = captured(monkeypatch, lambda: model.layer(name)(x)[0])
    model.manager.init_decode_cuda_graph_batch_info(8, 1)
    model.step([None] * 8)
    decoded, decode = captured(monkeypatch, lambda: model.layer(name)(x[:8])[0])

    for adapters, lengths in [
        (MIXED, None),
        (MIXED, [9, 2, 17, 1]),
        (["odd"], None),
        ([None], [5]),
    ]:
        assert_right(model, model.step(["odd"], [33]))  # too long for a graph
        tokens = model.step(adapters, lengths)
        y, replay = (prefilled, prefill) if lengths else (decoded, decode)
        replay()
        assert_close(y, model.expected(name, x[: len(y)], tokens))


def test_a_decode_like_the_last_is_not_routed_again(plugin, calls, monkeypatch):
    model, name, x = load(Dense), "self_attn.qkv_proj", torch.randn(8, 64).to(on_cpu.DTYPE)
    model.manager.init_decode_cuda_graph_batch_info(8, 1)
    model.step([None] * 8)
    y, replay = captured(monkeypatch, lambda: model.layer(name)(x)[0])

    def routings(adapters):
        calls.clear()
        tokens = model.step(adapters)
        routed = len(calls)
        replay()
        assert_close(y, model.expected(name, x, tokens))
        return routed

    assert list(map(routings, [MIXED, MIXED, MIXED[::-1], MIXED[:0:-1]])) == [1, 0, 1, 1]
    for between in (lambda: model.step(["odd"], [5]), model.manager.reset_lora_batch):
        between()
        assert list(map(routings, [MIXED[:0:-1]] * 2)) == [1, 0]


def test_a_graph_of_experts_follows_later_steps(plugin, monkeypatch):
    model, x = load(Sparse), torch.randn(8, 64).to(on_cpu.DTYPE)
    layer, chosen, y = model.layer("mlp.experts"), torch.rand(8, 4).topk(2)[1], x.repeat(1, 2)
    model.manager.init_cuda_graph_moe_buffers(8, SLOTS, on_cpu.DTYPE, layer)
    model.manager.init_decode_cuda_graph_batch_info(8, 1)
    model.step([None] * 8)

    def gate_up():
        hooks = lora_moe_runners.build_lora_hooks(x, layer._get_lora_info(), chosen)
        hooks.after_gate_up(x, y.view(8, 2, -1), None, chosen)

    _, replay = captured(monkeypatch, gate_up)
    for adapters in (MIXED, ["odd"]):
        model.step(adapters)
        y.zero_()
        replay()
        expected = torch.zeros(8, 2, 64, dtype=torch.float64)
        for token, adapter in enumerate(adapters):
            for place, expert in enumerate(chosen[token].tolist() * bool(adapter)):
                parts = (f"mlp.experts.{expert}.{part}_proj" for part in ("gate", "up"))
                expected[token, place] = model.update(adapter, *parts) @ x[token].double()
        torch.testing.assert_close(y.view(8, 2, -1).double(), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("shared", [False, True])
def test_experts(plugin, calls, log, shared):
    with get_lora().override(experts_shared_outer_loras=shared):
        model = load(Sparse)
    assert model.layer("mlp.experts").down_lora_b_weights.shape[1] == (1 if shared else 4)
    calls.clear()
    for step in STEPS.values():
        assert_close(*model.run(model.step(**step)))
    assert counts(calls) == {"lora_moe_plan_update": 3, "lora_moe_apply": 6}
    assert summary(log).startswith("LoRA on experts in 1 layer. Left to SGLang: all else")


def test_a_later_rank_adds_no_bias_and_sums_once(plugin, op, monkeypatch):
    model, name, sums = load(Dense), "self_attn.o_proj", []
    base, x = model.layer(name).base_layer, torch.randn(4, 64).to(on_cpu.DTYPE)
    adapters = model.step(MIXED)
    base.tp_group = SimpleNamespace(rank_in_group=1, world_size=2)
    monkeypatch.setattr(layers, "tensor_model_parallel_all_reduce", lambda y: sums.append(y) or -y)
    assert_close(-model.layer(name)(x)[0], model.expected(name, x, adapters) - base.bias)
    assert len(sums) == 1


def test_a_compiled_layer(plugin):
    model, name, x = load(Dense), "mlp.gate_up_proj", torch.randn(4, 64).to(on_cpu.DTYPE)
    model.manager.init_decode_cuda_graph_batch_info(4, 1)
    compiled = torch.compile(model.layer(name), fullgraph=True, backend="aot_eager")
    for adapters in ([None] * 4, MIXED):
        model.step(adapters)
        assert_close(compiled(x)[0], model.expected(name, x, adapters))


def test_deterministic_inference_keeps_sglangs_gemm(plugin, log):
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        load(Dense)
    assert summary(log).startswith("LoRA in 5 layers. ")


def test_the_embedding_stays_with_sglang(plugin, log):
    model = load(Dense, also=["embed_tokens"])
    model.step(MIXED)
    layer, tokens = model.model.embed_tokens, torch.tensor([3, 1, 4, 1])
    slot = model.manager.memory_pool.get_buffer_id(model.ids["wide"])
    a, b = layer.embedding_A_buffer[slot].normal_(), layer.embedding_B_buffer[slot].normal_()
    expected = layer.weight[tokens].double()
    expected[MIXED.index("wide")] += 2 * b.double() @ a[:, 4].double()
    assert_close(layer(tokens), expected)
    assert "the LoRA of VocabParallelEmbedding in 1 layer (it is no linear layer)" in summary(log)


def assert_left(log, calls, why, **options):
    model = load(Dense, **options)
    calls.clear()
    assert_right(model, model.step(MIXED))
    assert not calls
    assert summary(log).startswith("nothing in this model. Left to SGLang: LoRA in ")
    assert why in summary(log)


def test_another_back_end_is_the_users_choice(plugin, log, calls):
    assert_left(log, calls, "(--lora-backend is triton)", backend="triton")


def test_a_rank_off_our_fast_paths_stays_with_sglang(plugin, log, calls):
    assert_left(log, calls, "multiples of 8", max_rank=20)
    assert len(log("WARNING")) == 1


def test_with_no_cuda_kernels_all_stays_with_sglang(plugin, log, calls, monkeypatch):
    monkeypatch.setattr(trials, "KERNELS", "cuda")
    assert_left(log, calls, "cuda")
    sparse = load(Sparse)
    calls.clear()
    assert_close(*sparse.run(sparse.step(MIXED)))
    assert not calls
    assert len(log("WARNING")) == 2


def test_a_release_with_another_argument_is_left(plugin, log, calls, rewrite):
    rewrite(ChunkedSgmvLoRABackend, "prepare_lora_batch", (r"bool=False\)", "bool=False, new=0)"))
    assert_left(log, calls, "prepare_lora_batch takes (")


def test_a_release_that_scales_otherwise_is_left(plugin, log, rewrite):
    rewrite(layers.QKVParallelLinearWithLoRA, "apply_lora", ("x=x", "x=2 * x"))
    rewrite(lora_moe_runners, "_add_lora_down_delta", ("routed_weight=True", "routed_weight=False"))
    load(Dense), load(Sparse)
    dense, sparse = log("INFO")
    assert "GEMM in 4 layers" in dense
    assert "LoRA in 1 layer (QKVParallelLinearWithLoRA.forward differs from ours by" in dense
    assert "LoRA on experts in 1 layer (after_down differs from ours by" in sparse


def test_a_release_with_another_base_keeps_its_gemm(plugin, log, rewrite):
    rewrite(layers.RowParallelLinearWithLoRA, "forward", ("bias=bias_", "bias=None"))
    load(Dense)
    assert summary(log).startswith("LoRA in 1 layer and LoRA with its GEMM in 4 layers. ")
    assert len(log("WARNING")) == 1


def test_unregister_undoes_it(plugin):
    build = lora_moe_runners.build_lora_hooks
    model = load(Sparse)
    assert lora_moe_runners.build_lora_hooks is not build
    integration.unregister()
    assert lora_moe_runners.build_lora_hooks is build
    assert lora_registry.get_backend_from_name("csgmv") is ChunkedSgmvLoRABackend
    assert_close(*model.run(model.step(MIXED)))
