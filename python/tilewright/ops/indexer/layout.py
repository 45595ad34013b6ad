"""The packed weights that the `cuda` and `triton` back ends both read.

They are K-major, and are padded with zeros: each head to `width` values, the head weights
to `head_columns`, and K to a `pitch`. A weight that already lies so is not copied.
"""

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined
from tilewright.ops.indexer.calls import Plain, is_fp8

K_STEP = 256  # which every tile's K divides


def pack(w: Plain) -> list[Tensor]:
    """`wk` over `w_proj`, `w_qb`, its scales, gamma over beta, and the two Hadamard matrices."""
    (hidden, head_dim), rank, heads = w.wk.shape, len(w.w_qb), w.w_proj.shape[1]
    padded_dim = width(head_dim)
    of_keys = _padded(w.wk.T, padded_dim, pitch(hidden))
    of_heads = _padded(w.w_proj.T, head_columns(heads), pitch(hidden))
    unused = w.wk.new_zeros(head_dim, head_dim)
    hadamards = torch.stack([unused if h is None else h.T for h in (w.hadamard_q, w.hadamard_k)])
    return [
        _joined(of_keys, of_heads),
        _padded(w.w_qb.T.unflatten(0, (heads, head_dim)), heads, padded_dim, pitch(rank)),
        _scales(w),
        _joined(*(_padded(row.float()[None], 1, padded_dim) for row in (w.ln_gamma, w.ln_beta))),
        _padded(hadamards, 2, padded_dim, padded_dim),
    ]


def is_copied(w_qb: Tensor) -> bool:
    """Whether `pack` made its own projections, which nothing writes again.

    Its copy of `w_qb` is contiguous, and one that is read in place must be a transpose.
    A kernel may read those before the one ahead of it has ended, as `pack` launches others last.
    """
    return w_qb.is_contiguous()


def require(layout: str) -> None:
    if layout not in ("cuda", "triton"):
        raise Declined(f"it needs weights that were packed for it, and not for {layout}")


def width(head_dim: int) -> int:
    return 1 << (max(head_dim, 32) - 1).bit_length()


def head_columns(heads: int) -> int:
    return 1 << (max(heads, 16) - 1).bit_length()


def pitch(k: int) -> int:
    return -(-k // K_STEP) * K_STEP


def _scales(w: Plain) -> Tensor:
    """In int8, those of each head's columns. In e4m3, those of each block of columns along K."""
    if w.w_qb_scale is None:
        return w.wk.new_zeros(1, 1, dtype=torch.float32)
    if is_fp8(w):
        return _padded(w.w_qb_scale.T, *w.w_qb_scale.T.shape)
    heads, head_dim = w.w_proj.shape[1], w.wk.shape[1]
    return _padded(w.w_qb_scale.reshape(heads, head_dim), heads, width(head_dim))


def _padded(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor.flatten().view(shape)  # an axis of one may have had any stride
    result = tensor.new_zeros(shape)
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def _joined(upper: Tensor, lower: Tensor) -> Tensor:
    """The rows of two contiguous matrices."""
    in_one_storage = upper.untyped_storage().data_ptr() == lower.untyped_storage().data_ptr()
    if in_one_storage and upper.data_ptr() + upper.nbytes == lower.data_ptr():
        return upper.as_strided((len(upper) + len(lower), upper.shape[1]), upper.stride())
    return torch.cat([upper, lower])
