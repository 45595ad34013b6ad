"""Our subclass of vLLM's layer: it decides which steps take our core.

This is imported while vLLM's own module is still being defined, so it imports little until it runs.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._compatibility import require_signature
from tilewright.integrations.vllm import _report

_VllmLayer: Any = object  # for mypy, which cannot know the other base

# Of a step's metadata, what our core follows, and what only describes other kernels' work.
_UNDERSTOOD = {
    *("num_actual_tokens", "num_decodes", "num_decode_tokens", "num_prefills", "checkpoint"),
    *("non_spec_query_start_loc", "non_spec_state_indices_tensor", "has_initial_state"),
    *("prefill_query_start_loc", "prefill_state_indices", "prefill_has_initial_state"),
    *("nums_dict", "batch_ptr", "token_chunk_offset_ptr"),
    *("num_prefill_tokens", "flashinfer_checkpoint_plan", "chunk_indices", "chunk_offsets"),
}


def subclass(layer: Any) -> type:
    """Raises `Incompatible` if the method that we replace is not the one that we know."""
    require_signature(layer._forward_core, ["self", "mixed_qkv", "b", "a", "core_attn_out"])
    return type(f"Tilewright{layer.__name__}", (DeltaNet, layer), {})


class DeltaNet(_VllmLayer):  # type: ignore[misc]
    """Goes ahead of vLLM's layer among the bases of a class."""

    backend: str | None = "cuda"  # nothing shows our other back ends to beat vLLM's kernels

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why every step stays with vLLM, if it does."""
        from vllm import envs

        if envs.VLLM_BATCH_INVARIANT:
            return "in batch-invariant mode, a prompt's bits must not depend on its chunks"
        if len(self.get_state_shape()) != 2:
            return "it keeps further states, as for ReplaySSM"
        return _report.obstacle_to("the delta net", self._run_trial)

    def _run_trial(self) -> None:
        from tilewright.integrations.vllm._delta_net.trial import require_same_results

        with torch.inference_mode():
            require_same_results(self, super()._forward_core.__func__, self.backend)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        """With no metadata, vLLM warms its own kernels up, for the steps that stay with it."""
        from vllm.forward_context import get_forward_context

        steps = get_forward_context().attn_metadata
        step = steps.get(self.prefix) if isinstance(steps, dict) else None
        if self.obstacle or step is None or not _is_served(step):
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
        else:
            from tilewright.integrations.vllm._delta_net.core import Core

            Core(self, step, self.backend).run(mixed_qkv, b, a, core_attn_out)


def _is_served(step: Any) -> bool:
    """A field that we do not know may ask for anything, so it must be unset."""
    if step.num_spec_decodes or not (step.num_prefills or step.num_decodes):
        return False
    for name, default in _unknown_fields(step.__class__):
        value = getattr(step, name)
        if value is not default and (isinstance(value, Tensor) or value):
            _report.warn_once("steps of the delta net", f"their metadata sets {name}")
            return False
    return True


@functools.cache
def _unknown_fields(kind: type) -> list[tuple[str, object]]:
    fields = dataclasses.fields(kind)
    return [(field.name, field.default) for field in fields if field.name not in _UNDERSTOOD]
