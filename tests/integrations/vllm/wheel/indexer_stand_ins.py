"""Stands in for the kernels that vLLM's indexer has for CUDA alone. A pytest plug-in.

PYTEST_DONT_REWRITE: it asserts nothing.
"""

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers import indexer_topk
from vllm.model_executor.layers import sparse_attn_indexer as function
from vllm.v1.attention.backends.mla import indexer as backend
from vllm.v1.worker import workspace

from kernels.indexer import pages

CPU = torch.device("cpu")


def scores(q, weights, keys, scales):
    return torch.einsum("hk,h->k", (q.float() @ keys.float().T).relu(), weights) * scales


def gather(cache, keys, scales, block_table, bounds):
    for blocks, start, end in zip(block_table, bounds, bounds[1:], strict=False):
        codes, own = (part[blocks].flatten(0, 2)[: end - start] for part in pages.parts(cache))
        keys[start:end], scales.view(torch.float32)[start:end] = codes.to(keys.dtype), own


def prefill_logits(q, keys, weights, starts, ends, width, **_):
    logits = torch.zeros(len(weights), width)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        logits[row, : end - start] = scores(q[0][row], weights[row], *(k[start:end] for k in keys))
    return logits


def decode_logits(q, cache, weights, lengths, block_table, *_, **__):
    codes, scales = (part[block_table].flatten(1, 3) for part in pages.parts(cache))
    rows = [(i, query) for i, queries in enumerate(q[0]) for query in queries]
    own = zip(rows, weights, strict=True)
    return torch.stack([scores(query, w, codes[i], scales[i, :, 0]) for (i, query), w in own])


def select(logits, ends, indices):
    """In the order of the scores, as nothing promises another."""
    for row, end, out in zip(logits, ends.flatten(), indices, strict=True):
        best = row[:end].argsort(descending=True)[: len(out)]
        out[: len(best)] = best


@pytest.fixture
def on_the_cpu(engine, monkeypatch):
    monkeypatch.setattr(engine.model_config, "max_model_len", 1024, raising=False)
    monkeypatch.setattr(engine.compilation_config, "static_forward_context", {})
    monkeypatch.setattr(engine.attention_config, "sparse_mla_prefill_workspace_factor", 5)
    monkeypatch.setattr(backend, "num_compute_units", lambda _: 4)
    monkeypatch.setattr(function, "fp8_fp4_mqa_logits", prefill_logits)
    monkeypatch.setattr(function, "fp8_fp4_paged_mqa_logits", decode_logits)
    monkeypatch.setattr(_custom_ops, "cp_gather_indexer_k_quant_cache", gather)
    monkeypatch.setattr(
        _custom_ops, "top_k_per_row_prefill", lambda x, _, ends, out, *__: select(x, ends, out)
    )
    monkeypatch.setattr(
        indexer_topk.SparseIndexerTopk,
        "forward",
        lambda _, x, ends, __, out, *___: select(x, ends, out),
    )
    workspace.init_workspace_manager(CPU)
    yield
    workspace.reset_workspace_manager()
