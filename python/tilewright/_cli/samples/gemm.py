"""The gate projection of Llama-3-8B, with its SiLU fused in, and its input in fp8."""

from functools import partial

import torch

from tilewright._cli.samples import Maker, Sample
from tilewright._runtime.backend import require_hopper
from tilewright.ops.gemm import api
from tilewright.ops.gemm.cuda import library
from tilewright.ops.gemm.quantize.api import QUANTIZE, quantize_fp8

_K, _WIDTH = 4096, 14336


def _gate(device: torch.device, *, small: bool) -> Sample:
    tokens, width = (8, _WIDTH // 28) if small else (4096, _WIDTH)
    x = torch.randn(tokens, _K, device=device).bfloat16()
    weight = (torch.randn(width, _K, device=device) * _K**-0.5).bfloat16()
    out = x.new_full((tokens, width), torch.nan)
    call = partial(api.gemm, x, weight.T, out=out, activation="silu")
    expected = torch.nn.functional.silu(x.float() @ weight.float().T)
    shapes = f"Llama-3-8B gate + SiLU, {tokens} tokens, {_K} to {width}"
    checks = {"cuda": partial(_require_prebuilt, device)}
    return Sample(api.GEMM, shapes, call, [out], [expected], unless_forced=checks)


def _quantize(device: torch.device, *, small: bool) -> Sample:
    tokens = 8 if small else 4096
    x = torch.randn(tokens, _K, device=device).bfloat16()
    groups = x.float().unflatten(1, (-1, 128))
    right_scales = groups.abs().amax(2) / 448
    right_codes = (groups / right_scales[..., None]).flatten(1).to(torch.float8_e4m3fn).float()
    codes, scales = torch.zeros_like(x, dtype=torch.float8_e4m3fn), torch.zeros_like(right_scales)
    call = partial(quantize_fp8, x, codes=codes, scales=scales)
    shapes = f"{tokens} tokens of {_K}, a scale for each 128"
    return Sample(QUANTIZE, shapes, call, [codes, scales], [right_codes, right_scales])


def _require_prebuilt(device: torch.device) -> None:
    require_hopper(device)
    library.prebuilt()


MAKERS: list[Maker] = [_gate, _quantize]
