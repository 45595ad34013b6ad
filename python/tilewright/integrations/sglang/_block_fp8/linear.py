"""Takes over those of DeepGEMM's products at which we are faster.

SGLang's models choose their fusions by which function a layer holds, so we replace only the product
that it calls. SGLang still quantises the activations.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.quantization import fp8_utils
from torch import Tensor, nn

from tilewright import gemm
from tilewright.integrations._block_fp8 import BLOCK, beats_deep_gemm
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._report import report

_PART = "block-scaled fp8 products of few rows"
_PRODUCT = "w8a8_block_fp8_matmul_deepgemm"
_TRIAL_ROWS = 20


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    for layer in model.modules():
        holders = (vars(layer).get(name) for name in ("quant_method", "scheme"))
        for holder in holders:
            function = getattr(holder, "w8a8_block_fp8_linear", None)
            if function and holder and holder.weight_block_size:
                why = _obstacle(layer, holder, getattr(function, "func", function))
                if not why and _PRODUCT not in patches.names:
                    take_over = partial(_take_over, layer, patches)
                    why = report.differences.get(_PART) or report.obstacle_to(_PART, take_over)
                yield _PART, why


def _obstacle(layer: Any, holder: Any, function: Callable[..., Tensor]) -> str | None:
    if why := _layers.obstacle(_layers.compute_device()):  # offloaded or not
        return why
    if not fp8_utils.get_fp8_gemm_runner_backend().is_auto():
        return "you chose with --fp8-gemm-backend"
    if function is not fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback:
        return f"it chose {function.__name__}"
    block, shape = list(holder.weight_block_size), layer.weight.shape
    if block != [BLOCK, BLOCK] or not fp8_utils._deepgemm_block_fp8_supported(
        shape, block, layer.params_dtype
    ):
        return f"they are not in bf16, with whole blocks of {BLOCK} x {BLOCK}"
    return None


def _take_over(layer: Any, patches: Patches) -> None:
    """The trial has a layer's own shape, since SGLang compiles DeepGEMM at length for each."""
    theirs = getattr(fp8_utils, _PRODUCT)
    ours = _in_place_of(theirs)
    require_signature(theirs, named_parameters(ours))
    normal, (n, k) = Normal(_layers.compute_device(), torch.float32), layer.weight.shape
    codes = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (_TRIAL_ROWS, n))
    scales = (normal(rows, k // BLOCK).exp() for rows in (_TRIAL_ROWS, -(-n // BLOCK)))
    operands = *codes, *scales, [BLOCK, BLOCK], torch.bfloat16
    require_close(_PRODUCT, ours(*operands), theirs(*operands))
    patches.patch(fp8_utils, _PRODUCT, ours)


def _in_place_of(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def multiply(
        A: Tensor,
        B: Tensor,
        As: Tensor,
        Bs: Tensor,
        block_size: list[int],
        output_dtype: torch.dtype,
        output: Tensor | None = None,
    ) -> Tensor:
        rows, k = A.shape
        is_known = block_size[0] == block_size[1] == BLOCK and As.dtype == Bs.dtype == torch.float32
        if not (is_known and k % BLOCK == 0 and beats_deep_gemm(rows, k)):
            return theirs(A, B, As, Bs, block_size, output_dtype, output)
        return gemm(
            A,
            B.T,
            scale_a=As,
            scale_b=Bs.T,
            out=output,
            out_dtype=output_dtype,
            backend=_layers.BACKEND,
        )

    return multiply
