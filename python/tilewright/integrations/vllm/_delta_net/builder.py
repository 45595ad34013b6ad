"""Describes a batch to our layers, in place of vLLM's builder of metadata.

A decode waits for the host, so this works in NumPy and sends the device only what our ops read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from tilewright import GATED_DELTA_CHUNK as CHUNK
from tilewright import GatedDeltaPlan
from tilewright._runtime import modes
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations.vllm._delta_net.core import NULL_ROW, Prompts, Steps
from tilewright.integrations.vllm._transfer import to_device

_Mask = NDArray[np.bool_]


class _Layout(NamedTuple):
    """What all groups of layers share. Each has its own rows of the pools."""

    common: Any  # vLLM's `CommonAttentionMetadata`
    steps: int  # the requests up to the last that decodes
    step_tokens: int
    accepted: Tensor | None  # with drafts
    prompts: range = range(0)  # the requests from the first that prefills
    prompt_start: int = 0
    plan: GatedDeltaPlan | None = None
    resumes: Tensor | None = None
    checkpoint: Any = None
    is_step: Tensor | None = None  # only if steps and prompts take turns


class Metadata(NamedTuple):
    steps: Steps | None
    prompts: Prompts | None
    layout: _Layout


class Backend(GDNAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Builder(GDNAttentionMetadataBuilder):  # type: ignore[misc]
    """Of its base it keeps the buffers that CUDA graphs read, and the finder of checkpoints."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_update_block_table = True
        if self.device.type == "cuda":  # asks the runner for all groups' rows in one launch
            self.mamba_aligned_state_indices: Tensor | None = None
        known = vars(self.vllm_config.cache_config) | {"num_speculative_blocks": self.num_spec}
        wanted = named_parameters(mamba_get_block_table_tensor)[3:]
        self._cache_settings = [known[name] for name in wanted]
        self._plan = GatedDeltaPlan(0, 0, self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Metadata:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        bounds = common.query_start_loc_cpu.numpy()[: count + 1]
        lengths = bounds[1:] - bounds[:-1]
        drafts = num_decode_draft_tokens_cpu if self.num_spec else None
        if drafts is not None and (is_step := drafts.numpy()[:count] >= 0).any():
            accepted = num_accepted_tokens
        else:
            is_step, accepted = (lengths == 1) & ~_starts_a_prompt(common, lengths), None

        if ((lengths > 0) & ~is_step).any():
            layout = self._with_prompts(common, bounds, is_step, accepted)
        else:  # a graph's padding stays in, and has the null row
            tokens = count if accepted is None else common.num_actual_tokens
            layout = _Layout(common, count, tokens, accepted)
        return self._in_rows(layout, common.block_table_tensor)

    def update_block_table(
        self, metadata: Metadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> Metadata:
        """vLLM 0.36 builds a batch with checkpoints anew for each group, and has no regather."""
        layout = metadata.layout
        if layout.checkpoint is not None:
            layout = layout._replace(checkpoint=layout.checkpoint.regather_state_indices(blk_table))
        return self._in_rows(layout, blk_table)

    def _with_prompts(
        self, common: Any, bounds: NDArray[np.integer], is_step: _Mask, accepted: Tensor | None
    ) -> _Layout:
        lengths = np.diff(bounds)
        is_prompt = (lengths > 0) & ~is_step
        prompts = range(int(is_prompt.argmax()), _through_last(lengths > 0))
        first, steps = prompts.start, min(_through_last(is_step), prompts.stop)
        if modes.batch_invariant:
            _require_aligned(common, lengths, is_prompt)
        own_bounds = bounds[first : prompts.stop + 1] - bounds[first]
        return _Layout(
            *(common, steps, int(bounds[steps]), accepted, prompts, int(bounds[first])),
            self._planned(own_bounds.tolist()),
            common.compute_num_computed_tokens()[first : prompts.stop] > 0,
            self.checkpoint_builder.build(common, list(prompts)),
            to_device(is_step.astype(np.int64), self.device).bool() if first < steps else None,
        )

    def _planned(self, bounds: list[int]) -> GatedDeltaPlan:
        """The GPU waits for this, and a new plan costs twice as much as an update."""
        room = self._plan.max_sequences, self._plan.max_tokens
        needed = max(room[0], len(bounds) - 1), max(room[1], bounds[-1])
        if needed != room:
            self._plan = GatedDeltaPlan(*needed, self.device)
        self._plan.update(bounds)
        return self._plan

    def _in_rows(self, layout: _Layout, block_table: Tensor) -> Metadata:
        rows = getattr(self, "mamba_aligned_state_indices", None)
        if rows is None:
            arguments = block_table, layout.common.seq_lens, self.kv_cache_spec
            rows = mamba_get_block_table_tensor(*arguments, *self._cache_settings)
        steps = self._steps(layout, rows) if layout.steps else None
        return Metadata(steps, _prompts(layout, rows) if layout.prompts else None, layout)

    def _steps(self, layout: _Layout, rows: Tensor) -> Steps:
        count, bounds, accepted = layout.steps, None, layout.accepted
        if layout.is_step is not None:
            rows = rows[:count].where(layout.is_step[:count, None], NULL_ROW)
        if accepted is not None or layout.is_step is not None:
            bounds = layout.common.query_start_loc[: count + 1]
        if accepted is None:
            rows = rows[:count, 0]
        else:
            rows, accepted = rows[:count, : self.num_spec + 1], accepted[:count]

        if (
            self.use_full_cuda_graph
            and not layout.prompts
            and count <= self.decode_cudagraph_max_bs
        ):
            if accepted is None:
                rows = self.non_spec_state_indices_tensor[:count].copy_(rows)
            else:
                rows = self.spec_state_indices_tensor[:count].copy_(rows)
                bounds = self.spec_query_start_loc[: count + 1].copy_(bounds)
                accepted = self.num_accepted_tokens[:count].copy_(accepted)
        return Steps(layout.step_tokens, rows, bounds, accepted)


def require_known_methods() -> None:
    for ours in (Builder.build, Builder.update_block_table):
        require_signature(getattr(Builder.__base__, ours.__name__), named_parameters(ours))


def _prompts(layout: _Layout, rows: Tensor) -> Prompts:
    assert layout.plan is not None and layout.resumes is not None
    requests = slice(layout.prompts.start, layout.prompts.stop)
    rows, offsets, checkpoint_rows = rows[requests, 0].contiguous(), None, None
    if layout.is_step is not None:
        rows = rows.masked_fill(layout.is_step[requests], NULL_ROW)
    if layout.checkpoint is not None:
        offsets = layout.checkpoint.checkpoint_offsets
        checkpoint_rows = layout.checkpoint.state_indices
    return Prompts(layout.prompt_start, rows, layout.plan, layout.resumes, offsets, checkpoint_rows)


def _through_last(mask: _Mask) -> int:
    return len(mask) - int(mask[::-1].argmax()) if mask.any() else 0


def _is_prefilling(common: Any) -> _Mask:
    """The requests with which vLLM captures its graphs are not."""
    given = common.is_prefilling
    return np.zeros(common.num_reqs, bool) if given is None else given.numpy()[: common.num_reqs]


def _ends(common: Any) -> NDArray[np.integer]:
    ends: Tensor = common.seq_lens_cpu_upper_bound
    return ends.numpy()[: common.num_reqs]


def _starts_a_prompt(common: Any, lengths: NDArray[np.integer]) -> _Mask:
    """Such a request's rows hold another's states, which a step would read."""
    return _is_prefilling(common) & (_ends(common) <= lengths)


def _require_aligned(common: Any, lengths: NDArray[np.integer], is_prompt: _Mask) -> None:
    starts = (_ends(common) - lengths)[is_prompt & _is_prefilling(common)]
    if (starts % CHUNK).any():
        raise RuntimeError(
            f"tilewright: in batch-invariant mode, a prefill must resume at a multiple of {CHUNK} "
            f"tokens. This batch's start at {starts.tolist()}"
        )
