"""QK-norm + RoPE on Hopper: plans a call for the kernel in csrc/qknorm_rope/cuda."""

from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tensors_in,
)
from tilewright._runtime.binding import bind
from tilewright.ops.qknorm_rope.calls import Rotate, Store, deciding_rows, row_of_each_frequency

_MAX_COUNT = 1 << 30  # heads, positions or slots: the kernel counts them in 32 bits


def qknorm_rope(call: Rotate) -> Launch[Rotate]:
    return _prepare(call)


def qknorm_rope_store(call: Store) -> Launch[Store]:
    return _prepare(call)


def _prepare(call: Rotate | Store) -> Launch[Rotate | Store]:
    require_hopper(call.q.device)
    (tokens, q_heads, head_dim), (positions, rope_dim) = call.q.shape, call.cos_sin_cache.shape
    heads = tokens * (q_heads + call.k.shape[1] * (2 if isinstance(call, Store) else 1))
    if not heads * head_dim:
        return do_nothing
    counts = {"heads in all": heads, "positions": positions}
    rows = [call.q, call.k, call.q_weight, call.k_weight, call.cos_sin_cache]
    if isinstance(call, Store):
        counts["cache slots"] = call.k_cache.shape[:2].numel()
        rows += [call.v, call.k_cache, call.v_cache]
    for what, count in counts.items():
        if count > _MAX_COUNT:
            raise Declined(f"it takes up to {_MAX_COUNT} {what}, not {count}")
    return bind(
        "qknorm_rope",
        "qknorm_rope",
        call,
        call.q.device,
        vectorised=in_vectors(tensors_in(rows), 8) and not head_dim % 16 and not rope_dim % 16,
        # More heads share a lane group's set-up, and fewer end sooner.
        rounds=1 if heads * head_dim < 1 << 19 else 2,
        row_of_each_frequency=row_of_each_frequency(call),
        deciding_rows=sum(1 << row for row in deciding_rows(call)),
    )
