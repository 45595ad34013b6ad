"""W4A16 on Hopper: chooses a kernel of csrc/gemm/cuda/int4 for a call."""

from typing import NamedTuple

from tilewright._runtime import binding, modes
from tilewright._runtime.backend import Declined, Launch, do_nothing, require_hopper, tma_supports
from tilewright.ops.gemm.int4.calls import Int4Call
from tilewright.ops.gemm.int4.layout import STEP

_MAX_SIZE = 2**31 - 2048  # the kernels count in 32 bits, up to a tile past the end


class Choice(NamedTuple):
    tokens: int
    columns: int
    splits: int = 1
    is_persistent: bool = False
    streams: bool = False
    warpgroups: int = 2
    kb: int = 110
    early: int = 8
    trigger: int = 2
    balances: int = 0


def gemm(call: Int4Call) -> Launch[Int4Call]:
    require_hopper(call.a.device)
    if not call.out.numel():
        return do_nothing
    m, n, k = len(call.a), call.n, call.k
    if max(m, n, k) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {max(m, n, k)}")
    if call.records.data_ptr() % 16:
        raise Declined("it needs records that start on 16 bytes")
    return bind(call, choose(m, n, k, binding.count_sms(call.a.device)))


def choose(m: int, n: int, k: int, num_sms: int) -> Choice:
    if m > 128:
        return Choice(128, 256, 1, True, kb=226)
    return Choice(16, 128, 1 if modes.batch_invariant else min(2, -(-k // STEP)))


def bind(call: Int4Call, choice: Choice) -> Launch[Int4Call]:
    a = call.a
    in_place = a.stride(1) == 1 and a.stride(0) % 8 == 0 and a.data_ptr() % 16 == 0
    gathers = call.order is not None or not (in_place and tma_supports(a))
    return binding.bind("gemm", "gemm_int4", call, a.device, choice=choice, gathers=gathers)
