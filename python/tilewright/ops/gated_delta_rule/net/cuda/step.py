"""The delta net on Hopper: plans a step for csrc/gated_delta_rule/cuda/step.cu."""

from contextlib import suppress

from tilewright._runtime.backend import Declined, DoesNotFit, Launch, in_vectors, require_hopper
from tilewright._runtime.binding import bind, count_sms
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.gated_delta_rule.net.calls import Step, sizes_of

_DIM = 128
_MAX_GROUP = 16  # value heads for each key head, whose outputs all lie in shared memory
_MAX_CLUSTER_BITS = 3
_BLOCKS_PER_SM = 2
_MAX_COUNT = 1 << 30


def gated_delta_step(call: Step) -> Launch[Step]:
    device, sizes = call.qkv.device, sizes_of(call)
    require_hopper(device)
    if call.qkv.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {call.qkv.dtype}")
    if (sizes.key_dim, sizes.value_dim) != (_DIM, _DIM):
        raise Declined(f"it takes K = V = {_DIM}, not {sizes.key_dim} and {sizes.value_dim}")
    clusters = len(call.state_indices) * sizes.heads
    if not (clusters and call.qkv.numel()):
        return _write_zeros
    if not 1 <= sizes.value_heads // sizes.heads <= _MAX_GROUP:
        raise Declined(f"it takes 1 to {_MAX_GROUP} value heads for each key head")
    if sizes.rows and not in_vectors([call.state], 4):
        raise Declined("it needs a state whose K is contiguous, in rows aligned to 4 values")
    if max(*call.qkv.shape, sizes.rows, clusters) > _MAX_COUNT:
        raise Declined(f"it takes up to {_MAX_COUNT} tokens, channels, rows and key heads in all")
    # Every block has much to do before its first tile, so there are only as many as fill the SMs.
    most_bits = (_BLOCKS_PER_SM * count_sms(device) // clusters).bit_length() - 1
    for bits in range(min(most_bits, _MAX_CLUSTER_BITS), 0, -1):
        with suppress(DoesNotFit):  # as on a MIG slice; a smaller cluster gives the same bits
            return bind("gated_delta_rule", "step", call, device, cluster_bits=bits)
    return bind("gated_delta_rule", "step", call, device, cluster_bits=0)


def _write_zeros(call: Step) -> None:
    call.o.zero_()
