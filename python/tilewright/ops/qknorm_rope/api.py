"""The QK-norm + RoPE ops. docs/qknorm_rope.md states their shapes, roundings and limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import nonzero_eps
from tilewright._runtime.dispatch import Op
from tilewright.ops.qknorm_rope import torch as pytorch
from tilewright.ops.qknorm_rope import validate
from tilewright.ops.qknorm_rope.calls import Rotate, Store
from tilewright.ops.qknorm_rope.cuda import launch as cuda

if TYPE_CHECKING:
    from tilewright.ops.qknorm_rope.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.qknorm_rope.triton.launch")

_ROTATE = (
    "Tensor(a!) q, Tensor(b!) k, Tensor? q_weight, Tensor? k_weight, Tensor cos_sin_cache, "
    "Tensor positions, bool is_neox, float eps, int? rope_dim, float weight_offset, "
    "bool round_norm, int[]? mrope_section, bool mrope_interleaved"
)

ROTATE = Op(
    "qknorm_rope",
    Rotate,
    _ROTATE,
    family="qknorm_rope",
    backends={"cuda": cuda.qknorm_rope, "triton": triton.qknorm_rope, "torch": pytorch.qknorm_rope},
    validate=validate.rotate,
    check_indices=validate.rotate_indices,
)
STORE = Op(
    "qknorm_rope_store",
    Store,
    f"{_ROTATE}, Tensor v, Tensor(c!) k_cache, Tensor(d!) v_cache, Tensor slots, "
    "float? k_scale, Tensor? k_scale_tensor, float? v_scale, Tensor? v_scale_tensor",
    family="qknorm_rope",
    backends={
        "cuda": cuda.qknorm_rope_store,
        "triton": triton.qknorm_rope_store,
        "torch": pytorch.qknorm_rope_store,
    },
    pools=("k_cache", "v_cache"),
    validate=validate.store,
    check_indices=validate.store_indices,
)


def qknorm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    eps: float = 1e-6,
    rope_dim: int | None = None,
    weight_offset: float = 0.0,
    round_norm: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    backend: str | None = None,
) -> None:
    """RMS-normalise every head of `q` [T, Hq, D] and `k` [T, Hk, D], then rotate it, in place.

    A head becomes `x * rsqrt(mean(x * x) + eps) * (weight + weight_offset)`, rounded to its dtype
    if `round_norm`. Its first `rope_dim` values are then rotated by the token's row of
    `cos_sin_cache` (cosines, then sines), in pairs (i, i + rope_dim / 2) if `is_neox` and
    (2i, 2i + 1) if not. `positions` is [T], or [3, T] with `mrope_section`. A token whose position
    is -1, or outside the table, keeps its bits. Heads whose weight is None are only rotated.
    """
    call = Rotate(
        q,
        k,
        q_weight,
        k_weight,
        cos_sin_cache,
        positions,
        is_neox,
        nonzero_eps(eps),
        rope_dim,
        weight_offset,
        round_norm,
        mrope_section,
        mrope_interleaved,
    )
    ROTATE(call, backend)


def qknorm_rope_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos_sin_cache: Tensor,
    positions: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    is_neox: bool,
    eps: float = 1e-6,
    rope_dim: int | None = None,
    weight_offset: float = 0.0,
    round_norm: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    backend: str | None = None,
) -> None:
    """Do `qknorm_rope`, and write the new `k` and `v` to the paged caches, in the same launch.

    The caches are [blocks, block_size, Hk, D], and `slots` [T] holds each token's flat index in
    them. A token whose slot is -1, or outside the caches, is rotated but not stored. An fp8 cache
    gets `value / scale`, saturated; a scale is a float or a one-element fp32 tensor.
    """
    call = Store(
        q,
        k,
        q_weight,
        k_weight,
        cos_sin_cache,
        positions,
        is_neox,
        nonzero_eps(eps),
        rope_dim,
        weight_offset,
        round_norm,
        mrope_section,
        mrope_interleaved,
        v,
        k_cache,
        v_cache,
        slots,
        *_number_or_tensor(k_scale),
        *_number_or_tensor(v_scale),
    )
    STORE(call, backend)


def _number_or_tensor(scale: float | Tensor | None) -> tuple[float | None, Tensor | None]:
    if scale is None or type(scale) is float:  # spares the common cases a slow isinstance
        return scale, None
    return (None, scale) if isinstance(scale, Tensor) else (scale, None)
