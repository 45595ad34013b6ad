"""What the delta net needs of vLLM's scheduler, with drafts and in batch-invariant mode."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.v1.core.sched.scheduler import Scheduler

from tilewright.integrations._compatibility import Incompatible, require_signature
from tilewright.integrations.vllm._delta_net import invariance

_CLIP_PARAMETERS = ["self", "request", "num_new_tokens"]
_CLIP_PARAMETERS += ["num_new_local_computed_tokens", "num_external_computed_tokens"]


def require_servable(layer: Any) -> None:
    is_needed = layer.num_spec or envs.VLLM_BATCH_INVARIANT
    if is_needed and not hasattr(Scheduler.__init__, "__wrapped__"):
        raise Incompatible("it could not reach the scheduler")
    if envs.VLLM_BATCH_INVARIANT:
        invariance.require_servable(layer)
    if layer.num_spec:
        require_signature(Scheduler._mamba_block_aligned_split, _CLIP_PARAMETERS)


def adopting(initialise: Callable[..., None]) -> Callable[..., None]:
    """Wraps the scheduler's `__init__`."""

    @functools.wraps(initialise)
    def initialise_and_adopt(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        initialise(scheduler, *args, **kwargs)
        if not any(map(_has_delta_net, scheduler.kv_cache_config.kv_cache_groups)):
            return
        if envs.VLLM_BATCH_INVARIANT:
            invariance.adopt(scheduler)
        if scheduler.num_spec_tokens and hasattr(scheduler, "_mamba_block_aligned_split"):
            _never_pad_new_prompts(scheduler)

    return initialise_and_adopt


def _has_delta_net(group: Any) -> bool:
    """In vLLM 0.33, a group's layers share one spec."""
    has_many = hasattr(group, "kv_cache_specs")
    specs = group.kv_cache_specs.values() if has_many else [group.kv_cache_spec]
    return any(hasattr(spec, "mamba_type") and spec.mamba_type.name == "GDN_ATTN" for spec in specs)


def _never_pad_new_prompts(scheduler: Any) -> None:
    """vLLM pads a prompt of one token with false drafts, if all else in its batch decodes.

    A prefill cannot take those back, and a step would start from another request's states. vLLM
    drops the padding of a request that its prefix cache clips, so we clip these, cache or none.
    """
    clip, is_cached = scheduler._mamba_block_aligned_split, scheduler.need_mamba_block_aligned_split

    def clip_padding_too(request: Any, count: int, *computed: int) -> Any:
        if request.num_tokens == 1 and not request.num_computed_tokens:
            return min(count, 1)
        return clip(request, count, *computed) if is_cached else count

    scheduler._mamba_block_aligned_split = clip_padding_too
    scheduler.need_mamba_block_aligned_split = True
