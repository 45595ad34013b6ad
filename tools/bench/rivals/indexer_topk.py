"""The engines' top-k: DeepGEMM scores into a matrix, and a kernel of the engine's own selects.

Both score with the DeepGEMM that vLLM ships. The plans that they make once a step, for all layers,
are not timed. Their positions come in no order.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from kernels.indexer.inputs import Inputs
from kernels.workload import Step
from tools.bench.rivals.common import deep_gemm, vllm_ops

_MAX_DECODE_TOKENS = 2  # of a sequence, that DeepGEMM's paged kernel takes on Hopper
_MAX_SCORE_BYTES = 512 << 20  # vLLM's default

# Takes rows of scores, how many keys each row sees, and where to write its positions.
Select = Callable[[Tensor, Tensor, Tensor], object]


class _Batch:
    """A decode step of equal sequences, or the prefill of one, as an engine describes it."""

    def __init__(self, inputs: Inputs) -> None:
        self._deep_gemm, self._table = deep_gemm(), inputs["block_table"]
        lengths, self.page = inputs["seq_lens"], inputs["k_cache"].shape[1]
        new, self.context = len(inputs["q"]) // len(lengths), int(lengths.max())
        self.is_decode = new <= _MAX_DECODE_TOKENS
        self.visible = lengths[:, None] + torch.arange(1 - new, 1).to(lengths)
        self.zeros = torch.zeros_like(self.visible).flatten()
        # Fresh memory may hold the last contender's result, which would pass the check.
        self._out = lengths.new_full((len(inputs["q"]), inputs["top_k"]), -1)
        if self.is_decode:
            sms = self._deep_gemm.get_num_sms()
            self._plan = self._deep_gemm.get_paged_mqa_logits_metadata(self.visible, self.page, sms)
        else:
            self._bounds = lengths.new_tensor([0, self.context])
            self._keys = inputs["q"].new_empty((self.context, inputs["q"].shape[2]))
            self._scales = inputs["head_weights"].new_empty(self.context)

    def steps(self, sets: Sequence[Inputs], decode: Select, prefill: Select) -> list[Step]:
        run = partial(self._decode, decode) if self.is_decode else partial(self._prefill, prefill)
        return [partial(run, one["q"], one["head_weights"], one["k_cache"]) for one in sets]

    def _decode(self, select: Select, q: Tensor, weights: Tensor, cache: Tensor) -> Tensor:
        queries = q.unflatten(0, self.visible.shape), None
        paging = (self.visible, self._table, self._plan, self.context)
        score = self._deep_gemm.fp8_fp4_paged_mqa_logits
        select(score(queries, cache[:, :, None], weights, *paging), self.visible, self._out)
        return self._out

    def _prefill(self, select: Select, q: Tensor, weights: Tensor, cache: Tensor) -> Tensor:
        gather, score = torch.ops._C_cache_ops, self._deep_gemm.fp8_fp4_mqa_logits
        scale_bytes, keys = self._scales.view(torch.uint8).view(-1, 4), (self._keys, self._scales)
        gather.cp_gather_indexer_k_quant_cache(
            cache, keys[0], scale_bytes, self._table, self._bounds
        )
        step = _MAX_SCORE_BYTES // (4 * self.context)
        for rows in (slice(start, start + step) for start in range(0, len(q), step)):
            span = self.zeros[rows], self.visible[0, rows]
            scores = score((q[rows], None), keys, weights[rows], *span, self.context)
            select(scores, span[1], self._out[rows])
        return self._out


def vllm(sets: Sequence[Inputs]) -> list[Step]:
    batch, top_k, ops = _Batch(sets[0]), sets[0]["top_k"], vllm_ops()
    workspace = batch.zeros.new_zeros(1 << 20, dtype=torch.uint8)

    def decode(scores: Tensor, visible: Tensor, out: Tensor) -> None:
        kernel = ops.cooperative_topk if len(out) <= 64 else ops.persistent_topk
        kernel(scores, visible, out, workspace, top_k, batch.context)

    def prefill(scores: Tensor, visible: Tensor, out: Tensor) -> None:
        span = batch.zeros[: len(out)], visible
        ops.top_k_per_row_prefill(scores, *span, out, len(out), *scores.stride(), top_k)

    return batch.steps(sets, decode, prefill)


def sglang(sets: Sequence[Inputs]) -> list[Step]:
    from sglang.kernels.ops.attention.dsv4.topk import (
        plan_topk_v2,
        topk_transform_paged_v2,
        topk_transform_ragged_v2,
    )

    vllm_ops()  # for the gather
    batch = _Batch(sets[0])
    plan = plan_topk_v2(batch.visible.flatten()) if batch.is_decode else None

    def decode(scores: Tensor, visible: Tensor, out: Tensor) -> None:
        topk_transform_paged_v2(scores, visible.flatten(), None, out, batch.page, plan)

    def prefill(scores: Tensor, visible: Tensor, out: Tensor) -> None:
        offsets = batch.zeros[: len(out)]
        topk_transform_ragged_v2(scores, visible, out_offsets=offsets, out_indices=out)

    return batch.steps(sets, decode, prefill)
