"""The plug-in's top-k, behind the real vLLM's indexer layer, metadata builder and function.

Only the kernels that vLLM has for CUDA alone are stood in for.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel.support import load_model

# isort: split
from vllm import envs
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as function
from vllm.models.deepseek_v32 import attention

from kernels.indexer import checks
from tests.integrations.support import counts
from tests.integrations.vllm.wheel.indexer_stand_ins import CPU, prefill_logits
from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._indexer import trial

pytest_plugins = [
    "tests.integrations.support",
    "tests.integrations.vllm.wheel.support",
    "tests.integrations.vllm.wheel.indexer_stand_ins",
]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "on_the_cpu", "plugin")

TOP_K = 48
MIXED = [(1, 200), (1, 7), (30, 170), (5, 5), (21, 90)]


def make_layer(engine, heads=16, name="layer"):
    """Its attention has no back end for a CPU, and so is left out."""
    sizes = {"index_topk": TOP_K, "index_n_heads": heads, "index_head_dim": 128}
    config, buffer = SimpleNamespace(**sizes, qk_rope_head_dim=64), torch.empty(99, TOP_K).int()
    layer = object.__new__(attention.DeepseekV32Attention)
    torch.nn.Module.__init__(layer)
    layer.indexer = attention.DeepseekV32Indexer(
        engine, config, 32, 32, None, engine.cache_config, buffer, name
    )
    off = dict.fromkeys(["skip_topk", "use_pcp", "pcp_shard_decode_requests"], False)
    vars(layer).update(off, topk_indices_buffer=buffer, dcp_manager=None, _vllm_config=engine)
    vars(layer).update(layer_name=name, _dense_mha_metadata_layer_name="", kv_cache=None)
    layer.impl = SimpleNamespace(record_logical_topk_ready=lambda: None)
    return layer


def run(layer, requests, change=lambda metadata: None):
    """Returns the layer's selection, and what `indexer_topk`'s oracle needs."""
    indexer, metadata = layer.indexer, trial.describe(layer.indexer, requests, CPU)
    given = trial.arguments(indexer, requests, CPU)
    q, weights, indexer.k_cache.kv_cache = given["q_quant"], given["weights"], given["kv_cache"]
    change(metadata)
    step = {indexer.k_cache.prefix: metadata, layer.layer_name: None}
    layer.topk_indices_buffer.fill_(-1)
    arguments = [None, given["hidden_states"], None, None, q, None, weights, *[None] * 4]
    name = [layer.layer_name] * hasattr(layer, "uses_fused_sp_shardq")
    with override_forward_context(ForwardContext({layer.layer_name: layer}, step, {})):
        layer._sparse_indexer_and_attn(*arguments, torch.empty(1), *name)
    new, lengths = torch.tensor(requests).T
    return layer.topk_indices_buffer[: len(q)].clone(), {
        "q": q,
        "q_scale": None,
        "head_weights": weights,
        "k_cache": given["kv_cache"],
        "k_scale_cache": None,
        "block_table": metadata.block_table,
        "seq_lens": lengths,
        "cu_seqlens_q": torch.nn.functional.pad(new.cumsum(0), (1, 0)),
        "top_k": TOP_K,
    }


def served_calls(layer, requests, calls):
    calls.clear()
    checks.check_selection(*run(layer, requests))  # vLLM's own would not ascend
    return counts(calls)["indexer_topk"]


@pytest.mark.parametrize("heads", [64, 32], ids=["deepseek", "glm5"])
def test_decodes_prefills_and_mixed_steps(heads, engine, calls, log):
    layers = [make_layer(engine, heads, name) for name in ("first", "second")]
    load_model(*layers)
    (line,) = log("INFO")
    assert "runs the indexer's top-k in 2 layers" in line and not log("WARNING")
    steps = [MIXED[:2], MIXED[2:], MIXED, [(1, 64), (1, 65), (1, 0)]]
    assert [served_calls(layers[1], step, calls) for step in steps] == [1, 1, 2, 1]


def test_a_prefill_that_vllm_cuts_into_chunks(engine, calls, monkeypatch):
    load_model(layer := make_layer(engine))
    monkeypatch.setattr(envs, "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", 1)
    assert served_calls(layer, [(1, 60), (70, 6000), (9, 50), (11, 99)], calls) == 4


@pytest.mark.parametrize("drafts", [1, 2])
def test_draft_tokens(drafts, engine, calls, monkeypatch):
    """vLLM keeps a request's two rows together, and makes three into three requests."""
    guessing = SimpleNamespace(num_speculative_tokens=drafts, enable_adaptive_verification=False)
    monkeypatch.setattr(engine, "speculative_config", guessing)
    load_model(layer := make_layer(engine))
    assert served_calls(layer, [(1 + drafts, 129), (1 + drafts, 49), (20, 90)], calls) == 2


