"""The grouped GEMM in PyTorch, for any device: one product for each group."""

from itertools import pairwise

import torch

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows
from tilewright.ops.gemm.torch import block_scaled_product, shortens_fp32


@serves_every_call
def grouped_gemm(call: GroupedCall) -> None:
    wide = torch.float64 if shortens_fp32(call.a.device) else torch.float32
    rows = torch.arange(count_rows(call), device=call.a.device)
    sources = rows if call.gather is None else call.gather.long()
    targets = rows if call.scatter is None else call.scatter.long()
    is_live = (sources >= 0) & (sources < len(call.a)) & (targets >= 0) & (targets < len(call.out))
    for group, (start, end) in enumerate(pairwise(call.offsets.tolist())):
        if not 0 <= start <= end <= len(rows):
            break
        if start == end:
            continue
        own = rows[start:end][is_live[start:end]]
        a, b = call.a[sources[own]].to(wide), call.b[group].to(wide)
        if call.scale_a is None or call.scale_b is None:
            result = a @ b
        else:
            result = block_scaled_product(a, b, call.scale_a[sources[own]], call.scale_b[group])
        if call.weights is not None:
            result *= call.weights[targets[own], None]
        call.out[targets[own]] = result.to(call.out.dtype)
