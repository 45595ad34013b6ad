"""How 4-bit weights are packed, for every back end. Pickles hold it: a change needs a new VERSION.

The records are uint8 [steps, slabs, bytes], each for STEP values of K and SLAB columns. What lies
past K or N is padding. A record has, in the order in which the threads of a wgmma take them:

    codes    4096 bytes, by _CODE_AXES
    scales   16-bit [groups, SLAB], for the 1, 2 or 4 groups in a step
    zeros    uint8 [groups, SLAB], unless all are 8

Column 16 warp + 8 lower + row is at place 16 warp + 2 row + lower among the scales and the zeros.
"""

import torch
from torch import Tensor
from torch.nn import functional

VERSION = 1
STEP, SLAB = 128, 64
CODE_BYTES = STEP * SLAB // 2
GROUPS = (32, 64, 128)
SYMMETRIC_ZERO = 8

# The axes of K, and then those of N, outermost first.
_AXES = {"half": 2, "word": 4, "right": 2, "part": 4, "odd": 2, "warp": 4, "lower": 2, "row": 8}
# `lower` tells the two nibbles of a byte apart.
_CODE_AXES = ("half", "warp", "row", "part", "word", "odd", "right", "lower")
_PLAIN = ("step", *list(_AXES)[:5], "slab", *list(_AXES)[5:])
_PACKED = ("step", "slab", *_CODE_AXES)


def shape_of(k: int, n: int, group: int, has_zeros: bool) -> list[int]:
    return [-(-k // STEP), -(-n // SLAB), CODE_BYTES + (2 + has_zeros) * STEP // group * SLAB]


def pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> Tensor:
    """`scales` and `zeros` have a row for each `group` values of K, which is one of GROUPS."""
    steps, slabs, _ = shape_of(len(codes), codes.shape[1], group, zeros is not None)
    groups = STEP // group

    def padded(values: Tensor, rows: int) -> Tensor:
        k, n = values.shape
        return functional.pad(values, (0, slabs * SLAB - n, 0, steps * rows - k))

    def by_thread(values: Tensor) -> Tensor:
        cut = padded(values, groups).reshape(steps, groups, slabs, 4, 2, 8)
        return cut.permute(0, 2, 1, 3, 5, 4).contiguous().flatten(2).view(torch.uint8)

    nibbles = _rearranged(padded(codes, STEP), _PLAIN, _PACKED, steps, slabs)
    parts = [(nibbles[..., 0] | nibbles[..., 1] << 4).flatten(2), by_thread(scales)]
    return torch.cat(parts if zeros is None else [*parts, by_thread(zeros)], dim=2)


def dequantise(records: Tensor, k: int, n: int, group: int, dtype: torch.dtype) -> Tensor:
    """The weights [k, n], each rounded once to `dtype`, which is that of the scales."""
    steps, slabs, size = records.shape
    groups = STEP // group
    zeros_at = CODE_BYTES + 2 * groups * SLAB

    def by_column(values: Tensor) -> Tensor:
        cut = values.reshape(steps, slabs, groups, 4, 8, 2).permute(0, 2, 1, 3, 5, 4)
        return cut.reshape(steps * groups, 1, slabs * SLAB)

    pairs = records[..., :CODE_BYTES]
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1)
    codes = _rearranged(nibbles, _PACKED, _PLAIN, steps, slabs)
    weights = codes.reshape(steps * groups, group, slabs * SLAB).to(dtype)
    weights -= by_column(records[..., zeros_at:]) if size > zeros_at else SYMMETRIC_ZERO
    weights *= by_column(records[..., CODE_BYTES:zeros_at].view(dtype))
    return weights.flatten(0, 1)[:k, :n]


def _rearranged(
    values: Tensor, old: tuple[str, ...], new: tuple[str, ...], steps: int, slabs: int
) -> Tensor:
    sizes = _AXES | {"step": steps, "slab": slabs}
    return values.reshape([sizes[axis] for axis in old]).permute([old.index(axis) for axis in new])
