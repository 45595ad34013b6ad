"""The forward of vLLM's `ChunkGatedDeltaRule` op. This needs no vLLM until it is mixed into it."""

from typing import Any

import torch
from torch import Tensor

from tilewright.gated_delta_rule.api import chunk_gated_delta_rule


class Prefill:
    """vLLM gathers the states before this op and scatters them after it, so no index reaches us.

    Decode stays with vLLM, which therefore keeps state 0 as padding.
    """

    backend: str | None = None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        chunk_offsets: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = True,
        core_attn_out: Tensor | None = None,
        aiter_prefill_metadata: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The chunk tables and the metadata describe other kernels' work, and go unused."""
        if initial_state is not None and initial_state.dtype == torch.float16:
            initial_state = initial_state.float()
        out = None if core_attn_out is None else core_attn_out.view(-1)[: v.numel()].view(v.shape)
        return chunk_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens,
            state_v_first=True,
            out=out,
            backend=self.backend,
        )
