"""The down projection of Llama-3-8B, with 4-bit weights."""

from functools import partial

import torch

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.gemm.api import gemm
from tilewright.ops.gemm.int4.api import GEMM_INT4
from tilewright.ops.gemm.int4.weights import Int4Weights

_GROUP, _TOKENS = 128, 16


def _down(device: torch.device, *, small: bool) -> Sample:
    k, n = (1024, 128) if small else (14336, 4096)
    codes = torch.randint(16, (k, n), dtype=torch.uint8, device=device)
    scales = (torch.rand(k // _GROUP, n, device=device) * k**-0.5).bfloat16()
    x = torch.randn(_TOKENS, k, device=device).bfloat16()
    out = x.new_full((_TOKENS, n), torch.nan)
    call = partial(gemm, x, Int4Weights.pack(codes, scales), out=out)
    expected = x.float() @ ((codes.float() - 8) * scales.repeat_interleave(_GROUP, 0))
    return Sample(
        GEMM_INT4, f"Llama-3-8B down, {_TOKENS} tokens, {k} to {n}", call, [out], [expected]
    )


MAKERS: list[Maker] = [_down]
