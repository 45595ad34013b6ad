"""Our prolog in the real SGLang's indexer, against its own around fp64 kernels."""

from tests.integrations.sglang.wheel import layers, support

# isort: split

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_device, get_exec, get_model

from kernels.indexer import pages as paging
from kernels.qknorm_rope.reference import rope
from kernels.workload import relative_error
from tests.integrations.sglang.wheel.layers import DEVICE, normal
from tests.integrations.support import counts
from tilewright.integrations.sglang._indexer import trial

pytest_plugins = layers.PLUGINS
pytestmark = pytest.mark.usefixtures("on_this_device", "deep_gemm")

HIDDEN, RANK, HEADS, DIM, PAGE, POSITIONS, TOKENS = 256, 256, 16, 128, 64, 512, 11
FP8 = torch.float8_e4m3fn


def rotated_codes(x, table, positions, neox_style):
    x = rope(x.double(), *table[positions, None].double().chunk(2, -1), neox_style)
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(FP8), scales.float()


def quantise_queries(q, weights, scale, table, positions, hadamard, neox_style):
    assert not hadamard
    codes, scales = rotated_codes(q, table, positions, neox_style)
    return codes, weights[:, :, None] * scale * scales


def store_keys(k, pages, slots, gamma, beta, eps, table, positions, page, hadamard, neox_style):
    assert not hadamard
    k = torch.layer_norm(k.float(), [DIM], gamma, beta, eps)
    pages = pages.view(-1, page, DIM + 4)
    parts = paging.parts(pages)
    for part, new in zip(
        parts, rotated_codes(k[:, None], table, positions, neox_style), strict=True
    ):
        part[slots // page, slots % page] = new.float()
    pages.copy_(paging.join(*parts))


@pytest.fixture(autouse=True)
def kernels_of_sglang(engine, monkeypatch):
    monkeypatch.setattr(trial, "require_same_keys", lambda layer: None)
    if DEVICE.type == "cpu":
        for name, kernel in {
            "fused_q_indexer_rope_first_quant": quantise_queries,
            "fused_k_indexer_norm_rope_store": store_keys,
            "can_use_dsa_fused_store": lambda *_: True,
        }.items():
            monkeypatch.setattr(dsa_indexer, name, kernel, raising=False)


def make_indexer(is_neox=False, **options):
    """GLM-5's, or with `is_neox` DeepSeek-V3.2's."""
    sizes = HIDDEN, HEADS, DIM, 64, 32, RANK, POSITIONS, 10000.0, 0, None
    with (
        mock.patch.object(Indexer, "_can_use_dsa_indexer_fusion", return_value=not is_neox),
        get_device().override(device="cuda"),  # for which kind of RoPE it builds
    ):
        return layers.quantised(Indexer, *sizes, is_neox_style=is_neox, **options)


def run(indexer, inputs, **options):
    """The weighted queries, and every slot's key."""
    pool = DSATokenToKVPool(
        size=2 * PAGE, page_size=PAGE, kv_lora_rank=512, dtype=torch.bfloat16, qk_rope_head_dim=64,
        layer_num=1, device=DEVICE.type, index_head_dim=DIM, enable_memory_saver=False,
        kv_cache_dim=576,
    )  # fmt: skip
    *tensors, slots = inputs
    with forward_context(ForwardContext(SimpleNamespace(token_to_kv_pool=pool))):
        batch = SimpleNamespace(out_cache_loc=slots)
        q, weights = indexer._fused_q_prepare_and_store(*tensors, batch, 0, None, **options)
    codes, scales = paging.parts(pool.get_index_k_with_scale_buffer(0).view(-1, PAGE, DIM + 4))
    return q.float() * weights, (codes * scales).flatten(0, 2)


def assert_same_as_sglang(indexer, **options):
    indices = (torch.randperm(n)[:TOKENS].to(DEVICE) for n in (POSITIONS, 2 * PAGE))
    inputs = normal(TOKENS, HIDDEN), normal(TOKENS, RANK), *indices
    ours = run(indexer, inputs, **options)
    with mock.patch.dict(vars(indexer)):
        del indexer._fused_q_prepare_and_store
        theirs = run(indexer, inputs, **options)
    for one, other in zip(ours, theirs, strict=True):
        assert one.shape == other.shape and relative_error(one, other) < 2e-2
    assert torch.equal(ours[1].any(1), theirs[1].any(1))


@pytest.mark.parametrize("num_tokens", [None, 7])
@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_makes_the_same_queries_and_keys(plugin, log, calls, scale_fmt, num_tokens):
    indexer = make_indexer(scale_fmt=scale_fmt)
    with mock.patch("tilewright.integrations.sglang._block_fp8.linear.adopt", return_value=[]):
        support.load_model(indexer)
    assert "runs the indexer's prolog in 1 layer" in log("INFO")[0], log("WARNING")
    calls.clear()
    assert_same_as_sglang(indexer, num_tokens=num_tokens)
    assert counts(calls)["indexer_prolog"] == 1
    assert calls[0][1].power_of_two == bool(scale_fmt)


def test_follows_weights_that_are_reloaded(plugin):
    (indexer,), other = support.load_model(make_indexer()), make_indexer()
    indexer.load_state_dict(other.state_dict())
    assert_same_as_sglang(indexer)


@pytest.mark.parametrize(
    ("options", "flags", "why"),
    [({"is_neox": True}, {}, "a copy of its weights"), ({}, {"cpu_offload_gb": 1}, "offloaded")],
)
def test_says_why_a_prolog_stays(plugin, log, options, flags, why):
    indexer = make_indexer(**options)
    with get_exec().offload.override(**flags):
        support.load_model(indexer)
    assert why in log("INFO")[0] and "_fused_q_prepare_and_store" not in vars(indexer)


def test_weights_whose_addresses_are_published_stay_in_place(plugin, log):
    indexer = make_indexer()
    published = [weight.data_ptr() for weight in indexer.parameters()]
    with get_model().override(remote_instance_weight_loader_start_seed_via_transfer_engine=True):
        support.load_model(indexer)
    assert [weight.data_ptr() for weight in indexer.parameters()] == published
    assert "prolog in 1 layer (other servers read its weights" in log("INFO")[0]


def test_a_release_that_differs_keeps_its_prolog(plugin, log, rewrite):
    rewrite(Indexer, "_fused_q_quant", (r"self.n_heads \*\* \(-0.5\)", "1"))
    (indexer,) = support.load_model(make_indexer())
    (warning,) = log("WARNING")
    assert "weighted query differs" in warning and "_fused_q_prepare_and_store" not in vars(indexer)
