"""KDA on Hopper: plans a prefill. The delta rule's decode step serves both."""

from typing import NamedTuple

import torch

from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.cuda.config import blocks_stay
from tilewright.ops.gated_delta_rule.cuda.launch import require_served
from tilewright.ops.gated_delta_rule.cuda.limits import require_tma
from tilewright.ops.gated_delta_rule.tables import CHUNK

# A sequence is long if it has more than an SM's share of the call's work, times this.
_LONG_SHARES = 1.25
# None is where equal sequences fill this share of the SMs: scratch would cost more than it spares.
_BUSY_SHARE = 0.6
_PREPARERS_ON_SM = 3


class Schedule(NamedTuple):
    """See csrc/gated_delta_rule/cuda/kda/params.h. It changes no bit."""

    long_above: int
    slots: int  # 0 if no sequence can be long
    preparers: int
    splits: int
    split_above: int
    blocks: int


def choose(
    tokens: int, sequences: int, heads: int, *, longest: int, is_dense: bool, num_sms: int
) -> Schedule:
    """`tokens` counts all sequences, none of which has more than `longest`."""
    long_above = max(int(_LONG_SHARES * tokens * heads / num_sms), 2 * CHUNK)
    if heads * (sequences if is_dense else 1) >= _BUSY_SHARE * num_sms:
        long_above = max(longest, 1)
    slots = tokens // CHUNK + tokens // long_above + 1 if sequences and longest > long_above else 0
    preparers = min(slots * heads, _PREPARERS_ON_SM * num_sms)

    units = sequences * heads
    if units > num_sms and blocks_stay(tokens, sequences, is_dense):
        return Schedule(long_above, slots, preparers, 1, long_above, num_sms)
    split_above = 0 if 2 * units <= num_sms else long_above
    splits = 2 if sequences and longest > split_above else 1
    return Schedule(long_above, slots, preparers, splits, split_above, max(units * splits, 1))


def chunk_kda(call: Chunk) -> Launch[Chunk]:
    require_served(call)
    if call.q.dtype != torch.bfloat16:
        raise Declined("its prefill takes only bf16, as decayed keys and states outrange fp16")
    if not call.v.shape[2] or not call.q.shape[0]:
        return do_nothing
    if call.g.numel() and not in_vectors([call.g], 8):
        raise Declined("it needs g in contiguous rows that are aligned to 8 values")
    require_tma(call.q, call.k, call.v, call.g)
    batches, tokens, heads, _ = call.q.shape
    schedule = choose(
        batches * tokens,
        call.sequences,
        heads,
        longest=tokens,
        is_dense=call.cu_seqlens is None,
        num_sms=count_sms(call.q.device),
    )
    return bind("gated_delta_rule", "kda_prefill", call, call.q.device, schedule=schedule)
