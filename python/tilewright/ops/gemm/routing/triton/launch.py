"""The routing ops in Triton: one launch each, with no scratch memory."""

import triton

from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall
from tilewright.ops.gemm.routing.triton.kernels import add_parts, place_pairs

_PAIRS = 1024
_TOKENS, _COLUMNS = 2, 512


def sort_by_expert(call: SortCall) -> Launch[SortCall]:
    require_triton(call.topk_ids.device)
    run = place_pairs[grid(len(call.offsets), len(call.gather))]
    mapped, step = (0, 0)
    if call.expert_map is not None:
        mapped, step = len(call.expert_map), call.expert_map.stride(0)
    sizes = len(call.gather), call.topk_ids.shape[1], len(call.offsets) - 1, mapped
    fixed = *sizes, *(stride for x in call[:4] for stride in x.stride()), step, _PAIRS
    return on_device(call.topk_ids.device, lambda call: run(*call, *fixed))


def combine_experts(call: CombineCall) -> Launch[CombineCall]:
    require_triton(call.parts.device)
    if not call.out.numel():
        return do_nothing
    (tokens, top_k), (rows, width) = call.places.shape, call.parts.shape
    programs = triton.cdiv(tokens, _TOKENS) * triton.cdiv(width, _COLUMNS)
    run = add_parts[grid(programs, tokens, top_k, width)]
    strides = [stride for x in call for stride in ((0, 0) if x is None else x.stride())]
    tiling = _TOKENS, _COLUMNS, have_aligned_rows(call.parts, call.out)
    fixed = tokens, top_k, rows, width, *strides, *tiling
    return on_device(call.parts.device, lambda call: run(*call, *fixed))
