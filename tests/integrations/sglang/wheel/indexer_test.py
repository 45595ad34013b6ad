"""Our top-k in the real SGLang's indexer, on batches that its attention back end describes."""

from tests.integrations.sglang.wheel import layers, support

# isort: split

import dataclasses
import random
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.attention.dsv4 import topk
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_exec
from sglang.test.kits.attention_unittest.attention_methods import dsa_attention as kit

from kernels.indexer import pages as paging
from tests.integrations.sglang.wheel.layers import DEVICE
from tilewright.integrations._indexer_trial import random_codes, random_pages
from tilewright.integrations._trial import Normal

pytest_plugins = layers.PLUGINS
pytestmark = pytest.mark.usefixtures("on_this_device")

HEADS, DIM, TOP_K, PAGE, CONTEXT, REQUESTS, DRAFTS = 32, 128, 32, 64, 256, 4, 3
DECODE, EXTEND, VERIFY = ForwardMode.DECODE, ForwardMode.EXTEND, ForwardMode.TARGET_VERIFY


def scores(q, weights, pages, slots):
    """Of one query against these slots, in fp64."""
    codes, scales = (part.flatten(0, 2).double() for part in paging.parts(pages))
    return weights.double() @ (q.double() @ codes[slots].T).relu() * scales[slots, 0]


def slots_of(table_row):
    return (table_row[:, None] * PAGE + torch.arange(PAGE, device=DEVICE)).flatten()


def paged_logits(q, pages, weights, lengths, table, schedule, width, clean_logits):
    rows = zip(q[:, 0], weights, table, strict=True)
    return torch.stack([scores(one, w, pages, slots_of(row)) for one, w, row in rows]).float()


def transform(logits, lengths, table, out, page_size, plan):
    out.fill_(-1)
    for row, length in enumerate(lengths.tolist()):
        best = logits[row, :length].topk(min(length, out.shape[1])).indices
        out[row, : len(best)] = slots_of(table[row])[best]


def expand_lengths(counts, ends, total, most):
    pairs = zip(counts.tolist(), ends.tolist(), strict=True)
    return torch.cat([torch.arange(end - count, end).int() + 1 for count, end in pairs])


