"""Kimi delta attention in flash-linear-attention (FLA) and vLLM, for raw gates and V first."""

import importlib
from collections.abc import Sequence
from functools import partial

import torch

from kernels.gated_delta_rule.cases import Inputs
from kernels.workload import Outputs, Step
from tools.bench.rivals.common import after_a_null_row
from tools.bench.rivals.gated_delta_rule import compact, in_fla_decode


def fla_prefill(sets: Sequence[Inputs]) -> list[Step]:
    """A bound lets it use tensor cores within a chunk. All steps share their chunk tables."""
    from fla.ops.kda import chunk_kda

    shared = {"cu_seqlens": sets[0]["cu_seqlens"], "safe_gate": "lower_bound" in sets[0]}
    return [partial(chunk_kda, **_compacted(one) | shared, use_gate_in_kernel=True) for one in sets]


def fla_decode(sets: Sequence[Inputs]) -> list[Step]:
    from fla.ops.kda import fused_recurrent_kda

    return in_fla_decode(fused_recurrent_kda, sets)


def vllm_prefill(sets: Sequence[Inputs]) -> list[Step]:
    """FlashKDA, which needs a bound."""
    importlib.import_module("vllm._flashkda_C")
    ops, bounds = torch.ops._flashkda_C, sets[0]["cu_seqlens"]
    _, tokens, heads, key_dim = sets[0]["q"].shape
    size = ops.get_workspace_size(tokens, heads, len(bounds) - 1)
    workspace = bounds.new_empty(size, dtype=torch.uint8)

    def step(inputs: Inputs) -> Outputs:
        start = inputs["initial_state"]
        o, final = torch.empty_like(inputs["v"]), torch.empty_like(start)
        by_token = [inputs[name] for name in ("q", "k", "v", "g", "beta")]
        gates = inputs["A_log"], inputs["dt_bias"].view(heads, key_dim), inputs["lower_bound"]
        ops.fwd(*by_token, key_dim**-0.5, o, workspace, *gates, start, final, bounds, None, None)
        return o, final

    return [partial(step, _compacted(one)) for one in sets]


def vllm_decode(sets: Sequence[Inputs]) -> list[Step]:
    """It takes q, k and v side by side, and the sequences as the tokens of a batch of one."""
    kernels = importlib.import_module(
        "vllm.models.kimi_k3.nvidia.ops.third_party.kda.fused_recurrent"
    )
    decode = kernels.fused_recurrent_kda_packed_decode

    def step_on(inputs: Inputs) -> Step:
        qkv = torch.cat([inputs[name].flatten(1) for name in "qkv"], dim=1)
        raw = [inputs[name].transpose(0, 1) for name in ("g", "beta")]
        gates = inputs["A_log"], inputs["dt_bias"], inputs.get("lower_bound")
        pool = after_a_null_row(inputs["state"])
        rows = torch.arange(1, len(pool), dtype=torch.int32, device=pool.device)
        return lambda: (decode(qkv, *raw, *gates, pool, rows)[0].transpose(0, 1), pool[1:])

    return [step_on(inputs) for inputs in sets]


def _compacted(inputs: Inputs) -> Inputs:
    return inputs | dict(zip("qkv", compact(inputs), strict=True))
