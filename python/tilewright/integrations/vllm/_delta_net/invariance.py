"""What batch-invariant mode needs of vLLM's scheduler.

A prefill has the same bits however it is cut at multiples of 64 tokens, but not those of steps. So
cuts must be aligned, each token of a prompt must always take the same op, and no prompt may find
in the prefix cache what steps have left there.
"""

from typing import Any

import torch
from vllm.v1.core.sched.scheduler import Scheduler

from tilewright import GATED_DELTA_CHUNK as CHUNK
from tilewright.integrations._compatibility import Incompatible, require_signature

# vLLM 0.36 aligns its cuts itself, and leaves no piece of one token.
_ALIGNS_ITSELF = hasattr(Scheduler, "_validate_prefill_chunk_alignment")


def require_servable(layer: Any) -> None:
    """A layer that fails stays with vLLM, which has an invariant path of its own or refuses it."""
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

    if layer.get_state_dtype()[1] != torch.float32:
        raise Incompatible("batch-invariant mode needs --mamba-ssm-cache-dtype float32")
    if layer.num_spec:
        raise Incompatible("batch-invariant mode does not allow speculative decoding")
    counts = ["self", "request", "num_computed_tokens"]
    require_signature(KVCacheCoordinator.cache_blocks, counts)
    if not _ALIGNS_ITSELF:
        require_signature(Scheduler._reserve_prefill_lookahead, [*counts, "num_new_tokens"])


def adopt(scheduler: Any) -> None:
    _cache_only_prompts(scheduler.kv_cache_manager.coordinator)
    if not _ALIGNS_ITSELF:
        _align_cuts(scheduler)


def cut(start: int, end: int, tokens: int, block: int | None) -> int:
    """Where a piece of a prefill of `tokens` ends, when the scheduler offers `start` to `end`.

    vLLM decodes a last piece of one token. So a token that might be one always is.
    With a prefix cache, a piece that is cut short may not run past the end of a `block`.
    """
    if end < tokens:
        stop = end - end % CHUNK
    elif end - start > 1 and tokens % CHUNK == 1:
        stop = tokens - 1
    else:
        return end
    if block and stop - stop % block > start:
        stop -= stop % block
    return max(stop, start)


def _align_cuts(scheduler: Any) -> None:
    config, clip = scheduler.scheduler_config, scheduler._reserve_prefill_lookahead
    block = scheduler.cache_config.block_size if scheduler.need_mamba_block_aligned_split else None
    most = scheduler.max_num_scheduled_tokens
    needs = {
        f"max_num_batched_tokens of at least {CHUNK}": most >= CHUNK,
        f"long_prefill_token_threshold of 0, or at least {CHUNK}": (
            not 0 < config.long_prefill_token_threshold < CHUNK
        ),
        f"the prefix cache to match in multiples of {CHUNK} tokens": (
            not block or scheduler.hash_block_size % CHUNK == 0
        ),
        "chunked multimodal inputs": not config.disable_chunked_mm_input,
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise ValueError(f"tilewright: batch-invariant mode needs {' and '.join(unmet)}")

    def clip_and_align(request: Any, start: int, count: int) -> int:
        return cut(start, start + clip(request, start, count), request.num_tokens, block) - start

    scheduler._reserve_prefill_lookahead = clip_and_align


def _cache_only_prompts(coordinator: Any) -> None:
    cache_blocks = coordinator.cache_blocks

    def cache_prompt(request: Any, num_computed_tokens: int) -> None:
        cache_blocks(request, min(num_computed_tokens, request.num_prompt_tokens))

    coordinator.cache_blocks = cache_prompt
