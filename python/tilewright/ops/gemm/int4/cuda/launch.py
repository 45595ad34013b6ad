"""W4A16 on Hopper: binds a call to a kernel of csrc/gemm/cuda/int4."""

from torch import Tensor

from tilewright._runtime import binding, modes
from tilewright._runtime.backend import (
    Declined,
    DoesNotFit,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright.ops.gemm import two_launches
from tilewright.ops.gemm.int4.calls import Int4Call
from tilewright.ops.gemm.int4.cuda import tuning
from tilewright.ops.gemm.int4.cuda.tuning import Choice

_MAX_SIZE = 2**31 - 2048  # the kernels count in 32 bits, up to a tile past the end
_LONGEST_STORED_STRIDE = 1 << 38


def gemm(call: Int4Call) -> Launch[Int4Call]:
    require_hopper(call.a.device)
    if not call.out.numel():
        return do_nothing
    sizes = len(call.a), call.n, call.k
    if max(sizes) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {max(sizes)}")
    if call.records.data_ptr() % 16:
        raise Declined("it needs records that start on 16 bytes")
    splits = tuning.invariant_splits(call.n, call.k) if modes.batch_invariant else None
    num_sms, may_persist = binding.count_sms(call.a.device), _tma_stores(call.out)

    def choices_for(rows: int) -> list[Choice]:
        choices = tuning.candidates(rows, call.n, call.k, num_sms, splits)
        return [choice for choice in choices if may_persist or not choice.is_persistent]

    m = len(call.a)
    rows = tuning.rows_of_first_launch(m, call.n, num_sms, choices_for) if splits else m
    if rows == m:
        return _bind_fastest(call, choices_for(m))
    return two_launches.bind(
        call, rows, _rows_of, lambda part: _bind_fastest(part, choices_for(len(part.a)))
    )


def _rows_of(call: Int4Call, span: slice) -> Int4Call:
    return call._replace(a=call.a[span], out=call.out[span])


def _bind_fastest(call: Int4Call, choices: list[Choice]) -> Launch[Int4Call]:
    best = tuning.fastest(choices)
    try:
        return bind(call, best)
    except DoesNotFit:  # a MIG slice may hold only small clusters
        if lone := [choice for choice in choices if choice.splits == 1]:
            return bind(call, tuning.fastest(lone))
        raise


def bind(call: Int4Call, choice: Choice) -> Launch[Int4Call]:
    a = call.a
    gathers = call.order is not None or not (in_vectors([a], 8) and tma_supports(a))
    return binding.bind("gemm", "gemm_int4", call, a.device, choice=choice, gathers=gathers)


def _tma_stores(out: Tensor) -> bool:
    rows_are_apart = out.shape[1] <= out.stride(0) < _LONGEST_STORED_STRIDE
    return out.itemsize == 2 and in_vectors([out], 8) and rows_are_apart
