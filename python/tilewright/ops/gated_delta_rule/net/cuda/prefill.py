"""The delta net's prefill on Hopper: convolve.cu, and then the rule with its norm."""

import torch

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.gated_delta_rule.calls import write_zeros
from tilewright.ops.gated_delta_rule.cuda import config, limits
from tilewright.ops.gated_delta_rule.net.calls import Prefill, sizes_of


def gated_delta_prefill(call: Prefill) -> Launch[Prefill]:
    device, sizes = call.qkv.device, sizes_of(call)
    tokens, sequences = len(call.qkv), len(call.state_indices)
    limits.require_operands(call.qkv, sizes.key_dim, sizes.value_dim)
    if call.qkv.dtype != torch.bfloat16:
        raise Declined("it takes bf16, as outputs may pass fp16's range before their norm")
    if not (sequences and call.qkv.numel()):
        return write_zeros
    if not sizes.value_heads:
        raise Declined("it needs a value head")
    limits.require_vectors(qkv=call.qkv, z=call.z, out=call.o)
    limits.require_tma(call.z, call.o)
    limits.require_counts(tokens, max(sequences, sizes.rows) * sizes.value_heads)
    schedule = config.choose(
        tokens,
        sequences,
        sizes.value_heads,
        longest=tokens,
        # Pieces would make a sequence's bits depend on how an engine divides it among calls.
        may_cut=not modes.batch_invariant,
        in_order=True,
        num_sms=count_sms(device),
        batch_invariant=modes.batch_invariant,
    )
    return bind(
        "gated_delta_rule",
        "net_prefill",
        call,
        device,
        schedule=schedule,
        state_is_mapped=sizes.rows > 0 and limits.can_map(call.state),
    )
