"""W4A16 in vLLM's Marlin and Machete, for groups of under K values in their plain order."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kernels.gemm.cases import Inputs
from kernels.workload import Step
from tools.bench.rivals.common import vllm_ops

_LOCKS = 1024  # Marlin needs one for each SM


def marlin(sets: Sequence[Inputs]) -> list[Step]:
    """As vLLM calls it by default: it reduces in fp32, and with no atomics."""
    ops, locks = vllm_ops(), sets[0]["a"].new_zeros(_LOCKS, dtype=torch.int32)

    def step_on(inputs: Inputs) -> Step:
        a, codes, zeros = inputs["a"], inputs["codes"], inputs["zeros"]
        k, n = codes.shape
        return partial(
            ops.marlin_gemm,
            a=a,
            c_or_none=None,
            b_q_weight=ops.gptq_marlin_repack(_in_words(codes.T).T.contiguous(), k, n, 4, False),
            b_bias_or_none=None,
            b_scales=_dealt(inputs["scales"], 64, 8),
            a_scales=None,
            global_scale=None,
            b_zeros_or_none=None
            if zeros is None
            else _in_words(_dealt(_dealt(zeros, 64, 8), 8, 2)),
            workspace=locks,
            b_type_id=_type_id(inputs),
            size_m=len(a),
            size_n=n,
            size_k=k,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )

    return [step_on(inputs) for inputs in sets]


def machete(sets: Sequence[Inputs]) -> list[Step]:
    """With its own choice of schedule. It adds its zero points after it has scaled."""
    ops = vllm_ops()

    def step_on(inputs: Inputs) -> Step:
        a, codes, scales, zeros = (inputs[name] for name in ("a", "codes", "scales", "zeros"))
        return partial(
            ops.machete_mm,
            A=a,
            B=ops.machete_prepack_B(_in_words(codes.T).T, a.dtype, _type_id(inputs), scales.dtype),
            b_type=_type_id(inputs),
            out_type=None,
            group_scales=scales,
            group_zeros=None if zeros is None else -scales * zeros,
            group_size=len(codes) // len(scales),
            channel_scales=None,
            token_scales=None,
            schedule=None,
        )

    return [step_on(inputs) for inputs in sets]


def _type_id(inputs: Inputs) -> int:
    from vllm.scalar_type import scalar_types

    return (scalar_types.uint4b8 if inputs["zeros"] is None else scalar_types.uint4).id


def _in_words(nibbles: Tensor) -> Tensor:
    """Each eight of a row in an int32, from its low end."""
    low, high = nibbles.contiguous().unflatten(1, (-1, 2)).unbind(2)
    return (low + 16 * high).view(torch.int32)


def _dealt(values: Tensor, run: int, hands: int) -> Tensor:
    """Each `run` of values, dealt like cards into `hands` that then lie side by side."""
    return values.view(-1, run // hands, hands).mT.reshape(values.shape)
