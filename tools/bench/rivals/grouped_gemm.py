"""The grouped GEMM in DeepGEMM, vLLM's Triton kernel and torch.

Only the product is timed: each finds its rows padded as it likes, and its tables built.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernels.gemm.cases import Inputs
from kernels.gemm.grouped_cases import BLOCK, TOP_K
from kernels.workload import Outputs, Step
from tools.bench.rivals.common import deep_gemm, for_tma


class _Padding:
    """Where the rows lie once each group has more room than its load."""

    def __init__(self, loads: Tensor, rooms: Tensor) -> None:
        starts = rooms.cumsum(0) - rooms
        self.owners = torch.repeat_interleave(rooms.long())
        self._live = torch.arange(len(self.owners)).to(starts) < (starts + loads)[self.owners]
        self._spans = list(zip(starts.tolist(), loads.tolist(), strict=True))

    def spread(self, rows: Tensor, fill: int = 0) -> Tensor:
        bits = rows.view(torch.uint8) if rows.itemsize == 1 else rows  # fp8 cannot be indexed
        padded = bits.new_full((len(self._live), *rows.shape[1:]), fill)
        padded[self._live] = bits
        return padded.view(rows.dtype)

    def groups(self, padded: Tensor) -> list[Tensor]:
        return [padded.narrow(0, *span) for span in self._spans]


def deepgemm(sets: Sequence[Inputs]) -> list[Step]:
    """Groups start on its tiles, which are shorter where most groups are."""
    library, loads = deep_gemm(), sets[0]["offsets"].diff()
    tile = 64 if loads.sum() < 64 * loads.count_nonzero() else 128
    library.set_mk_alignment_for_contiguous_layout(tile)
    padding = _Padding(loads, loads + -loads % tile)
    owners = padding.spread(torch.repeat_interleave(loads), fill=-1)
    gemm = getattr(library, f"m_grouped_{_format(sets[0])}_gemm_nt_contiguous")
    return [_deepgemm_step(gemm, one, padding, (-1,), owners) for one in sets]


def deepgemm_masked(sets: Sequence[Inputs]) -> list[Step]:
    """Its layout for decode, in which every group has the room of the largest."""
    loads = sets[0]["offsets"].diff()
    padding = _Padding(loads, (loads + -loads % 128).max().expand_as(loads))
    gemm = getattr(deep_gemm(), f"m_grouped_{_format(sets[0])}_gemm_nt_masked")
    mean = -(-len(sets[0]["a"]) // len(loads))
    return [_deepgemm_step(gemm, one, padding, (len(loads), -1), loads, mean) for one in sets]


def vllm(sets: Sequence[Inputs]) -> list[Step]:
    """With the tiles that it would take for the whole layer, tuned if it has such."""
    from triton import language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )

    loads, rows, (experts, k, n) = sets[0]["offsets"].diff(), len(sets[0]["a"]), sets[0]["b"].shape
    is_fp8 = _format(sets[0]) == "fp8"
    hidden, inner = (k, n // 2) if n // 2 < k else (n, k)  # experts are narrower than their model
    weights = (experts, 2 * inner, hidden), (experts, hidden, inner)
    dtype, blocks = ("fp8_w8a8", [BLOCK, BLOCK]) if is_fp8 else (None, None)
    config = try_get_optimal_moe_config(*weights, TOP_K, dtype, rows // TOP_K, blocks)
    tile = config["BLOCK_SIZE_M"]
    padding = _Padding(loads, loads + -loads % tile)
    multiply = partial(
        invoke_fused_moe_triton_kernel,
        topk_weights=None,
        sorted_token_ids=padding.spread(torch.arange(rows).to(loads), fill=rows),
        expert_ids=padding.owners[::tile].int(),
        num_tokens_post_padded=loads.new_tensor([len(padding.owners)]),
        mul_routed_weight=False,
        top_k=1,
        config=config,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=is_fp8,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
        block_shape=blocks,
    )

    def step(
        inputs: Inputs, scale_a: Tensor | None = None, scale_b: Tensor | None = None
    ) -> Tensor:
        multiply(inputs["a"], inputs["b"].mT, inputs["out"][:, None], scale_a, scale_b)
        return inputs["out"]

    if is_fp8:
        return [partial(step, one, one["scale_a"].contiguous(), one["scale_b"].mT) for one in sets]
    return [partial(step, inputs) for inputs in sets]


def grouped_mm(sets: Sequence[Inputs]) -> list[Step]:
    return [
        partial(torch._grouped_mm, one["a"], one["b"], offs=one["offsets"][1:].clone())
        for one in sets
    ]


def _format(inputs: Inputs) -> str:
    return "fp8" if "scale_a" in inputs else "bf16"


def _deepgemm_step(
    gemm: Callable[..., object],
    inputs: Inputs,
    padding: _Padding,
    shape: Sequence[int],
    *tables: Any,
) -> Step:
    """`shape` is that of the axis of rows."""
    a: Any = padding.spread(inputs["a"]).unflatten(0, shape)
    weights = inputs["b"].mT
    if _format(inputs) == "fp8":
        a = a, for_tma(padding.spread(inputs["scale_a"]).unflatten(0, shape))
        weights = weights, inputs["scale_b"].mT
    out = inputs["out"].new_zeros(len(padding.owners), inputs["out"].shape[1])
    groups = padding.groups(out)

    def step() -> Outputs:
        gemm(a, weights, out.unflatten(0, shape), *tables)
        return groups

    return step
