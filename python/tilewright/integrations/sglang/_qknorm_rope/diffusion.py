"""Takes the place of `fused_inplace_qknorm_rope`, which SGLang's diffusion models call.

Their servers load plug-ins of their own, and build no `ModelRunner`.
"""

from functools import partial
from typing import Any

import torch
from sglang.kernels.ops.diffusion.rope import qknorm_rope_jit
from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType
from torch import Tensor

from tilewright import qknorm_rope
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._report import report

_PART = "the diffusion models' QK-norm + RoPE"
_TOKENS, _HEADS = 16, 2

# Wrapped, since the registry rebinds the function in every module that holds it, this one too.
_theirs = partial(qknorm_rope_jit.fused_inplace_qknorm_rope)
_verdicts: dict[tuple[Any, ...], bool] = {}


def install() -> None:
    require_signature(_theirs.func, named_parameters(fused_inplace_qknorm_rope))
    name = f"{qknorm_rope_jit.__name__}.fused_inplace_qknorm_rope"
    HookRegistry.register(name, fused_inplace_qknorm_rope, HookType.REPLACE)


def fused_inplace_qknorm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    eps: float = 1e-6,
    head_dim: int = 0,
    rope_dim: int = 0,
    round_norm_before_rope: bool = False,
    cache_has_full_width: bool = False,
) -> None:
    """Models that ask for the rounded form count on its being their eager code's, bit for bit."""
    tensors = q, k, q_weight, k_weight, cos_sin_cache, positions
    sizes = int(q.shape[-1]), int(cos_sin_cache.shape[-1])
    is_plain = not (round_norm_before_rope or cache_has_full_width or torch.is_grad_enabled())
    if (
        is_plain
        and (head_dim or sizes[0], rope_dim or sizes[1]) == sizes
        and _is_served(q.device, q.dtype, cos_sin_cache.dtype, *sizes, is_neox)
    ):
        qknorm_rope(*tensors, is_neox=is_neox, eps=eps, backend=_layers.BACKEND)
    else:
        _theirs(
            *tensors,
            is_neox=is_neox,
            eps=eps,
            head_dim=head_dim,
            rope_dim=rope_dim,
            round_norm_before_rope=round_norm_before_rope,
            cache_has_full_width=cache_has_full_width,
        )


@torch.compiler.assume_constant_result
def _is_served(*kind: Any) -> bool:
    """The first call of a kind tries it, unless a CUDA graph is capturing that call."""
    if kind not in _verdicts:
        if kind[0].type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        _verdicts[kind] = not report.obstacle_to(_PART, partial(_try, *kind))
        if _verdicts[kind]:
            report.say_once(f"tilewright runs {_PART}, but for its rounded and full-width forms.")
    return _verdicts[kind]


def _try(
    device: torch.device,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    head_dim: int,
    rope_dim: int,
    is_neox: bool,
) -> None:
    results = []
    for function in partial(qknorm_rope, backend=_layers.BACKEND), _theirs:
        normal = Normal(device, dtype)
        heads, table = (
            normal(2, _TOKENS, _HEADS, head_dim),
            normal(_TOKENS, rope_dim, dtype=table_dtype),
        )
        positions = torch.arange(_TOKENS, device=device).flip(0)
        (q, k), (q_weight, k_weight) = heads, normal(2, head_dim)
        function(q, k, q_weight, k_weight, table, positions, is_neox=is_neox)
        results.append(heads.flatten(0, 1))
    require_close("its result", *results)
