"""The indexer's ops keep the rules of every op."""

# ruff: noqa: RUF012
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilewright
from kernels.indexer import fp8, reference
from kernels.indexer.cases import DEEPSEEK
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.harness.contract import LONG, Contract
from tests.indexer import support
from tests.indexer.support import CACHES

QUERIES = ("q", "q_scale", "head_weights")


class TestProlog(Contract):
    op = "indexer_prolog"
    backends = ("cuda", "triton", "ascend", "torch")
    written, indices, ignored = (*CACHES, *QUERIES), ("slots",), ("w",)
    sample, long_sample = Case(), Case(LONG)
    on_gpu = {f"deepseek_{count}": replace(DEEPSEEK, tokens=count) for count in (8, 100, 512, 2048)}
    on_gpu |= {f"fp8_{count}": fp8.Case(replace(DEEPSEEK, tokens=count)) for count in (8, 2048)}
    in_modes = {"fp8": fp8.Case(), "bf16": fp8.Case(operands=torch.bfloat16)}
    opchecked = compiled = {"no_hadamard": Case(hadamard=None), "fp8": fp8.Case()}
    lone_views = ("k_cache", "q")
    far_axes = [(name, 0) for name in ("x", "q_norm", "k_cache", "q")]
    some_tokens = staticmethod(support.some_tokens)

    def make_inputs(self, case, device, seed):
        return (make_inputs if isinstance(case, Case) else fp8.make_inputs)(case, device, seed)

    def far_inputs(self, name, device):
        return make_inputs(Case(3), device) | {"slots": torch.tensor([0, 1, 31], device=device)}

    def make_step(self, backend, inputs):
        if backend == "ascend" and inputs["w"].w_qb.dtype != torch.int8:
            pytest.skip("the ascend back end has only int8")
        packed = {"w": support.pack(inputs["w"], backend), "backend": backend}
        return lambda **inputs: tilewright.indexer_prolog(**inputs | packed)

    def destinations(self, inputs):
        like = zip(QUERIES, support.run_prolog(inputs, "torch"), strict=False)
        return {name: x.fill_(torch.nan if x.is_floating_point() else -128) for name, x in like}

    def check(self, backend, inputs):
        """Views give the very bits of their compact copies."""
        out = [inputs.pop(name) for name in QUERIES]
        compact = tree_map_only(torch.Tensor, torch.Tensor.contiguous, inputs)
        expected = support.assert_prolog_right(compact, backend)
        returned = support.prolog_step(backend)(**inputs, out=out)
        assert all(one is other for one, other in zip(returned, out, strict=True))
        harness.assert_same_bits([*out, *(inputs[name] for name in CACHES)], expected)


class TestTopK(Contract):
    op = "indexer_topk"
    written, indices = ("out",), ("block_table",)
    sample, long_sample = Search(exact=True), Search(((LONG, LONG),))
    opchecked = compiled = {"fp8": Search(page=64, fp8=True)}
    on_gpu = {"rounded_scores": Search(), **opchecked}
    as_views = {"long_pages": Search(exact=True, page=128)}
    in_modes = {"close_scores": Search(((4, 999),), top_k=300), **opchecked}
    far_axes = [("q", 0), ("k_cache", 0)]
    make_inputs = staticmethod(make_search)

    def far_inputs(self, name, device):
        return make_search(Search(((3, 64),), exact=True), device)

    def some_tokens(self, inputs, tokens):
        bounds = {"cu_seqlens_q": inputs["cu_seqlens_q"].clamp(max=tokens.stop)}
        given = [name for name in QUERIES if inputs[name] is not None]
        return inputs | bounds | {name: inputs[name][tokens] for name in given}

    def destinations(self, inputs):
        return {"out": inputs["q"].new_full((len(inputs["q"]), inputs["top_k"]), 7).int()}

    def check(self, backend, inputs):
        out = inputs.pop("out")
        assert tilewright.indexer_topk(**inputs, out=out, backend=backend) is out
        harness.assert_same_bits(out, reference.indexer_topk(**inputs))