@pytest.fixture(autouse=True)
def kernels_of_sglang(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(dsa_indexer, "resolve_fp8_paged_mqa_logits_fn", lambda: paged_logits)
        monkeypatch.setattr(topk, "plan_topk_v2", lambda lengths: torch.zeros(len(lengths) + 1))
        monkeypatch.setattr(topk, "topk_transform_paged_v2", transform)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        monkeypatch.setattr(dsa_backend, "seqlens_expand_triton", expand_lengths)
        monkeypatch.setattr(Indexer, "sm_count", 132, raising=False)


def make_indexer(**config):
    sizes = 64, HEADS, DIM, 64, TOP_K, 64, CONTEXT, 10000.0
    with mock.patch.object(dsa_indexer, "get_rope_wrapper"):  # which only its prolog uses
        return layers.build(Indexer, *sizes, 0, None, config=SimpleNamespace(**config))


class Server:
    """SGLang's back end and pools, with random keys in shuffled pages."""

    def __init__(self, indexer, **options):
        case = kit.DSAAttentionCase(
            name="", backend="dsa", forward_mode=VERIFY, num_heads=64, num_kv_heads=1,
            page_size=PAGE, prefix_lens=(0,) * REQUESTS, extend_lens=(DRAFTS,) * REQUESTS,
        )  # fmt: skip
        config = kit.TinyDSAModelConfig(
            num_heads=64, head_dim=512, hidden_size=64, context_len=CONTEXT, qk_rope_head_dim=64,
            index_topk=TOP_K,
        )  # fmt: skip
        self.runner = runner = kit.DSAMockModelRunner(
            case=case, model_config=config, dtype=torch.bfloat16, device=DEVICE.type,
            max_context_len=CONTEXT, head_dim=512, dsa_decode_backend="fa3", **options,
        )  # fmt: skip
        self.indexer, self.draw = indexer, Normal(DEVICE, torch.float32)
        self.backend = dsa_backend.DeepseekSparseAttnBackend(runner)
        self.pages = runner.token_to_kv_pool.get_index_k_with_scale_buffer(0).unflatten(
            1, (PAGE, -1)
        )
        self.pages.copy_(random_pages(self.draw, len(self.pages), PAGE, DIM))
        self.slots = runner.req_to_token_pool.req_to_token
        blocks = torch.randperm(REQUESTS * CONTEXT // PAGE).to(DEVICE) + 1
        self.slots[1:] = slots_of(blocks).view(REQUESTS, CONTEXT)

    def describe(self, mode, requests):
        """Each request is its row of slots, its new tokens, and its keys with them."""
        rows, counts, ends = map(list, zip(*requests, strict=True))
        starts = [end - count for count, end in zip(counts, ends, strict=True)]
        lengths = torch.tensor(starts if mode == VERIFY else ends)
        tokens = torch.zeros(sum(counts), dtype=torch.long, device=DEVICE)
        batch = ForwardBatch(
            *(mode, len(rows), tokens, tokens.new_tensor(rows), lengths.to(DEVICE), tokens),
            *(int(lengths.sum()),),
            seq_lens_cpu=lengths,
        )
        if mode not in (DECODE, VERIFY):
            batch.extend_seq_lens, batch.extend_seq_lens_cpu = (
                tokens.new_tensor(counts).int(),
                counts,
            )
            batch.extend_prefix_lens_cpu, batch.extend_num_tokens = starts, len(tokens)
        return batch

    def assert_selects(self, mode, requests, naming="slots", prepare=None, out=None, padding=2):
        batch = self.describe(mode, requests)
        tokens = len(batch.input_ids)
        q, weights = (
            random_codes(self.draw, tokens + padding, HEADS, DIM),
            self.draw(tokens + padding, HEADS, 1),
        )
        with forward_context(ForwardContext(self.backend)):
            (prepare or self.backend.init_forward_metadata)(batch)
            arguments = batch, 0, q, weights, self.backend.get_indexer_metadata(0, batch)
            if mode.is_extend_without_speculative():
                got = self.indexer._get_topk_ragged(*arguments, out)
            else:
                got = self.indexer._get_topk_paged(*arguments)
        assert out is None or got is out
        assert len(got) == len(q) and (got[tokens:] == -1).all()

        firsts = accumulate((end for *_, end in requests), initial=0)
        queries = [
            (self.slots[row, :seen], first)
            for (row, count, end), first in zip(requests, firsts, strict=False)
            for seen in range(end - count + 1, end + 1)
        ]
        for token, (slots, first) in enumerate(queries):
            exact = scores(q[token], weights[token, :, 0], self.pages, slots)
            best = exact.topk(min(TOP_K, len(slots))).indices.sort().values
            expected = {"slots": slots[best], "positions": best, "ragged": first + best}[naming]
            assert got[token].tolist() == [*expected.tolist(), *[-1] * (TOP_K - len(best))]


@pytest.fixture
def make_server(plugin, log):
    servers = []

    def make(dsa_prefill_backend="flashmla_sparse", **options):
        (indexer,) = support.load_model(make_indexer())
        assert "runs the indexer's top-k in 1 layer" in log("INFO")[0], log("WARNING")
        servers.append(Server(indexer, dsa_prefill_backend=dsa_prefill_backend, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.runner._server_args_override.restore()


DRAFTED = [(3, DRAFTS, 130), (1, DRAFTS, 20)]
PROMPTS = [(2, 5, 200), (4, 40, 40), (1, 1, 65)]


@pytest.mark.parametrize(
    ("mode", "requests"),
    [
        (DECODE, [(2, 1, 200), (1, 1, 1), (4, 1, 64)]),
        (VERIFY, DRAFTED),
        (ForwardMode.DRAFT_EXTEND_V2, DRAFTED),
        (EXTEND, PROMPTS),
        (EXTEND, [(1, 70, 70), (3, 2, 2)]),
        (ForwardMode.MIXED, PROMPTS),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_selects_the_best_keys_in_one_call(make_server, calls, mode, requests, fused):
    server = make_server()
    calls.clear()
    with envs.SGLANG_DSA_FUSE_TOPK.override(fused):
        server.assert_selects(mode, requests, "slots" if fused else "positions")
    ((name, call),) = calls
    assert name == "indexer_topk" and (mode != VERIFY or len(call.seq_lens) == len(requests))


def test_a_prefill_on_an_fp8_cache_names_keys_end_to_end(make_server):
    out = torch.full((48, TOP_K), -1, dtype=torch.int32, device=DEVICE)  # as a prefill graph's
    make_server(fp8_kv_cache=True).assert_selects(EXTEND, PROMPTS, "ragged", out=out)


@pytest.mark.parametrize("seed", range(4))
def test_any_batch_of_prompts(make_server, seed):
    draw = random.Random(seed)
    rows = draw.sample(range(1, REQUESTS + 1), draw.randint(1, REQUESTS))
    ends = [draw.randint(1, CONTEXT) for _ in rows]
    requests = [
        (row, draw.randint(1, min(end, 9)), end) for row, end in zip(rows, ends, strict=True)
    ]
    make_server().assert_selects(EXTEND, requests, padding=draw.randint(0, 3))


@pytest.mark.parametrize(("mode", "count"), [(DECODE, 1), (VERIFY, DRAFTS)])
def test_on_the_buffers_of_a_cuda_graph(make_server, mode, count):
    server = make_server()
    backend = server.backend
    backend.init_cuda_graph_state(REQUESTS, REQUESTS * DRAFTS)
    backend.init_forward_metadata_out_graph(
        server.describe(mode, [(0, count, count + 1)] * 2), True
    )
    requests = [(3, count, 130), (1, count, 20)]
    server.assert_selects(mode, requests, prepare=backend.init_forward_metadata_out_graph)


def test_a_batch_with_a_table_of_its_own_stays_with_sglang(make_server, log, calls):
    server = make_server()
    calls.clear()
    with forward_context(ForwardContext(server.backend)):
        batch = server.describe(DECODE, [(2, 1, 200)])
        server.backend.init_forward_metadata(batch)
        metadata = server.backend.get_indexer_metadata(0, batch)
        metadata = dataclasses.replace(metadata, indexer_page_table=metadata.get_page_table_64())
        q, weights = random_codes(server.draw, 1, HEADS, DIM), server.draw(1, HEADS, 1)
        keys = server.indexer._get_topk_paged(batch, 0, q, weights, metadata)
    assert torch.isin(keys, server.slots[2]).all()
    assert not calls and "do not share pages" in log("INFO")[-1]


@pytest.mark.parametrize(
    ("config", "flags", "why"),
    [
        ({"index_local_tokens": 4}, {}, "always keeps"),
        ({}, {"dsa_topk_backend": "torch"}, "you chose"),
    ],
)
def test_says_why_an_indexer_stays(plugin, log, config, flags, why):
    with get_exec().kernel.override(**flags):
        (indexer,) = support.load_model(make_indexer(**config))
    assert why in log("INFO")[0] and "_get_topk_paged" not in vars(indexer)


@pytest.mark.parametrize(
    ("name", "edit", "difference"),
    [
        ("_get_topk_paged", (r"weights = weights\.", "weights = -weights."), "of the keys"),
        ("_get_topk_ragged", (r"=None\) ->", "=None, bias=None) ->"), "bias"),
    ],
)
def test_a_release_that_differs_keeps_its_indexer(plugin, log, rewrite, name, edit, difference):
    layers.rewrite_method(rewrite, Indexer, name, edit)
    (indexer,) = support.load_model(make_indexer())
    (warning,) = log("WARNING")
    assert difference in warning and name not in vars(indexer)