@pytest.mark.skipif(not hasattr(function, "PrefillRowShard"), reason="this release has none")
@pytest.mark.parametrize(
    ("rank", "rows"), [(0, slice(2, 12)), (1, slice(12, 40)), (2, slice(40, 58))]
)
def test_a_rank_selects_for_its_share_of_the_prefill(rank, rows, engine, monkeypatch):
    load_model(layer := make_layer(engine))
    expected, sent = run(layer, MIXED)[0], []

    def all_gatherv(own, **_):
        sent.append(own)
        return expected[2:]

    def shard(metadata):
        metadata.prefill.row_shard_sizes = [10, 28, 18]

    monkeypatch.setattr(function, "get_tensor_model_parallel_rank", lambda: rank)
    monkeypatch.setattr(function, "get_tp_group", lambda: SimpleNamespace(all_gatherv=all_gatherv))
    assert torch.equal(run(layer, MIXED, shard)[0], expected)
    assert torch.equal(*sent, expected[rows])


def assert_left_to_vllm(layer, requests, calls):
    calls.clear()
    chosen = run(layer, requests)[0]
    assert not calls and (chosen[:, 0] >= 0).all()


def test_a_prefill_within_top_k_stays_with_vllm(engine, calls):
    load_model(layer := make_layer(engine))
    assert_left_to_vllm(layer, [(20, 20), (9, TOP_K)], calls)


def test_a_chosen_top_k_back_end_is_kept(engine, calls, log, monkeypatch):
    monkeypatch.setattr(engine.kernel_config, "sparse_indexer_topk_backend", "per_row")
    load_model(layer := make_layer(engine))
    assert "topk_backend is not auto" in log("WARNING")[0]
    assert_left_to_vllm(layer, MIXED, calls)


def test_a_release_that_scores_otherwise_is_left_alone(engine, calls, log, monkeypatch):
    def without_weights(q, keys, weights, *rest, **_):
        return prefill_logits(q, keys, weights.abs(), *rest)

    monkeypatch.setattr(function, "fp8_fp4_mqa_logits", without_weights)
    load_model(layer := make_layer(engine))
    assert "of the keys that it selects are ours" in log("WARNING")[0]
    assert "; the indexer's top-k in 1 layer (only" in log("INFO")[0]
    assert_left_to_vllm(layer, MIXED, calls)


def test_an_argument_that_we_do_not_know(engine, calls, log, rewrite):
    passing = ("skip_topk_buffer_clear=True", r"\g<0>, candidate_block_size=1")
    rewrite(attention.DeepseekV32Attention, "_sparse_indexer_and_attn", passing)
    load_model(layer := make_layer(engine))
    assert_left_to_vllm(layer, MIXED, calls)
    assert "it is given candidate_block_size, which we do not know" in log("INFO")[-1]


def test_it_can_be_undone(engine, calls):
    load_model(layer := make_layer(engine))
    integration.unregister()
    assert_left_to_vllm(layer, MIXED, calls)
