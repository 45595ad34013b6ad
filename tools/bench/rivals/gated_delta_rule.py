"""The delta rule in flash-linear-attention (FLA), FlashQLA and FlashInfer."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kernels.gated_delta_rule.cases import Inputs
from kernels.workload import Outputs, Step


def fla_prefill(sets: Sequence[Inputs]) -> list[Step]:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it would hand the call to FlashQLA
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _prefill(chunk_gated_delta_rule, sets)


def flashqla_prefill(sets: Sequence[Inputs]) -> list[Step]:
    from flash_qla import chunk_gated_delta_rule

    return _prefill(chunk_gated_delta_rule, sets)


def flashinfer_prefill(sets: Sequence[Inputs]) -> list[Step]:
    """It takes no batch axis, the decay in place of its log, and states with V first."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    bounds = sets[0]["cu_seqlens"].long()
    options = {"cu_seqlens": bounds, "max_seqlen": int(bounds.diff().max())}

    def step_on(inputs: Inputs) -> Step:
        tokens = [x[0] for x in (*compact(inputs), inputs["g"].exp(), inputs["beta"])]
        start = inputs["initial_state"].mT.contiguous()

        def step() -> Outputs:
            o, final = chunk_gated_delta_rule(
                *tokens, initial_state=start, output_final_state=True, **options
            )
            return o[None], final.mT

        return step

    return [step_on(inputs) for inputs in sets]


def fla_decode(sets: Sequence[Inputs]) -> list[Step]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return in_fla_decode(fused_recurrent_gated_delta_rule, sets)


def in_fla_decode(op: Callable[..., Outputs], sets: Sequence[Inputs]) -> list[Step]:
    """It writes the new state to a tensor of its own."""

    def step_on(inputs: Inputs) -> Step:
        return partial(
            op,
            *compact(inputs),
            **{name: x for name, x in inputs.items() if name not in ("q", "k", "v", "state")},
            initial_state=inputs["state"],
            output_final_state=True,
            use_gate_in_kernel="A_log" in inputs,
        )

    return [step_on(inputs) for inputs in sets]


def flashinfer_decode(sets: Sequence[Inputs]) -> list[Step]:
    """For raw gates, raw q and k, and states with V first."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    rest = ("state", "A_log", "g", "dt_bias", "beta")
    return [
        partial(gated_delta_rule_decode_pretranspose, *compact(one), *(one[name] for name in rest))
        for one in sets
    ]


def _prefill(op: Callable[..., Outputs], sets: Sequence[Inputs]) -> list[Step]:
    """All steps share their bounds: these libraries keep the chunk tables of a tensor they know."""
    shared = partial(op, cu_seqlens=sets[0]["cu_seqlens"], output_final_state=True)
    return [
        partial(shared, *compact(one), one["g"], one["beta"], initial_state=one["initial_state"])
        for one in sets
    ]


def compact(inputs: Inputs) -> list[Tensor]:
    """q, k and v. They are slices of one tensor, which a rival would copy in every step."""
    return [inputs[name].clone(memory_format=torch.contiguous_format) for name in "qkv"]
