"""The delta net on Hopper: plans a step for csrc/gated_delta_rule/cuda/step.cu."""

from contextlib import suppress

from tilewright._runtime.backend import Declined, DoesNotFit, Launch, in_vectors
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.gated_delta_rule.calls import write_zeros
from tilewright.ops.gated_delta_rule.cuda import limits
from tilewright.ops.gated_delta_rule.net.calls import Step, sizes_of

_MAX_GROUP = 16  # value heads for each key head, whose outputs all lie in shared memory
_MAX_COUNT = 1 << 30

# The sizes of a cluster, and the most blocks for each SM with which they pay. An SM holds two, but
# large clusters leave gaps, and the next kernel should find room to start.
_BLOCKS_PER_SM = {8: 0.75, 6: 0.75, 4: 2, 2: 2}


def gated_delta_step(call: Step) -> Launch[Step]:
    device, sizes = call.qkv.device, sizes_of(call)
    limits.require_operands(call.qkv, sizes.key_dim, sizes.value_dim)
    clusters = len(call.state_indices) * sizes.heads
    if call.is_idle or not clusters:
        return write_zeros
    group = sizes.value_heads // sizes.heads
    if not 1 <= group <= _MAX_GROUP:
        raise Declined(f"it takes 1 to {_MAX_GROUP} value heads for each key head")
    if sizes.rows and not in_vectors([call.state], 4):
        raise Declined("it needs a state whose K is contiguous, in rows aligned to 4 values")
    if max(*call.qkv.shape, sizes.rows, clusters) > _MAX_COUNT:
        raise Declined(f"it takes up to {_MAX_COUNT} tokens, channels, rows and key heads in all")
    sms, least = count_sms(device), _least_cluster(call, group)
    for size, blocks in _BLOCKS_PER_SM.items():
        if size <= least or size * clusters <= blocks * sms:
            with suppress(DoesNotFit):  # as on a MIG slice; a smaller cluster gives the same bits
                return bind("gated_delta_rule", "step", call, device, cluster=size)
    return bind("gated_delta_rule", "step", call, device, cluster=1)


def _least_cluster(call: Step, group: int) -> int:
    """In a large grid, a block takes two value heads, or half of one if it stores many states."""
    stored_bytes = call.draft_indices.shape[1] * call.state.itemsize
    return min(2 * group if stored_bytes >= 16 else (group + 1) // 2, 4)
