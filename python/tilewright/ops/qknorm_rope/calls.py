"""The arguments of the QK-norm + RoPE ops as back ends get them, in the registered ops' order.

The rotated width is always the width of `cos_sin_cache`, and `rope_dim` only has to agree with it.
A narrower `rope_dim` is refused: a table's frequencies depend on the width that it was built for,
so no choice of its columns is the table of a narrower rotation.

`Store` starts with the fields of `Rotate`. Of `k_scale` and `k_scale_tensor` at most one is given,
and neither means 1; the same goes for v.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Rotate(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos_sin_cache: Tensor
    positions: Tensor
    is_neox: bool
    eps: float
    rope_dim: int | None
    weight_offset: float
    round_norm: bool
    mrope_section: Sequence[int] | None
    mrope_interleaved: bool


class Store(NamedTuple):
    q: Tensor
    k: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos_sin_cache: Tensor
    positions: Tensor
    is_neox: bool
    eps: float
    rope_dim: int | None
    weight_offset: float
    round_norm: bool
    mrope_section: Sequence[int] | None
    mrope_interleaved: bool
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: float | None
    k_scale_tensor: Tensor | None
    v_scale: float | None
    v_scale_tensor: Tensor | None


def row_of_each_frequency(call: Rotate | Store) -> list[int]:
    """Which row of `positions` drives each frequency. Plain positions count as row 0."""
    frequencies = range(call.cos_sin_cache.shape[1] // 2)
    section = call.mrope_section
    if section is None:
        return [0 for _ in frequencies]
    if call.mrope_interleaved:
        return [i % 3 if i // 3 < section[i % 3] else 0 for i in frequencies]
    return [row for row, count in enumerate(section) for _ in range(count)]


def deciding_rows(call: Rotate | Store) -> list[int]:
    """The rows of `positions` in which padding skips a token.

    Those that drive a frequency, or row 0 if nothing is rotated.
    """
    return sorted(set(row_of_each_frequency(call))) or [0]
